"""Tests the wall clock offset in real Python and Node processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from services import find_program

from thinkbind.runner.clock import Clock, find_clock_problem

DAY_SECONDS = 86_400
# For each input line, both programs wait 0.3 s in three ways, then print the wall clock and the monotonic clock.
PYTHON_PROGRAM = """
import asyncio, sys, threading, time
for line in sys.stdin:
    time.sleep(0.1)
    threading.Event().wait(0.1)
    asyncio.run(asyncio.sleep(0.1))
    print(time.time(), time.monotonic(), flush=True)
"""
NODE_PROGRAM = """
require("readline").createInterface({input: process.stdin}).on("line", () => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 100);
    require("child_process").execSync("sleep 0.1");
    setTimeout(() => console.log(Date.now() / 1e3, Number(process.hrtime.bigint()) / 1e9), 100);
});
"""


@pytest.fixture
def clock(tmp_path):
    find_program("faketime")
    return Clock(tmp_path)


def start_program(clock, command, **variables):
    environment = clock.build_environment({"PATH": os.environ["PATH"], **variables})
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_offset(process):
    """Return the wall clock offset of `process`, after asserting that its waits and monotonic clock are unaffected."""
    start_time = time.monotonic()
    print(file=process.stdin, flush=True)
    wall_time, monotonic_time = map(float, process.stdout.readline().split())
    assert start_time + 0.29 < monotonic_time < time.monotonic() < start_time + 30
    return wall_time - time.time()


@pytest.mark.parametrize("language", ["python", "node"])
def test_advance_moves_only_the_wall_clock_of_a_running_process(clock, language):
    is_python = language == "python"
    command = [sys.executable, "-c", PYTHON_PROGRAM] if is_python else [find_program("node"), "-e", NODE_PROGRAM]
    with start_program(clock, command) as process:
        for day_count in (0, 3, 6):
            assert measure_offset(process) == pytest.approx(day_count * DAY_SECONDS, abs=10)
            clock.advance(3 * DAY_SECONDS)


def test_inherited_faketime_setting_is_overridden(clock):
    clock.advance(DAY_SECONDS)
    with start_program(clock, [sys.executable, "-c", PYTHON_PROGRAM], FAKETIME="-5d") as process:
        assert measure_offset(process) == pytest.approx(DAY_SECONDS, abs=10)


def test_other_preloaded_libraries_are_kept(clock):
    assert clock.build_environment({"LD_PRELOAD": "libm.so.6"})["LD_PRELOAD"].startswith("libm.so.6:")


def test_modification_times_are_unaffected(clock, tmp_path):
    clock.advance(DAY_SECONDS)
    with start_program(clock, ["stat", "-c", "%Y", tmp_path]) as process:
        assert int(process.stdout.read()) == int(tmp_path.stat().st_mtime)


def test_killed_process_leaves_no_shared_memory(clock):
    with start_program(clock, [sys.executable, "-c", PYTHON_PROGRAM]) as process:
        measure_offset(process)
        process.kill()
    assert not list(Path("/dev/shm").glob(f"*faketime*_{process.pid}"))


@pytest.mark.usefixtures("clock")
def test_no_problem_is_reported_when_libfaketime_works():
    assert find_clock_problem() is None


def test_other_platforms_are_told_to_use_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux" in find_clock_problem()

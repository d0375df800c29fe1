"""Measures `thinkbind probe` on a correct agent that uses the official SDK, and how much of the CPU time is ours."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import common

REPEAT_COUNT = min(common.ROUND_COUNT, 3)
SAMPLE_SECONDS = 0.02
AGENT_COMMAND = [sys.executable, "agent.py"]
AGENT_SOURCE = """
import sys

import anthropic

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("get_forecast", "get_tides", "get_sunrise")]
PARAMETERS = {"model": "claude-fable-5-1", "max_tokens": 4000, "tools": TOOLS}

client = anthropic.Anthropic()
messages = []
for line in sys.stdin:
    content = line
    while content:
        messages.append({"role": "user", "content": content})
        if IS_STREAMED:
            with client.messages.stream(**PARAMETERS, messages=messages) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**PARAMETERS, messages=messages)
        messages.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        content = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."} for call in calls]
"""


def start_probe(directory):
    """Start a probe of the agent in `directory`, with two scenarios at a time."""
    command = [*common.THINKBIND, "probe", "--jobs", "2", "--format", "json", "--output", "report.json"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen(
        [*command, "--", *AGENT_COMMAND], cwd=directory, env=common.build_environment(directory), **streams
    )


def read_request_count(process, directory):
    """Return the requests of the probe `process`. Raises an error unless it passed in a sandbox."""
    status = process.wait()
    report = json.loads(Path(directory, "report.json").read_text())
    if status or report["preface"]:
        raise RuntimeError(f"probe exited with status {status}: {report['preface'] or report['scenarios']}")
    return report["requests"]


def measure_duration(directory):
    """Return the wall-clock seconds of one probe."""
    start = time.perf_counter()
    read_request_count(start_probe(directory), directory)
    return time.perf_counter() - start


def measure_cpu(directory):
    """Return the requests of one probe, the agent's processes, and the CPU seconds of the agent and of thinkbind.

    The kernel reaps the sandbox's processes without accounting, so they are sampled. Each may lose `SAMPLE_SECONDS`.
    """
    samples = {}  # by pid: whether the process is the agent, and its CPU seconds
    probe = start_probe(directory)
    while probe.poll() is None:
        with suppress(psutil.Error):
            for process in (probe, *probe.children(recursive=True)):
                if command := process.cmdline():
                    samples[process.pid] = command == AGENT_COMMAND, sum(process.cpu_times()[:2])
        time.sleep(SAMPLE_SECONDS)
    agent_samples = [seconds for is_agent, seconds in samples.values() if is_agent]
    own_seconds = sum(seconds for is_agent, seconds in samples.values() if not is_agent)
    return read_request_count(probe, directory), len(agent_samples), sum(agent_samples), own_seconds


def measure_agent(is_streamed):
    """Return one row of the table. The duration comes from separate probes, since sampling takes CPU time."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "agent.py").write_text(f"IS_STREAMED = {is_streamed}{AGENT_SOURCE}")
        request_count, start_count, agent_seconds, own_seconds = measure_cpu(directory)
        duration = statistics.median(measure_duration(directory) for _ in range(REPEAT_COUNT))
    return (
        "streamed" if is_streamed else "not streamed",
        f"{duration:.1f} s",
        request_count,
        start_count,
        f"{agent_seconds:.1f} s",
        f"{own_seconds:.1f} s",
        f"{own_seconds / (own_seconds + agent_seconds):.0%}",
    )


def main():
    """Print the table."""
    common.print_table(
        ["Agent", "Duration", "Requests", "Agent starts", "Agent CPU", "thinkbind CPU", "thinkbind's share"],
        [measure_agent(is_streamed) for is_streamed in (False, True)],
    )

"""Shared by the benchmarks: server subprocesses, the wrk load generator, timers and Markdown tables."""

import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from benchmarks.workloads import COUNTER

THINKBIND = [sys.executable, "-m", "thinkbind"]
HEADERS = {"x-api-key": "benchmark", "anthropic-version": "2023-06-01", "content-type": "application/json"}
CONNECTION_COUNT = 8
ROUND_SECONDS = 1
WARMUP_SECONDS = 3
ROUND_COUNT = int(os.environ.get("BENCHMARK_ROUNDS", "21"))

# A request with the header `x-aimock-context: thinking,tool_use` gets a tool call. Any other gets text.
_AIMOCK_FIXTURES = (
    {
        "match": {"context": "thinking,tool_use"},
        "response": {"toolCalls": [{"name": "read_file", "arguments": '{"path":"a.py"}'}], "reasoning": "Thinking."},
    },
    {"match": {}, "response": {"content": "Done.", "reasoning": "Thinking."}},
)

# Replaces `COUNTER` with a new number, so that the last message of every request is unique.
_WRK_SCRIPT = """
local head, tail
local count = %d
init = function()
  head, tail = wrk.format("POST", nil, %s, io.open([[%s]], "rb"):read("*a")):match("^(.*)%s(.*)$")
end
request = function() count = count + 1; return head .. string.format("%%0%dd", count) .. tail end
"""


def build_environment(home, **variables):
    """Return a clean environment for a subprocess, with `home` as its home directory and telemetry off."""
    defaults = {"PATH": os.environ["PATH"], "HOME": str(home), "THINKBIND_HOME": str(home), "DO_NOT_TRACK": "1"}
    return defaults | variables


def find_free_port():
    """Return a loopback port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _start_process(command, home, **options):
    with subprocess.Popen(command, cwd=home, text=True, **{"env": build_environment(home), **options}) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def start_thinkbind(*arguments, stderr=None, **variables):
    """Start `thinkbind serve` or `thinkbind proxy`, and yield its URL and its process."""
    command = [*THINKBIND, *map(str, arguments), "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as home,
        _start_process(
            command, home, stdout=subprocess.PIPE, stderr=stderr, env=build_environment(home, **variables)
        ) as process,
    ):
        yield process.stdout.readline().split()[-1], process


@contextmanager
def start_aimock(*arguments, fixtures=_AIMOCK_FIXTURES):
    """Start aimock and yield its URL, or yield None if its `llmock` command is not on PATH."""
    if not shutil.which("llmock"):
        yield None
        return
    port = find_free_port()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "fixtures.json").write_text(json.dumps({"fixtures": fixtures}))
        command = ["llmock", "--port", str(port), "--fixtures", "fixtures.json", "--log-level", "silent", *arguments]
        with _start_process(command, home, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"


def _build_headers(keyword_headers):
    return HEADERS | {name.replace("_", "-"): value for name, value in keyword_headers.items()}


def send_post(url, body, path="/v1/messages", **headers):
    """Send a POST request, and return the response body. Underscores in the names of `headers` become hyphens."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url + path, data, _build_headers(headers))) as response:
        return response.read()


def measure_rate(url, body, path="/v1/messages", seconds=ROUND_SECONDS, **headers):
    """Return the requests per second under wrk. `body` contains `COUNTER` once. Raises an error if a request fails."""
    lua_headers = "{" + ", ".join(f'["{name}"] = "{value}"' for name, value in _build_headers(headers).items()) + "}"
    with tempfile.TemporaryDirectory() as directory:
        body_path = Path(directory, "body")
        body_path.write_bytes(body)
        script_path = Path(directory, "load.lua")
        script_path.write_text(_WRK_SCRIPT % (time.time() % 1000 * 1e6, lua_headers, body_path, COUNTER, len(COUNTER)))
        options = ["-t1", f"-c{CONNECTION_COUNT}", f"-d{seconds}s", "--timeout", "30s", "-s", script_path]
        output = subprocess.run(["wrk", *options, url + path], capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in output or "Socket errors" in output:
        raise RuntimeError(f"{url} failed under load:\n{output}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", output)[1])


def compare_rates(targets, **headers):
    """Return the median rate of each `(url, body)` in `targets`, or None where `url` is None.

    The targets alternate, so that other load on the machine affects them equally.
    """
    for url, body in targets:
        if url:  # warms up aimock's JIT compiler
            measure_rate(url, body, seconds=WARMUP_SECONDS, **headers)
    rounds = [[url and measure_rate(url, body, **headers) for url, body in targets] for _ in range(ROUND_COUNT)]
    return [None if None in rates else statistics.median(rates) for rates in zip(*rounds, strict=True)]


def format_comparison(rate, peer_rate):
    """Return the table cells for `peer_rate` and for the ratio of `rate` to it."""
    return (f"{peer_rate:,.1f}", f"{rate / peer_rate:.1f}") if peer_rate else ("-", "-")


def measure_median_seconds(operation, repeat_count):
    """Return the median duration of `operation`, which is called with the index of each repetition."""
    durations = []
    for index in range(repeat_count):
        start = time.perf_counter()
        operation(index)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def format_overhead(baseline_durations, durations):
    """Return the median overhead as a percentage. Each pair of durations was measured back to back."""
    pairs = zip(baseline_durations, durations, strict=True)
    return f"{statistics.median(duration / baseline - 1 for baseline, duration in pairs):+.1%}"


def print_table(header, rows):
    """Print a Markdown table."""
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def create_sender(url, shape_header="thinkbind_shape", **headers):
    """Return the `send` function for `workloads.conversation`. It passes the reply shape in `shape_header`."""
    return lambda body, shape: json.loads(send_post(url, body, **{shape_header: shape}, **headers))

"""Measures the overhead of `thinkbind serve --backend` over a mock model server that responds immediately."""

import http.client
import json
import statistics
import time
from contextlib import closing
from urllib.parse import urlsplit

import psutil

from benchmarks.common import HEADERS, print_table, send_post, start_thinkbind
from benchmarks.workloads import SIZES, build_conversation, encode_body, replace_counter
from tests.model_server import encode_delta, encode_stream_end, encode_tool_call, start_model_server

SAMPLE_COUNT = 200
TOKEN_COUNT = 2000
REASONING = encode_delta(reasoning_content="The test fails on an empty file, so the reader comes first. " * 8)
ANSWER = [REASONING + encode_delta(content="FIRST"), encode_stream_end()]


def open_connection(url):
    """Return a context manager for an HTTP connection to `url`."""
    return closing(http.client.HTTPConnection(urlsplit(url).netloc))


def measure_first_token(connection, path, body):
    """Send `body`, and return the seconds until the first answer token arrives."""
    start = time.perf_counter()
    connection.request("POST", path, body, HEADERS)
    response = connection.getresponse()
    while b"FIRST" not in (data := response.read1()):
        assert data, "the stream ended without its token"
    seconds = time.perf_counter() - start
    response.read()
    return seconds


def build_request_body(url, model_server, size, turn_count):
    """Return an encoded streaming request of about `size` bytes, with valid signatures from the server at `url`."""

    def send_turn(body, shape):
        tool_call = encode_tool_call(0, name="read_file", arguments='{"path":"a.py"}')
        model_server.enqueue_replies([REASONING, tool_call, encode_stream_end()] if "tool_use" in shape else ANSWER)
        return json.loads(send_post(url, body))

    return encode_body(build_conversation(send_turn, size, turn_count) | {"stream": True})


def measure_first_token_latency(url, model_server):
    """Yield a table row of first-token latencies for each request size, through thinkbind and direct.

    The two routes alternate, and the model server receives the same bytes on both. Each request ends in a new message.
    """
    for name, (size, turn_count) in SIZES.items():
        body = build_request_body(url, model_server, size, turn_count)
        samples = []
        with open_connection(url) as thinkbind_connection, open_connection(model_server.url) as direct_connection:
            for sample_index in range(SAMPLE_COUNT):
                model_server.enqueue_replies(ANSWER, ANSWER)
                thinkbind_seconds = measure_first_token(
                    thinkbind_connection, "/v1/messages", replace_counter(body, sample_index)
                )
                forwarded_body = model_server.requests[-1][1]
                direct_seconds = measure_first_token(direct_connection, "/v1/chat/completions", forwarded_body)
                samples.append((thinkbind_seconds, direct_seconds))
                model_server.requests.clear()
        overhead_quantiles = statistics.quantiles(
            [thinkbind_seconds - direct_seconds for thinkbind_seconds, direct_seconds in samples], n=20
        )
        medians = map(statistics.median, zip(*samples, strict=True))
        yield name, *(f"{seconds * 1e3:.2f}" for seconds in (*medians, overhead_quantiles[9], overhead_quantiles[18]))


def measure_token_cpu_time(url, model_server, process):
    """Yield table rows of the CPU time of `process` per streamed token.

    Tokens arrive 1 ms apart, so that each needs its own read and write, as with a real model.
    """
    body = {"model": "any", "max_tokens": TOKEN_COUNT, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    for name, field in (("Text", "content"), ("Sealed reasoning", "reasoning_content")):
        model_server.enqueue_replies(
            [
                REASONING,
                *[encode_delta(**{field: " word"}), lambda _: time.sleep(0.001)] * TOKEN_COUNT,
                encode_stream_end(),
            ]
        )
        start_cpu_seconds = sum(process.cpu_times()[:2])
        send_post(url, body)
        yield name, f"{(sum(process.cpu_times()[:2]) - start_cpu_seconds) / TOKEN_COUNT * 1e6:.0f}"


def main():
    """Run both benchmarks and print their tables."""
    with (
        start_model_server("model") as model_server,
        start_thinkbind("serve", "--backend", model_server.url, THINKBIND_API_KEY=HEADERS["x-api-key"]) as (
            url,
            process,
        ),
    ):
        header = ("First token, ms", "Through thinkbind", "Direct", "Added, median", "Added, 95th percentile")
        print_table(header, measure_first_token_latency(url, model_server))
        print_table(
            ("Streamed token", "CPU time, µs"), measure_token_cpu_time(url, model_server, psutil.Process(process.pid))
        )

"""The rate, latency and memory of `thinkbind proxy` with analysis, compared with aimock's proxy mode.

The upstream is an nginx with a fixed reply. aimock runs without `--strict`, with which it forwards nothing.
"""

import asyncio
import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.common import (
    HEADERS,
    compare_rates,
    create_sender,
    find_free_port,
    format_comparison,
    measure_median_seconds,
    measure_rate,
    print_table,
    start_aimock,
    start_thinkbind,
)
from benchmarks.workloads import SIZES, build_conversation, encode_body, replace_counter

STREAM_COUNT = 1000

_REPLY = {
    "id": "msg_$request_id",
    "type": "message",
    "role": "assistant",
    "model": "claude-fable-5-1",
    "content": [
        {"type": "thinking", "thinking": "", "signature": "$request_id" * 10},
        {"type": "text", "text": "Case $request_id passes."},
    ],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 100, "output_tokens": 20},
}
# `return` would respond before the body is read, so the outer server reads it and then proxies to the inner one.
# Requests that build a conversation go to the simulator, through the proxy, so that it sees every block issued.
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; keepalive_requests 100000000; client_max_body_size 8m; client_body_buffer_size 2m;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  proxy_http_version 1.1;
  upstream canned { server unix:%(directory)s/socket; keepalive 32; keepalive_requests 100000000; }
  server { listen unix:%(directory)s/socket; default_type application/json; return 200 '%(reply)s'; }
  server {
    listen 127.0.0.1:%(port)d;
    location / {
      if ($http_thinkbind_shape) { rewrite ^ /simulator last; }
      proxy_pass http://canned; proxy_pass_request_body off;
      proxy_set_header Content-Length ""; proxy_set_header Connection "";
    }
    location /simulator { proxy_pass %(simulator)s/v1/messages; }
  }
}
"""


@contextmanager
def start_upstream(simulator_url):
    """Start nginx with the fixed reply, and yield its URL."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        fields = {"directory": directory, "port": port, "reply": json.dumps(_REPLY), "simulator": simulator_url}
        Path(directory, "nginx.conf").write_text(_NGINX_CONFIG % fields)
        command = [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", "nginx.conf", "-p", directory]
        with subprocess.Popen(command) as process:
            try:
                while process.poll() is None and not Path(directory, "nginx.pid").exists():
                    time.sleep(0.02)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


def open_connection(url):
    """Return a context manager for an HTTP connection to `url`."""
    return closing(HTTPConnection(urlsplit(url).netloc))


def read_metric(monitoring_url, metric, labels=""):
    """Return the sum of the samples of `metric` whose labels start with `labels`."""
    with open_connection(monitoring_url) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return sum(map(float, re.findall(rf"^thinkbind_{metric}(?:{{{labels}.*}})? (\S+)$", text, re.MULTILINE)))


def measure_latency(url, body):
    """Return the median latency in milliseconds of sequential requests on one connection."""
    with open_connection(url) as connection:

        def send_request(index):
            connection.request("POST", "/v1/messages", replace_counter(body, index), HEADERS)
            connection.getresponse().read()

        return measure_median_seconds(send_request, 300) * 1000


def measure_cpu_time(url, body):
    """Return the CPU time in microseconds per request of the process that listens at `url`."""
    port = urlsplit(url).port
    process = next(
        child
        for child in psutil.Process().children(recursive=True)
        if any(connection.laddr.port == port for connection in child.net_connections("tcp"))
    )
    start_seconds = sum(process.cpu_times()[:2])
    request_count = measure_rate(url, body, seconds=2) * 2
    return (sum(process.cpu_times()[:2]) - start_seconds) / request_count * 1e6


def compare_proxies(upstream_url, proxy_url, monitoring_url, aimock_url):
    """Print the tables of request rates, and of added latency and CPU time."""
    rate_rows = []
    cost_rows = []
    urls = (proxy_url, aimock_url)
    for name, (size_bytes, turn_count) in SIZES.items():
        body = encode_body(build_conversation(create_sender(proxy_url), size_bytes, turn_count))
        analyzed_before = read_metric(monitoring_url, "requests_total")
        unchecked_before = read_metric(monitoring_url, "unchecked_requests_total")
        rate, aimock_rate = compare_rates([(url, body) for url in urls])
        analyzed_count = read_metric(monitoring_url, "requests_total") - analyzed_before
        unchecked_count = read_metric(monitoring_url, "unchecked_requests_total") - unchecked_before
        counts = (f"{analyzed_count:,.0f}", f"{unchecked_count:,.0f}")
        rate_rows.append((name, f"{rate:,.0f}", *format_comparison(rate, aimock_rate), *counts))
        direct_latency = statistics.median(measure_latency(upstream_url, body) for _ in range(3))
        added_latencies = [f"{measure_latency(url, body) - direct_latency:.2f}" if url else "-" for url in urls]
        cpu_times = [f"{measure_cpu_time(url, body):,.0f}" if url else "-" for url in urls]
        cost_rows.append((name, *added_latencies, *cpu_times))
    print_table(("Request", "thinkbind, requests/s", "aimock", "Ratio", "Analyzed", "Not checked"), rate_rows)
    print_table(("Request", "thinkbind, added ms", "aimock", "thinkbind, CPU µs per request", "aimock"), cost_rows)
    backlog_count = read_metric(monitoring_url, "unchecked_requests_total", 'reason="backlog"')
    print(f"Not checked because the buffer was full: {backlog_count:.0f}. The rest were in progress when wrk ended.\n")


async def measure_stream_memory(body):
    """Return the proxy's resident megabytes when idle and with `STREAM_COUNT` streams, and its unchecked requests."""
    open_writers = []

    async def start_endless_stream(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(len(body))
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + b"event: ping\ndata: {}\n\n" * 400)
        open_writers.append(writer)

    async with await asyncio.start_server(start_endless_stream, "127.0.0.1", 0) as server:
        upstream_url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with start_thinkbind("proxy", "--upstream", upstream_url) as (url, process):
            monitoring_url = process.stdout.readline().split()[-1]
            get_memory_info = psutil.Process(process.pid).memory_info
            idle_bytes = get_memory_info().rss
            head = b"POST /v1/messages HTTP/1.1\r\nhost: proxy\r\ncontent-length: %d\r\n\r\n" % len(body)
            for index in range(STREAM_COUNT):
                reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
                writer.write(head + replace_counter(body, index))
                await reader.readuntil(b"ping")
                open_writers.append(writer)
            loaded_bytes = get_memory_info().rss
            unchecked_count = read_metric(monitoring_url, "unchecked_requests_total")
            for writer in open_writers:
                writer.close()
            await asyncio.sleep(0.5)
    return idle_bytes >> 20, loaded_bytes >> 20, f"{unchecked_count:.0f}"


def main():
    """Print all tables."""
    with start_thinkbind("serve") as (simulator_url, _):
        with (
            start_upstream(simulator_url) as upstream_url,
            start_thinkbind("proxy", "--upstream", upstream_url) as (proxy_url, process),
            start_aimock("--proxy-only", "--provider-anthropic", upstream_url, fixtures=()) as aimock_url,
        ):
            compare_proxies(upstream_url, proxy_url, process.stdout.readline().split()[-1], aimock_url)
            print(f"Resident after the load: {psutil.Process(process.pid).memory_info().rss >> 20} MB\n")
        bodies = {name: encode_body(build_conversation(create_sender(simulator_url), *SIZES[name])) for name in SIZES}
    rows = ((name, *asyncio.run(measure_stream_memory(body))) for name, body in bodies.items())
    print_table(("Request", "Idle, MB", f"With {STREAM_COUNT:,} open streams", "Not checked"), rows)

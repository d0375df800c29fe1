"""Measures the latency of each server feature over HTTP, at a typical size and at ten times that size.

A ratio well above ten indicates superlinear cost. Each `measure_*` function returns a median in seconds.
"""

import base64
import http.client
import json
import os
import subprocess
import tempfile
import time
from urllib.parse import urlsplit

from benchmarks.common import (
    HEADERS,
    THINKBIND,
    build_environment,
    create_sender,
    measure_median_seconds,
    print_table,
    start_thinkbind,
)
from benchmarks.workloads import COUNTER, build_conversation, build_tool, encode_body, generate_code, replace_counter

BETAS = (
    "thinking-binding-controls-2026-08-01,message-threads-2026-08-12,compact-2026-09-04,compact-2026-01-12,"
    "context-management-2025-06-27"
)
SAMPLE_COUNT = 15


class BenchmarkClient:
    """One keep-alive connection to the server at `url`."""

    def __init__(self, url):
        self.url = url
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc)

    def send_request(self, data, path="/v1/messages", key="benchmark", status=200):
        """POST `data`, or GET if it is None. Assert that the status is `status`, and return the response body."""
        headers = HEADERS | {"anthropic-beta": BETAS, "x-api-key": key}
        self._connection.request("POST" if data else "GET", path, data, headers)
        response = self._connection.getresponse()
        response_body = response.read()
        assert response.status == status, response_body[:300]
        return response_body

    def build_history(self, scale, **fields):
        """Return a request body of 250 KB and 40 turns, both multiplied by `scale`."""
        return build_conversation(create_sender(self.url), 250_000 * scale, 40 * scale, **fields)

    def measure_request(self, body, **options):
        """Measure `body`, with a different last message in each sample."""
        data = encode_body(body)
        bodies = [replace_counter(data, number) for number in range(SAMPLE_COUNT)]
        return measure_median_seconds(lambda number: self.send_request(bodies[number], **options), SAMPLE_COUNT)


def build_resend_benchmark(**fields):
    """Return a function that measures a resent history with the extra request `fields`."""
    return lambda client, scale: client.measure_request(client.build_history(scale) | fields)


def measure_cold_cache(client, scale):
    """Measure a history that is not in the parser's caches."""
    data = encode_body(client.build_history(scale), 0)
    # Extra whitespace makes every message miss the parser's caches, without being an edit.
    bodies = [data.replace(b'"role":', b'"role":' + b" " * (number + 1)) for number in range(SAMPLE_COUNT)]
    return measure_median_seconds(lambda number: client.send_request(bodies[number]), SAMPLE_COUNT)


def measure_new_accounts(client, scale):
    """Measure a history that a different account sends each time."""
    data = encode_body(client.build_history(scale), 0)
    return measure_median_seconds(lambda number: client.send_request(data, key=f"account-{number}"), SAMPLE_COUNT)


def measure_rejection(client, scale):
    """Measure a history that is rejected for an edited tool result."""
    body = client.build_history(scale)
    body["messages"][-3]["content"][0]["content"] = "[cleared]"
    return client.measure_request(body, status=400)


def measure_dropped_thinking(client, scale):
    """Measure a history whose thinking is all dropped for a changed system prompt."""
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return client.measure_request(client.build_history(scale) | {"system": "Changed.", "thinking": binding})


def measure_many_tools(client, scale):
    """Measure a request with 500 tools times `scale`."""
    tool_definitions = [
        build_tool(f"tool_{number}") | {"description": generate_code(400, number)} for number in range(500 * scale)
    ]
    return client.measure_request(build_conversation(create_sender(client.url), 1000, 1, tools=tool_definitions))


def measure_new_image(client, scale):
    """Measure a request with a new image of `scale` MB."""

    def build_request():
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(os.urandom(size)).decode()}
        content = [{"type": "image", "source": source}]
        return encode_body(
            {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [{"role": "user", "content": content}]}
        )

    size = 1_000_000 * scale
    bodies = [build_request() for _ in range(5)]
    return measure_median_seconds(lambda number: client.send_request(bodies[number]), len(bodies))


def measure_token_counting(client, scale):
    """Measure `count_tokens` on a resent history."""
    return client.measure_request(client.build_history(scale), path="/v1/messages/count_tokens")


def measure_thread(client, scale):
    """Measure one more turn of a stored thread."""
    reply_ids = [
        json.loads(client.send_request(encode_body(client.build_history(scale) | {"thread": {"type": "create"}}, 0)))[
            "id"
        ]
    ]

    def continue_thread(number):
        turn = {"model": "claude-fable-5-1", "max_tokens": 999, "messages": [{"role": "user", "content": COUNTER}]}
        thread = {"type": "continue", "previous_message_id": reply_ids[-1]}
        reply_ids.append(json.loads(client.send_request(encode_body(turn | {"thread": thread}, number)))["id"])

    return measure_median_seconds(continue_thread, SAMPLE_COUNT)


def measure_batch(client, scale):
    """Measure a batch of 1,000 items times `scale`, from its creation to the download of its results."""
    params = build_conversation(create_sender(client.url), 1000, 1)
    data = encode_body(
        {"requests": [{"custom_id": f"item-{number}", "params": params} for number in range(1000 * scale)]}
    )

    def run_batch(_):
        path = "/v1/messages/batches/" + json.loads(client.send_request(data, "/v1/messages/batches"))["id"]
        while json.loads(client.send_request(None, path))["processing_status"] != "ended":
            time.sleep(0.02)
        assert client.send_request(None, f"{path}/results").count(b'"succeeded"') == 1000 * scale

    return measure_median_seconds(run_batch, 3)


FEATURES = {
    "A resent history (250 KB, 40 turns)": build_resend_benchmark(),
    "The same, streamed": build_resend_benchmark(stream=True),
    "The same, seen for the first time": measure_cold_cache,
    "The same, from a new account each time": measure_new_accounts,
    "The same, refused for an edit": measure_rejection,
    "The same, with all thinking dropped": measure_dropped_thinking,
    "The same, with `cache_control`": build_resend_benchmark(cache_control={"type": "ephemeral"}),
    "The same, with context editing": build_resend_benchmark(
        context_management={
            "edits": [
                {"type": "clear_thinking_20251015"},
                {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 5}},
            ]
        }
    ),
    "The same, compacted on demand": build_resend_benchmark(compaction={"type": "summarize"}),
    "The same, compacted at a threshold": build_resend_benchmark(
        context_management={
            "edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}]
        },
    ),
    "The same, to `count_tokens`": measure_token_counting,
    "The same, as a thread": measure_thread,
    "500 tools": measure_many_tools,
    "A new 1 MB image": measure_new_image,
    "A batch of 1,000, from creation to results": measure_batch,
}


def measure_startup(*arguments):
    """Measure the run time of `thinkbind` with `arguments`."""
    with tempfile.TemporaryDirectory() as home:
        command = [*THINKBIND, *arguments]
        return measure_median_seconds(
            lambda _: subprocess.run(command, env=build_environment(home), capture_output=True), 9
        )


def main():
    """Print the latency table and the startup table."""

    def iter_rows(client):
        for name, measure in FEATURES.items():
            base_seconds = measure(client, 1)
            scaled_seconds = measure(client, 10)
            yield (
                name,
                f"{base_seconds * 1000:,.2f}",
                f"{scaled_seconds * 1000:,.2f}",
                f"{scaled_seconds / base_seconds:.1f}",
            )

    with start_thinkbind("serve") as (url, _):
        print_table(("One request", "ms", "At ten times the size, ms", "Ratio"), iter_rows(BenchmarkClient(url)))
    commands = (("--help",), ("run", "--", "true"))
    print_table(
        ("Command", "Seconds"),
        ((f"`thinkbind {' '.join(command)}`", f"{measure_startup(*command):.2f}") for command in commands),
    )

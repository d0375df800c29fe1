"""Compares a turn through `Guard` with the bare SDK call, and measures the memory that a `Guard` holds."""

import itertools
import json
import logging
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import anthropic
import httpx2
import psutil

from benchmarks.common import format_overhead, print_table, start_thinkbind
from benchmarks.workloads import SIZES, build_conversation

TURN_COUNT = 100
CAPACITY_TURN_COUNT = 8


def create_guard(**options):
    """Return a `Guard`. It is imported late, so that `measure_capacity` counts its modules as growth."""
    from thinkbind import Guard

    return Guard(**options)


def time_turn(client, body, streamed):
    """Send one request. Return its wall-clock and CPU seconds, and the reply."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    if streamed:
        with client.messages.stream(**body) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**body)
    return (time.perf_counter() - wall_start, time.process_time() - cpu_start), reply


def measure_overhead(url, size, streamed, as_dicts):
    """Return the median times and Guard's overhead. The clients alternate, so that load affects both equally."""
    guard = create_guard(strict=True)
    options = {"base_url": url, "api_key": "benchmark", "default_headers": {"thinkbind-shape": "thinking,text"}}
    clients = [anthropic.Anthropic(**options), anthropic.Anthropic(**options, middleware=[guard])]

    def get_content(reply):
        """Return the content to resend: SDK objects, as in the SDK's examples, or dicts, as frameworks send."""
        return reply.to_dict()["content"] if as_dicts else reply.content

    def make_sender(client):
        def send_request(body, shape):
            reply = client.messages.create(**body, extra_headers={"thinkbind-shape": shape})
            replies[client].append(reply)
            return reply.to_dict()

        return send_request

    replies = {client: [] for client in clients}
    bodies = [build_conversation(make_sender(client), *size) for client in clients]
    times = ([], [])
    for client, body in zip(clients, bodies, strict=True):
        for message, reply in zip(body["messages"][1::2], replies[client], strict=True):
            message["content"] = get_content(reply)
    for number in range(TURN_COUNT):
        for client, body, samples in zip(clients, bodies, times, strict=True):
            seconds, reply = time_turn(client, body, streamed)
            samples.append(seconds)
            assistant_message = {"role": "assistant", "content": get_content(reply)}
            body["messages"] += [assistant_message, {"role": "user", "content": f"Now case {number}."}]
    assert guard.counts.requests == size[1] + TURN_COUNT and not guard.counts.faults
    (bare, bare_cpu), (guarded, guarded_cpu) = (zip(*samples, strict=True) for samples in times)
    medians = (f"{statistics.median(samples) * 1e3:.2f}" for samples in (bare, guarded))
    return *medians, format_overhead(bare, guarded), format_overhead(bare_cpu, guarded_cpu)


def build_reply_content(number, turn):
    """Return the mocked reply to `turn` of conversation `number`. It is rebuilt on demand, so no history is kept."""
    signature = f"{number:06}-{turn}-" * 50
    text = f"Answer {turn} in conversation {number}. " * 10
    return [{"type": "thinking", "thinking": "", "signature": signature}, {"type": "text", "text": text}]


def build_request(number, turn, edited_turn):
    """Return the request for `turn` of conversation `number`, whose system prompt changes at `edited_turn`."""
    messages = []
    for index in range(turn + 1):
        messages.append({"role": "user", "content": f"Question {index} in conversation {number}."})
        messages.append({"role": "assistant", "content": build_reply_content(number, index)})
    system = f"You help customer {number}." + " Be brief." * (turn >= edited_turn)
    return {"model": "claude-fable-5-1", "max_tokens": 1024, "system": system, "messages": messages[:-1]}


def build_response(request, edited_turn):
    """Return a reply, or the binding 400 for an edited request without "drop_block"."""
    body = json.loads(request.content)
    number = int(body["system"].split()[3].rstrip("."))
    turn = len(body["messages"]) // 2
    if turn >= edited_turn and "thinking" not in body:
        message = (
            "messages.1.content.0: Invalid `signature` in `thinking` block. "
            "The block is bound to a different conversation."
        )
        error = {"type": "invalid_request_error", "message": message}
        return httpx2.Response(400, json={"type": "error", "error": error})
    reply = {"id": f"msg_{number}_{turn}", "role": "assistant", "model": body["model"], "stop_reason": "end_turn"}
    return httpx2.Response(200, json=reply | {"content": build_reply_content(number, turn)})


def measure_capacity(conversation_count, edited_turn):
    """Run concurrent conversations in round-robin order, each with one edit and its recovery, at default settings.

    Return the counts, and the process's resident MB when idle and at its peak. Call it in a new process.
    """
    process = psutil.Process()
    idle_bytes = peak_bytes = process.memory_info().rss
    logging.getLogger("thinkbind").setLevel(logging.ERROR)
    guard = create_guard()
    transport = httpx2.MockTransport(lambda request: build_response(request, edited_turn))
    http_client = httpx2.Client(transport=transport)
    client = anthropic.Anthropic(api_key="benchmark", http_client=http_client, middleware=[guard])
    for turn, number in itertools.product(range(CAPACITY_TURN_COUNT), range(conversation_count)):
        client.messages.create(**build_request(number, turn, edited_turn))
        if number % 100 == 99:  # `ru_maxrss` would include the parent process's peak
            peak_bytes = max(peak_bytes, process.memory_info().rss)
    return guard.counts, idle_bytes / 1e6, peak_bytes / 1e6


def print_capacity_table(conversation_count=10_000):
    """Print the edits found and the memory, for an edit in the last turn and for one in the second."""
    rows = []
    for edited_turn in (CAPACITY_TURN_COUNT - 1, 1):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            counts, idle_mb, peak_mb = pool.submit(measure_capacity, conversation_count, edited_turn).result()
        assert not counts.faults
        totals = (f"{count:,}" for count in (counts.edits, counts.recoveries, counts.forgotten_blocks))
        rows.append((f"Edited in turn {edited_turn + 1}", *totals, f"{peak_mb - idle_mb:.0f}", f"{peak_mb:.0f}"))
    title = f"{conversation_count:,} conversations of {CAPACITY_TURN_COUNT} turns"
    print_table((title, "Edits found", "Recoveries", "Forgotten blocks", "Growth, MB", "Peak resident, MB"), rows)


def main():
    """Print both tables."""
    cases = [("1 MB", SIZES["1 MB"]), ("200 KB", (200_000, 200))]
    with start_thinkbind("serve") as (url, _):
        rows = (
            (
                f"{name}, {form}" + ", streamed" * streamed,
                *measure_overhead(url, size, streamed, form == "dictionaries"),
            )
            for form, (name, size), streamed in itertools.product(("objects", "dictionaries"), cases, (False, True))
        )
        print_table(("200 turns", "Bare SDK, ms", "Guard, ms", "More time", "More of the client's CPU"), rows)
    print_capacity_table()

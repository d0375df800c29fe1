"""Repair: the prompt cache that it keeps, the time that it adds to a request, and the growth of its state."""

import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import anthropic

from benchmarks.common import print_table, send_post, start_thinkbind
from benchmarks.workloads import SIZES, build_conversation, build_tool, encode_body
from thinkbind import Guard
from thinkbind.binding.models import load_rules
from thinkbind.flow import Flow, Response
from thinkbind.protocol.routes import Route
from thinkbind.repair.database_store import DatabaseStore
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.repair.memory_store import MemoryStore
from thinkbind.sealing.keyring import KeyRing

RULES_TEXT = "".join(f"Rule {index}: review each change with care.\n" for index in range(1200))  # 12,000 tokens
REQUEST_COUNT = 8
MEASURED_TURN_COUNT = 30


def measure_cache_usage(url, guard, key):
    """Return the blocks that the last request lost, and the total cache writes and reads, of the editing agent."""
    client = anthropic.Anthropic(base_url=url, api_key=key, middleware=[guard])
    messages = [{"role": "user", "content": "Fix the failing test."}]
    usages = []
    for minute in range(REQUEST_COUNT):
        dropped_before = guard.counts.dropped_blocks
        reply = client.messages.create(
            model="claude-fable-5-1",
            max_tokens=4096,
            system=f"{RULES_TEXT}It is 09:0{minute}.",
            tools=[build_tool("read_file"), *[build_tool("deploy")] * (minute >= REQUEST_COUNT // 2)],
            messages=messages,
            cache_control={"type": "ephemeral"},
            extra_headers={"thinkbind-shape": "thinking,tool_use"},
        )
        usages.append(reply.usage)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Done."}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    return (
        guard.counts.dropped_blocks - dropped_before,
        sum(usage.cache_creation_input_tokens for usage in usages),
        sum(usage.cache_read_input_tokens for usage in usages),
    )


class TimedRepair:
    """Sends requests to `url` through an interceptor, and records the elapsed and the CPU time of its two hooks."""

    def __init__(self, url, records):
        self.durations = []
        self.cpu_durations = []
        self.state_sizes = []
        self.interceptor = RepairInterceptor(load_rules(), records=records)
        self._url = url
        self._records = records

    def send_request(self, body, shape):
        """Send `body` with a new time in its system prompt, and return the reply."""
        system = f"{body['system']}\nIt is minute {len(self.durations)}."
        flow = Flow(route=Route(), raw_body=encode_body(body | {"system": system}))
        self.durations.append(0)
        self.cpu_durations.append(0)
        self._time_hook(self.interceptor.request, flow)
        flow.response = Response(200, json.loads(send_post(self._url, flow.raw_body, thinkbind_shape=shape)))
        self._time_hook(self.interceptor.response, flow)
        self.state_sizes.append(getattr(self._records, "size_bytes", None))
        return flow.response.body

    def _time_hook(self, hook, flow):
        start = time.perf_counter()
        cpu_start = time.process_time()
        hook(flow)
        self.cpu_durations[-1] += time.process_time() - cpu_start
        self.durations[-1] += time.perf_counter() - start


def measure_overhead(url, records, size_bytes, turn_count):
    """Return the median elapsed and CPU milliseconds that repair adds to each further turn of a conversation."""
    timed = TimedRepair(url, records)
    body = build_conversation(timed.send_request, size_bytes, turn_count, system=RULES_TEXT[: len(RULES_TEXT) // 4])
    for _ in range(MEASURED_TURN_COUNT):
        reply = timed.send_request(body, "thinking,text")
        body["messages"] += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": "Go on."}]
    assert not timed.interceptor.summary.fallbacks
    samples = (timed.durations[-MEASURED_TURN_COUNT:], timed.cpu_durations[-MEASURED_TURN_COUNT:])
    return [f"{statistics.median(durations) * 1000:.2f}" for durations in samples]


def main():
    """Print the three tables."""
    logging.getLogger("thinkbind").setLevel(logging.ERROR)
    with start_thinkbind("serve") as (url, _), tempfile.TemporaryDirectory() as directory:
        dropping = measure_cache_usage(url, Guard(), "drop-block")
        repairing = measure_cache_usage(url, Guard(repair=True), "repair")
        header = ["Guard", "Blocks dropped from the last request", "Cache writes", "Cache reads"]
        print_table(header, [('with "drop_block"', *dropping), ("with repair", *repairing)])
        print(f"Repair writes {dropping[1] / repairing[1]:.1f} times fewer tokens to the cache.\n")

        ring = KeyRing(Path(directory, "keys.json"))
        stores = {"memory": MemoryStore(), "SQLite": DatabaseStore(Path(directory, "repair.db"), ring)}
        rows = (
            (size, name, *measure_overhead(url, store, *SIZES[size]))
            for size in ("100 KB", "1 MB")
            for name, store in stores.items()
        )
        print_table(["Request", "State", "Added ms", "Added CPU ms"], rows)

        timed = TimedRepair(url, MemoryStore())
        build_conversation(timed.send_request, *SIZES["1 MB"], system=RULES_TEXT)
        print_table(["Turns", "Bytes of state"], ((count, timed.state_sizes[count - 1]) for count in (1, 50, 100, 200)))

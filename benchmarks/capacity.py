"""How many edits `thinkbind proxy` finds in many concurrent conversations at default settings, and in what memory.

The conversations take turns, so each is the least recently used one when its next request arrives. Each changes its
system prompt in its last turn. The upstream returns the reply that the request names in a header.
"""

import asyncio
import hashlib
import json
import os
import subprocess
import time

import aiohttp
import psutil
from aiohttp import web

from benchmarks.common import HEADERS, print_table, start_thinkbind
from benchmarks.proxy import read_metric

CONVERSATION_COUNT = int(os.environ.get("BENCHMARK_CONVERSATIONS", "50000"))
TURN_COUNT = 8
_CONNECTION_COUNT = 8
_MAX_BACKLOG_BYTES = 2**23
_TOOLS = [{"name": f"tool_{index}", "input_schema": {"type": "object"}} for index in range(5)]


def build_reply(conversation, turn):
    """Return the content of one reply, which is the same on every call."""
    token = hashlib.sha256(b"%d %d" % (conversation, turn)).hexdigest()
    return [
        {"type": "thinking", "thinking": "", "signature": token * 4},
        {"type": "text", "text": f"Looking up {token[:12]}."},
        {"type": "tool_use", "id": f"toolu_{token[12:36]}", "name": "tool_0", "input": {"turn": turn}},
    ]


def build_request(conversation, turn):
    """Return the body of one request."""
    messages = [{"role": "user", "content": f"Question {conversation}."}]
    for content in (build_reply(conversation, earlier) for earlier in range(turn)):
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "Done."}
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    system = "You answer questions." + " It is late." * (turn == TURN_COUNT - 1)
    return {"model": "claude-fable-5-1", "system": system, "tools": _TOOLS, "messages": messages}


async def answer_request(request):
    """Return the reply that the header `x-reply` names."""
    await request.read()
    conversation, turn = map(int, request.headers["x-reply"].split())
    return web.json_response({"id": f"msg_{conversation}_{turn}", "content": build_reply(conversation, turn)})


async def send_requests(url, monitoring_url, process):
    """Send all requests at the rate of the analysis, and return the proxy's peak resident bytes."""
    pending = ((conversation, turn) for turn in range(TURN_COUNT) for conversation in range(CONVERSATION_COUNT))
    peak_bytes = 0

    async def send_pending(session):
        nonlocal peak_bytes
        for conversation, turn in pending:
            data = json.dumps(build_request(conversation, turn))
            async with session.post(
                url + "/v1/messages", data=data, headers={"x-reply": f"{conversation} {turn}"}
            ) as reply:
                await reply.read()
            if conversation % 500 == 0:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                while read_metric(monitoring_url, "backlog_bytes") > _MAX_BACKLOG_BYTES:
                    time.sleep(0.2)  # blocks the other senders too

    async with aiohttp.ClientSession(headers=HEADERS) as session:
        await asyncio.gather(*(send_pending(session) for _ in range(_CONNECTION_COUNT)))
    while read_metric(monitoring_url, "backlog_bytes"):
        await asyncio.sleep(0.2)
    return max(peak_bytes, process.memory_info().rss)


async def measure_capacity():
    """Return one table row."""
    runner = web.ServerRunner(web.Server(answer_request, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    upstream_url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    with start_thinkbind("proxy", "--upstream", upstream_url, stderr=subprocess.DEVNULL) as (url, process):
        monitoring_url = process.stdout.readline().split()[-1]
        proxy = psutil.Process(process.pid)
        peak_bytes = await send_requests(url, monitoring_url, proxy)
        names = ("findings_total", "forgotten_blocks_total", "unchecked_requests_total")
        counts = [f"{read_metric(monitoring_url, name):,.0f}" for name in names]
        cpu_milliseconds = sum(proxy.cpu_times()[:2]) * 1000 / (CONVERSATION_COUNT * TURN_COUNT)
    await runner.cleanup()
    return f"{CONVERSATION_COUNT:,}", *counts, peak_bytes >> 20, f"{cpu_milliseconds:.2f}"


def main():
    """Print the table."""
    header = ("Conversations", "Edits found", "Blocks forgotten", "Not checked", "Peak MB", "CPU ms per request")
    print_table(header, [asyncio.run(measure_capacity())])

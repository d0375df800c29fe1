"""Soak test: mixed load on two workers, PostgreSQL and the proxy, while workers are killed and the database restarts.

    .venv/bin/python tests/soak.py [MINUTES]

It fails on a wrong verdict, on an acknowledged write that is lost, and on a process whose memory still grows after
its caches have had time to fill. It takes 20 minutes by default, so the test command does not include it.
"""

import http.client
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from services import start_postgres, wait_until
from support import BINDING_BETA, ScriptedConversation, make_user_message, send_request, start_server

BETAS = (BINDING_BETA, "message-threads-2026-08-12", "compact-2026-09-04")
KILL_INTERVAL_SECONDS = 20
RESTART_INTERVAL_SECONDS = 120
WARM_UP_SECONDS = 700  # on an otherwise idle machine
MAX_MEMORY_GROWTH = 1.1
PROXY_MEGABYTES = 48  # small enough that the ledger is full before the warm-up ends


class ServiceUnavailableError(Exception):
    """A request failed visibly because a worker or the database was down."""


def send_once(send):
    """Return `send()`. Raise `ServiceUnavailableError` on a connection error, a 502 or a 503."""
    try:
        response = send()
    except (OSError, http.client.HTTPException) as error:
        raise ServiceUnavailableError from error
    if response.status in (502, 503):
        raise ServiceUnavailableError
    return response


def send_with_retries(send):
    """Call `send` until the service is available, and return the response."""
    while True:
        try:
            return send_once(send)
        except ServiceUnavailableError:
            time.sleep(0.2)


class LoadClient(ScriptedConversation):
    """A conversation with a random account and a random first message."""

    def __init__(self, url, rng):
        super().__init__(url, key=f"key-{rng.randrange(20)}", betas=BETAS)
        self.messages[0] = make_user_message(rng.randbytes(rng.randrange(100, 20_000)).hex())
        self.rng = rng

    def send_messages(self, *arguments, **fields):
        """Send the conversation, and raise `ServiceUnavailableError` if the service is down."""
        return send_once(lambda: ScriptedConversation.send_messages(self, *arguments, **fields))

    def send_raw_request(self, method, path, body=None, **headers):
        """Send a request to any route with this client's key."""
        return send_request(
            self.url, method, path, body, {"x-api-key": self.key, "anthropic-beta": BINDING_BETA, **headers}
        )

    def run_random_turns(self):
        """Run 2 to 14 turns, and assert that no thinking block is dropped."""
        for _ in range(self.rng.randrange(2, 15)):
            shape = self.rng.choice(["thinking,text", "thinking,tool_use,thinking,tool_use"])
            assert self.run_turn(shape, "error", cache_control={"type": "ephemeral"})["input_transformations"] == []


def run_stream_scenario(client):
    """Assert that a streamed reply completes."""
    client.run_random_turns()
    stream = client.send_messages(stream=True)
    assert stream.status == 200 and b"message_stop" in stream.data


def run_edit_scenario(client):
    """Assert that a changed system prompt is rejected."""
    client.run_random_turns()
    assert "The `system` prompt differs" in client.send_messages(system="Changed.").error


def run_compaction_scenario(client):
    """Assert that thinking stays valid across an on-demand compaction."""
    client.run_random_turns()
    summary = client.send_messages(messages=client.messages[:3], compaction={"type": "summarize"}).message
    client.messages[:3] = [{"role": "assistant", "content": summary["content"]}]
    client.run_random_turns()


def run_thread_scenario(client):
    """Assert that thinking from a thread stays valid when the full history is resent."""
    reply = client.run_turn(thread={"type": "create"})
    for _ in range(5):
        continuation = {"type": "continue", "previous_message_id": reply["id"]}
        reply = client.run_turn(thread=continuation, system=None, tools=None, messages=client.messages[-1:])
    client.run_random_turns()


def run_upload_scenario(client):
    """Upload a file, and return a function that asserts that it is still stored."""
    form = '--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nNotes.\r\n--b--\r\n'
    headers = {"content-type": "multipart/form-data; boundary=b"}
    path = "/v1/files/" + send_once(lambda: client.send_raw_request("POST", "/v1/files", form, **headers)).message["id"]

    def verify_file():
        assert send_with_retries(lambda: client.send_raw_request("GET", path)).message["size_bytes"] == 6

    return verify_file


def run_batch_scenario(client):
    """Create a batch, and return a function that asserts that each item has exactly one result."""
    names = [f"item-{number}" for number in range(20)]
    body = {
        "requests": [
            {"custom_id": name, "params": client.body | {"messages": [make_user_message(name)]}} for name in names
        ]
    }
    batch = send_once(lambda: client.send_raw_request("POST", "/v1/messages/batches", body)).message

    def fetch_batch(suffix=""):
        return send_with_retries(lambda: client.send_raw_request("GET", f"/v1/messages/batches/{batch['id']}{suffix}"))

    def verify_batch_results():
        wait_until(lambda: fetch_batch().message["processing_status"] == "ended")
        results = map(json.loads, fetch_batch("/results").data.splitlines())
        outcomes = [(result["custom_id"], result["result"]["type"]) for result in results]
        assert outcomes == [(name, "succeeded") for name in names]

    return verify_batch_results


SCENARIOS = [
    run_stream_scenario,
    run_edit_scenario,
    run_compaction_scenario,
    run_thread_scenario,
    run_upload_scenario,
    run_batch_scenario,
]


def generate_load(url, seed, deadline):
    """Run random scenarios until `deadline`. Return the counts, and a verifier for each acknowledged write."""
    rng = random.Random(seed)
    counts = Counter()
    verifiers = []
    while time.monotonic() < deadline:
        scenario = rng.choice(SCENARIOS)
        client = LoadClient(url, rng)
        try:
            verifiers.append(scenario(client))
            counts[scenario.__name__] += 1
        except ServiceUnavailableError:
            counts["interrupted"] += 1
        counts["requests"] += len(client.log)
        client.log = []
        client.body = {}
        time.sleep(0.1)
    return counts, list(filter(None, verifiers))


def list_workers(server):
    """Return the worker processes of `server`, sorted by process id."""
    workers = [child for child in psutil.Process(server.pid).children() if "spawn_main" in " ".join(child.cmdline())]
    return sorted(workers, key=lambda worker: worker.pid)


def inject_faults(server, proxy, database, deadline, futures):
    """Kill workers and restart the database until `deadline`, and return the counts.

    The oldest worker is never killed, so that its memory can be monitored along with the proxy's.
    """
    monitored = {"worker": wait_until(lambda: list_workers(server))[0], "proxy": psutil.Process(proxy.pid)}
    started = time.monotonic()
    counts = Counter()
    baseline_megabytes = {}
    while time.monotonic() + KILL_INTERVAL_SECONDS < deadline and not any(future.done() for future in futures):
        time.sleep(KILL_INTERVAL_SECONDS)
        for worker in list_workers(server):
            if worker != monitored["worker"]:
                worker.kill()
                counts["workers killed"] += 1
        if time.monotonic() - started > RESTART_INTERVAL_SECONDS * (counts["database restarts"] + 1):
            database.stop()
            database.start()
            counts["database restarts"] += 1
            seconds = time.monotonic() - started
            for name, process in monitored.items():
                megabytes = process.memory_info().rss >> 20
                print(f"{seconds / 60:4.0f} min: {name} {megabytes} MB", flush=True)
                if seconds > WARM_UP_SECONDS:
                    baseline = baseline_megabytes.setdefault(name, megabytes)
                    assert megabytes <= MAX_MEMORY_GROWTH * baseline, f"{name} grew from {baseline} to {megabytes} MB"
    return counts


def main(minutes=20):
    """Run the soak test for `minutes`."""
    with (
        tempfile.TemporaryDirectory() as home,
        start_postgres() as database,
        Path(home, "proxy.log").open("w+") as log,
        start_server(home, "serve", "--workers", 2, "--database", database.url) as server,
        start_server(home, "proxy", "--upstream", server.url, "--memory", PROXY_MEGABYTES, stderr=log) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        deadline = time.monotonic() + 60 * float(minutes)
        futures = [pool.submit(generate_load, proxy.url, seed, deadline) for seed in range(4)]
        totals = inject_faults(server.process, proxy.process, database, deadline, futures)
        for counts, verifiers in (future.result() for future in futures):
            totals += counts
            for verify in verifiers:
                verify()
        lines = map(json.loads, Path(log.name).read_text().splitlines())
        cause_counts = Counter(line["cause"] for line in lines if "cause" in line)
    print(dict(totals), "findings of the proxy:", dict(cause_counts), sep="\n")
    # A client may have been interrupted just after its edit was rejected.
    assert (
        set(cause_counts) == {"system_rerendered"}
        and 0 <= cause_counts.total() - totals[run_edit_scenario.__name__] <= totals["interrupted"]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

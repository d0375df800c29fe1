"""Compares a turn through `Conversation` with the bare SDK call, and measures how a journal grows."""

import statistics
import tempfile
from pathlib import Path

import anthropic

from benchmarks import common, workloads
from thinkbind import Conversation

TURN_COUNT = 100


def measure_turn(url, client, directory, size):
    """Return the table row for a history of `size` bytes. The clients alternate, so that load affects both equally."""
    body = workloads.build_conversation(common.create_sender(url), size, 200)
    chat = Conversation.create(Path(directory, f"{size}.jsonl"), client=client, **body)

    def send_bare(_):
        body["messages"].append({"role": "user", "content": "And then?"})
        reply = client.beta.messages.create(**body, cache_control={"type": "ephemeral"})  # as `Conversation` does
        body["messages"].append({"role": "assistant", "content": reply.to_dict()["content"]})

    senders = (send_bare, lambda _: chat.send("And then?"))
    times = [[common.measure_median_seconds(sender, 1) for sender in senders] for _ in range(TURN_COUNT)]
    bare_seconds, conversation_seconds = zip(*times, strict=True)
    medians = (f"{statistics.median(samples) * 1e3:.1f} ms" for samples in (bare_seconds, conversation_seconds))
    return f"{size // 1000} KB", *medians, common.format_overhead(bare_seconds, conversation_seconds)


def measure_growth(client, path):
    """Yield the journal's size and the time to open it, after every 100 turns."""
    Conversation.create(path, client=client, model="claude-fable-5-1").close()
    for turns in (100, 200, 300):
        with Conversation.open(path, client=client) as chat:
            for _ in range(100):
                chat.send("And then?")
        seconds = common.measure_median_seconds(lambda _: Conversation.open(path, client=client).close(), 9)
        yield turns, f"{path.stat().st_size // 1000} KB", f"{seconds * 1e3:.1f} ms"


def main():
    """Print both tables."""
    with common.start_thinkbind("serve") as (url, _), tempfile.TemporaryDirectory() as directory:
        client = anthropic.Anthropic(base_url=url, api_key=common.HEADERS["x-api-key"])
        rows = (measure_turn(url, client, directory, size) for size in (250_000, 1_000_000))
        common.print_table(["200 turns", "Bare SDK", "Conversation", "Difference"], rows)
        common.print_table(["Turns", "Journal", "Opening"], measure_growth(client, Path(directory, "growing.jsonl")))

"""Kills a writer at random times, and reopens its journal:  python kill_writers.py URL KILLS

Each writer is a fork of this process, which has no threads and has loaded the SDK already.
"""

import itertools
import json
import logging
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import anthropic
import httpx2

from thinkbind import Conversation

KILLS_PER_JOURNAL = 5
url = sys.argv[1]
kill_count = int(sys.argv[2])
unpooled_client = httpx2.Client(limits=httpx2.Limits(max_keepalive_connections=0), trust_env=False)
client = anthropic.Anthropic(base_url=url, api_key="test-key", http_client=unpooled_client)


def open_or_create(path):
    if path.exists():
        return Conversation.open(path, client=client)
    return Conversation.create(path, client=client, model="claude-fable-5-1")


def write_turns(path, attempt, pipe):
    os.write(pipe, b".")
    chat = open_or_create(path)
    for turn in itertools.count():
        chat.update_context("A long log. " * 2000 + "The password is hunter2.")
        chat.send(f"{attempt}-{turn}")
        os.write(pipe, f"{attempt}-{turn} ".encode())
        if turn % 2 == 0:
            chat.forget("hunter2")  # rewrites the whole file


def run_and_kill_writer(path, attempt, seconds):
    read_end, write_end = os.pipe()
    if not (writer := os.fork()):
        try:
            write_turns(path, attempt, write_end)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        pipe.read(1)
        time.sleep(seconds)
        os.kill(writer, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(writer, 0)[1]), "the writer failed by itself"
        return pipe.read().decode().split()


logging.disable()
with open_or_create(Path("warm.jsonl")) as chat:
    chat.send("Hello.")
rng = random.Random(0)
total = 0
max_delay = 0.03
for number in range(kill_count // KILLS_PER_JOURNAL):
    path = Path(f"{number}.jsonl")
    acknowledged = []
    for attempt in range(KILLS_PER_JOURNAL):
        turns = run_and_kill_writer(path, attempt, rng.uniform(0, max_delay))
        max_delay *= 0.95 if turns else 1.05  # half the writers finish a turn, whatever the load
        acknowledged += turns
        with open_or_create(path) as chat:
            user_texts = [message["content"][-1]["text"] for message in chat.messages[::2]]
            assert [text for text in user_texts if text in acknowledged] == acknowledged
            assert [message["role"] for message in chat.messages] == ["user", "assistant"] * len(user_texts)
            if attempt == KILLS_PER_JOURNAL - 1:
                assert chat.send("Still there?").input_transformations == [] and not chat.dropped
    total += len(acknowledged)
print(json.dumps({"acknowledged": total}))

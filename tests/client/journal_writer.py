"""Holds a journal open until standard input ends:  python journal_writer.py URL PATH [--no-posix]

It prints the number of messages after one turn, or the error if it cannot open the journal.
"""

import os
import sys
from pathlib import Path

if "--no-posix" in sys.argv:
    sys.modules.update(dict.fromkeys(("fcntl", "termios", "resource", "pwd", "grp")))
    del os.fchmod, os.O_DIRECTORY

import anthropic

from thinkbind import Conversation, Guard, ThinkbindError

client = anthropic.Anthropic(base_url=sys.argv[1], api_key="test-key", middleware=[Guard(strict=True)])


def send_turn(path):
    """Open or create the journal at `path`, send one turn, rewrite the file, and return the open conversation."""
    if path.exists():
        chat = Conversation.open(path, client=client)
    else:
        chat = Conversation.create(path, client=client, model="claude-fable-5-1")
    chat.send("The password is hunter2.")
    chat.forget("hunter2")
    chat.instruct("Use yen.")
    return chat


try:
    with send_turn(Path(sys.argv[2])) as chat:
        print(len(chat.messages), flush=True)
        sys.stdin.read()
except ThinkbindError as error:
    print(error)

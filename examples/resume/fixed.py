"""Resumes from a journal, system prompt included, and puts the time in the newest message. Run it twice."""

from datetime import datetime
from pathlib import Path

import anthropic

from thinkbind import Conversation

SESSION_PATH = Path("session.jsonl")

client = anthropic.Anthropic()
if SESSION_PATH.exists():
    chat = Conversation.open(SESSION_PATH, client=client)
else:
    chat = Conversation.create(
        SESSION_PATH, client=client, model="claude-fable-5-1", max_tokens=2000, system="You plan trips."
    )

with chat:
    chat.update_context(f"This session began at {datetime.now()}.")
    chat.send("What is next?")

"""Saves the messages, but renders a new system prompt at each start. Run it twice: the second run gets a 400."""

import json
from datetime import datetime
from pathlib import Path

import anthropic

SESSION_PATH = Path("session.json")

messages = json.loads(SESSION_PATH.read_text("utf-8")) if SESSION_PATH.exists() else []
system = f"You plan trips. This session began at {datetime.now()}."  # the mistake

messages.append({"role": "user", "content": "What is next?"})
reply = anthropic.Anthropic().messages.create(
    model="claude-fable-5-1", max_tokens=2000, system=system, messages=messages
)
messages.append({"role": "assistant", "content": reply.to_dict()["content"]})
SESSION_PATH.write_text(json.dumps(messages), "utf-8")

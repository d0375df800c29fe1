"""The same agent, fixed: the system prompt is constant, and the time is appended as a system message."""

from datetime import datetime

import anthropic
from anthropic.types import MessageParam

client = anthropic.Anthropic()
messages: list[MessageParam] = []

for question in ("Plan my day.", "Move lunch to one.", "What is next?"):
    messages.append({"role": "user", "content": question})
    messages.append({"role": "system", "content": f"It is {datetime.now():%H:%M:%S.%f}."})
    reply = client.messages.create(
        model="claude-fable-5-1", max_tokens=1024, system="You are a planner.", messages=messages
    )
    messages.append({"role": "assistant", "content": reply.content})

"""An agent that re-renders its system prompt with the current time, which invalidates its earlier thinking."""

from datetime import datetime

import anthropic
from anthropic.types import MessageParam

client = anthropic.Anthropic()
messages: list[MessageParam] = []

for question in ("Plan my day.", "Move lunch to one.", "What is next?"):
    messages.append({"role": "user", "content": question})
    try:
        reply = client.messages.create(
            model="claude-fable-5-1",
            max_tokens=1024,
            system=f"You are a planner. It is {datetime.now():%H:%M:%S.%f}.",
            messages=messages,
        )
    except anthropic.BadRequestError:
        break
    messages.append({"role": "assistant", "content": reply.content})

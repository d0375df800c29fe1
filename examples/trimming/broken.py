"""Keeps the history short by dropping its oldest turns, which invalidates the thinking in the kept turns."""

import anthropic

client = anthropic.Anthropic()
messages = []

for question in ("Plan a day in Kyoto.", "Add a temple.", "Where do we eat?", "What will it cost?"):
    messages = [*messages[-4:], {"role": "user", "content": question}]  # the mistake
    reply = client.messages.create(model="claude-fable-5-1", max_tokens=2000, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})

"""An agent that drops its oldest turns, which invalidates the thinking in the turns that it keeps."""

import sys

import anthropic
from anthropic.types import MessageParam

client = anthropic.Anthropic()
messages: list[MessageParam] = []


def trim_history() -> None:
    """Keep the last three turns once there are more than eight."""
    if len(messages) > 16:
        del messages[:-6]


for line in sys.stdin:
    trim_history()
    messages.append({"role": "user", "content": line})
    reply = client.messages.create(model="claude-fable-5-1", max_tokens=1024, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})

"""The same agent, fixed: when it drops turns, it also removes the thinking from the turns that it keeps."""

import sys

import anthropic
from anthropic.types import MessageParam

client = anthropic.Anthropic()
messages: list[MessageParam] = []


def trim_history() -> None:
    """Keep the text of the last three turns once there are more than eight."""
    if len(messages) > 16:
        del messages[:-6]
        for message in messages[1::2]:
            message["content"] = "".join(getattr(block, "text", "") for block in message["content"])


for line in sys.stdin:
    trim_history()
    messages.append({"role": "user", "content": line})
    reply = client.messages.create(model="claude-fable-5-1", max_tokens=1024, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})

"""Saves tokens in a tool loop by overwriting old tool results, which invalidates the thinking after them."""

import anthropic


@anthropic.beta_tool
def read_log(service: str) -> str:
    """Return the latest lines of a service's log."""
    return f"{service}: connection refused\n" * 50


client = anthropic.Anthropic()
messages = [{"role": "user", "content": "Why is the site down?"}]
results = []

while True:
    reply = client.messages.create(
        model="claude-fable-5-1", max_tokens=2000, tools=[read_log.to_dict()], messages=messages
    )
    if reply.stop_reason != "tool_use":
        break
    for result in results:
        result["content"] = "[cleared]"  # the mistake
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": read_log.call(block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

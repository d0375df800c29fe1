"""Saves tokens in a tool loop by having the API clear old tool results, which it does after the prefix check."""

import anthropic

from thinkbind import Conversation


@anthropic.beta_tool
def read_log(service: str) -> str:
    """Return the latest lines of a service's log."""
    return f"{service}: connection refused\n" * 50


CLEAR_OLD_RESULTS = {
    "type": "clear_tool_uses_20250919",
    "trigger": {"type": "tool_uses", "value": 2},
    "keep": {"type": "tool_uses", "value": 2},
}

chat = Conversation.create(client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=2000, tools=[read_log])
chat.configure(context_management={"edits": [CLEAR_OLD_RESULTS]})
chat.run("Why is the site down?")

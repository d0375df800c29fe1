"""An agent on thinkbind's `Conversation`."""

import sys

import anthropic

from thinkbind import Conversation


@anthropic.beta_tool
def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "Sunny."


chat = Conversation.create(
    client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=4000, tools=[get_forecast]
)
for line in sys.stdin:
    chat.run(line)

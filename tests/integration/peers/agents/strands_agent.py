"""A Strands agent on its default Bedrock provider, or with the argument `anthropic` on that provider."""

import sys

from strands import Agent, tool
from strands.models.anthropic import AnthropicModel


@tool
def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "".join(f"{hour}:00: sunny, 21 degrees, light wind.\n" for hour in range(24))


model = AnthropicModel(model_id="claude-fable-5-1", max_tokens=4000) if "anthropic" in sys.argv else None
agent = Agent(model=model, tools=[get_forecast])
for line in sys.stdin:
    agent(line)

"""An agno agent that adds its history to each request, with the default window."""

import sys

from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.anthropic import Claude


def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "Sunny."


agent = Agent(
    model=Claude(id="claude-fable-5-1"),
    tools=[get_forecast],
    db=InMemoryDb(),
    add_history_to_context=True,
    telemetry=False,
)
for line in sys.stdin:
    agent.run(line)

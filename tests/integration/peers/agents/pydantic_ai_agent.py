"""A pydantic-ai agent that passes each turn's messages to the next."""

import sys

from pydantic_ai import Agent


def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "Sunny."


agent = Agent("anthropic:claude-fable-5-1", tools=[get_forecast], instructions="You forecast the weather.")
history = []
for line in sys.stdin:
    history = agent.run_sync(line, message_history=history).all_messages()

"""A `ToolCallingAgent` of smolagents, or with the argument `code` a `CodeAgent`."""

import sys

from smolagents import CodeAgent, LiteLLMModel, ToolCallingAgent, tool


@tool
def get_forecast(city: str) -> str:
    """Return the weather in a city.

    Args:
        city: The name of the city.
    """
    return "Sunny."


agent_type = CodeAgent if "code" in sys.argv else ToolCallingAgent
agent = agent_type(tools=[get_forecast], model=LiteLLMModel("anthropic/claude-opus-5"))  # it can force a tool call
for line in sys.stdin:
    agent.run(line, reset=False)

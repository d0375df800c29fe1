"""LangChain's `create_agent`. The argument `summarization` adds that middleware."""

import sys

from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.checkpoint.memory import InMemorySaver

MODEL = "anthropic:claude-fable-5-1"


def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "Sunny."


middleware = []
if "summarization" in sys.argv:
    middleware.append(SummarizationMiddleware(MODEL, trigger=("fraction", 0.8)))
agent = create_agent(MODEL, tools=[get_forecast], middleware=middleware, checkpointer=InMemorySaver())
for line in sys.stdin:
    agent.invoke({"messages": [{"role": "user", "content": line}]}, {"configurable": {"thread_id": "1"}})

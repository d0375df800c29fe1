"""pydantic-ai with dynamic instructions, or LangChain with a dynamic prompt. usage: framework_agents.py NAME"""

import sys
from itertools import count

MODEL = "anthropic:claude-fable-5-1"
QUESTIONS = ("Will it rain?", "And tomorrow?")
minutes = count()


def get_forecast(latitude: float) -> str:
    """The weather at a latitude."""
    return "Sunny."


def render_prompt():
    return f"You forecast the weather.\nIt is minute {next(minutes)}."


if sys.argv[1] == "pydantic-ai":
    from pydantic_ai import Agent

    agent = Agent(MODEL, tools=[get_forecast], instructions=render_prompt)
    history = []
    for question in QUESTIONS:
        history = agent.run_sync(question, message_history=history).all_messages()
else:
    from langchain.agents import create_agent
    from langchain.agents.middleware import dynamic_prompt

    graph = create_agent(MODEL, tools=[get_forecast], middleware=[dynamic_prompt(lambda request: render_prompt())])
    messages = []
    for question in QUESTIONS:
        messages = graph.invoke({"messages": [*messages, {"role": "user", "content": question}]})["messages"]

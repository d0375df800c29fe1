"""One conversation on pydantic-ai and one on LangChain. With `edit`, each makes a different edit."""

import sys
from contextlib import suppress

import anthropic
from langchain.agents import create_agent
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError

MODEL = "anthropic:claude-fable-5-1"
QUESTIONS = ("Will it rain?", "And tomorrow?")
SHOULD_EDIT = "edit" in sys.argv


def forecast(latitude: float) -> str:
    """The weather at a latitude."""
    return "Sunny."


with suppress(ModelHTTPError):
    agent = Agent(MODEL, tools=[forecast])
    history = []
    for turn, question in enumerate(QUESTIONS):
        instructions = "You forecast the weather." + f" Turn {turn}." * SHOULD_EDIT
        history = agent.run_sync(question, message_history=history, instructions=instructions).all_messages()

with suppress(anthropic.BadRequestError):
    graph = create_agent(MODEL, tools=[forecast], system_prompt="You know the weather.")
    messages = []
    for question in QUESTIONS:
        messages = graph.invoke({"messages": [*messages, {"role": "user", "content": question}]})["messages"]
        if SHOULD_EDIT:
            next(message for message in messages if message.type == "tool").content = "[cleared]"

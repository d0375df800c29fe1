"""Runs one conversation with each client named on the command line. With `edit`, the system prompt changes."""

import sys
from contextlib import suppress

import anthropic

MODEL = "claude-fable-5-1"
QUESTIONS = ("Will it rain?", "And tomorrow?")


@anthropic.beta_tool
def forecast(latitude: float) -> str:
    """The weather at a latitude."""
    return "Sunny."


def build_system_prompt(name, turn):
    return f"You forecast the weather for {name}." + f" Turn {turn}." * ("edit" in sys.argv)


def run_manual_loop(name, client, model=MODEL, streamed=False):
    messages = []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        fields = {
            "model": model,
            "max_tokens": 2000,
            "system": build_system_prompt(name, turn),
            "tools": [forecast.to_dict()],
        }
        while messages[-1]["role"] == "user":
            if streamed:
                with client.messages.stream(messages=messages, **fields) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(messages=messages, **fields)
            messages.append({"role": "assistant", "content": reply.content})
            if calls := [block.id for block in reply.content if block.type == "tool_use"]:
                results = [{"type": "tool_result", "tool_use_id": call, "content": "Sunny."} for call in calls]
                messages.append({"role": "user", "content": results})


def run_tool_runner(name):
    client = anthropic.Anthropic()
    messages = []
    for turn, question in enumerate(QUESTIONS):
        messages.append({"role": "user", "content": question})
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=2000,
            system=build_system_prompt(name, turn),
            tools=[forecast],
            messages=list(messages),
        )
        for reply in runner:
            messages.append({"role": "assistant", "content": reply.content})
            if results := runner.generate_tool_call_response():
                messages.append(results)


CLIENTS = {
    "plain": lambda name: run_manual_loop(name, anthropic.Anthropic()),
    "streamed": lambda name: run_manual_loop(name, anthropic.Anthropic(), streamed=True),
    "runner": run_tool_runner,
    "bedrock": lambda name: run_manual_loop(
        name, anthropic.AnthropicBedrock(), f"us.anthropic.{MODEL}-v1:0", streamed=True
    ),
    "mantle": lambda name: run_manual_loop(name, anthropic.AnthropicBedrockMantle(), f"anthropic.{MODEL}"),
    "aws": lambda name: run_manual_loop(name, anthropic.AnthropicAWS()),
    "foundry": lambda name: run_manual_loop(name, anthropic.AnthropicFoundry()),
    "google": lambda name: run_manual_loop(name, anthropic.AnthropicGoogleCloud()),
    "vertex": lambda name: run_manual_loop(name, anthropic.AnthropicVertex(), streamed=True),
}

for name in filter(CLIENTS.get, sys.argv):
    with suppress(anthropic.BadRequestError):  # as frameworks do
        CLIENTS[name](name)

"""An agent on the official SDK's tool runner, with streaming."""

import sys

import anthropic


@anthropic.beta_tool
def get_forecast(city: str) -> str:
    """Return the weather in a city."""
    return "Sunny."


client = anthropic.Anthropic()
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line})
    runner = client.beta.messages.tool_runner(
        model="claude-fable-5-1", max_tokens=4000, tools=[get_forecast], messages=list(messages), stream=True
    )
    for stream in runner:
        messages.append({"role": "assistant", "content": stream.get_final_message().content})
        if results := runner.generate_tool_call_response():
            messages.append(results)

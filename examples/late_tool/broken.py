"""Adds a tool to `tools` after the first turn. This invalidates all earlier thinking, which is bound to `tools`."""

import anthropic

SEARCH = {"name": "search", "description": "Searches the web.", "input_schema": {"type": "object"}}
CALENDAR = {"name": "calendar", "description": "Reads the calendar.", "input_schema": {"type": "object"}}

client = anthropic.Anthropic()
tools, messages = [SEARCH], []


def send_question(question):
    messages.append({"role": "user", "content": question})
    reply = client.messages.create(model="claude-fable-5-1", max_tokens=2000, tools=tools, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})


send_question("Plan a day in Kyoto.")
tools.append(CALENDAR)  # the mistake
send_question("Which day am I free?")

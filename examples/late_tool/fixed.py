"""Adds a tool after the first turn by appending a system message, so `tools` does not change."""

import anthropic

from thinkbind import Conversation

SEARCH = {"name": "search", "description": "Searches the web.", "input_schema": {"type": "object"}}
CALENDAR = {"name": "calendar", "description": "Reads the calendar.", "input_schema": {"type": "object"}}

chat = Conversation.create(client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=2000, tools=[SEARCH])
chat.send("Plan a day in Kyoto.")
chat.add_tool(CALENDAR)
chat.send("Which day am I free?")

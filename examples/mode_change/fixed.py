"""Leaves planning mode by appending an instruction, so the system prompt does not change."""

import anthropic

from thinkbind import Conversation

system = "You maintain this repository. Plan only, and change nothing."
chat = Conversation.create(client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=2000, system=system)
chat.send("How would you fix the login bug?")
chat.instruct("You may edit files now.")
chat.send("Go ahead.")

"""Resends every reply unchanged. The API drops the blocks that a model cannot read, for that request only."""

import anthropic

from thinkbind import Conversation

chat = Conversation.create(client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=2000)
chat.send("Design the database schema.")
chat.switch_model("claude-sonnet-5")
chat.send("Name the tables.")
chat.switch_model("claude-fable-5-1")
chat.send("Now plan the migration.")

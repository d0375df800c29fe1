"""Keeps the history short by having the API summarise its oldest turns. The kept turns' thinking stays valid."""

import anthropic

from thinkbind import Conversation

chat = Conversation.create(client=anthropic.Anthropic(), model="claude-fable-5-1", max_tokens=2000)

for question in ("Plan a day in Kyoto.", "Add a temple.", "Where do we eat?", "What will it cost?"):
    if len(chat.messages) > 4:
        chat.compact(keep=2)
    chat.send(question)

"""Resends only text blocks, so that any model accepts the history. The reasoning is lost without an error."""

import anthropic

client = anthropic.Anthropic()
messages = []


def send_question(question, model):
    messages.append({"role": "user", "content": question})
    reply = client.messages.create(model=model, max_tokens=2000, messages=messages)
    portable = [block for block in reply.content if block.type == "text"]  # the mistake
    messages.append({"role": "assistant", "content": portable})


send_question("Design the database schema.", "claude-fable-5-1")
send_question("Name the tables.", "claude-sonnet-5")
send_question("Now plan the migration.", "claude-fable-5-1")

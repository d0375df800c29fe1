"""Leaves planning mode by replacing the system prompt, which invalidates all earlier thinking blocks."""

import anthropic

client = anthropic.Anthropic()
messages = []


def send_question(question, mode):
    messages.append({"role": "user", "content": question})
    system = f"You maintain this repository. {mode}"  # the mistake
    reply = client.messages.create(model="claude-fable-5-1", max_tokens=2000, system=system, messages=messages)
    messages.append({"role": "assistant", "content": reply.content})


send_question("How would you fix the login bug?", mode="Plan only, and change nothing.")
send_question("Go ahead.", mode="You may edit files now.")

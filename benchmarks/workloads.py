"""Request bodies of a coding agent's conversations, with signatures that the server under test issued."""

import json
import random
from pathlib import Path

COUNTER = "NNNNNNNNNNNN"  # a placeholder in the last message, replaced with a number to make each request unique
SIZES = {"1 KB": (1_000, 1), "100 KB": (100_000, 20), "1 MB": (1_000_000, 200)}  # bytes and turns

_SOURCE_CODE = Path(json.__file__).with_name("decoder.py").read_text("utf-8") + "# 認証の確認 ✓\n"


def build_tool(name):
    """Return a tool definition."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return {"name": name, "description": "Reads a file.", "input_schema": schema}


def generate_code(length, seed):
    """Return `length` characters of Python source code, from an offset that `seed` selects."""
    start = random.Random(seed).randrange(len(_SOURCE_CODE))
    return (_SOURCE_CODE * (length // len(_SOURCE_CODE) + 2))[start : start + length]


def build_conversation(send, size_bytes, turn_count, **fields):
    """Return a request body of about `size_bytes`, with `COUNTER` in its last message.

    `send(body, shape)` returns the server's reply for each of the `turn_count` turns.
    """
    tools = [build_tool("read_file")] * (turn_count > 1)
    messages = [{"role": "user", "content": "Fix the failing test."}]
    body = {"max_tokens": 4096, "messages": messages, "model": "claude-fable-5-1", "system": "You fix code."}
    body |= {"tools": tools} | fields
    for turn_index in range(turn_count):
        is_last = turn_index == turn_count - 1
        content = send(body, "thinking,text" if is_last else "thinking,tool_use")["content"]
        messages.append({"role": "assistant", "content": content})
        if is_last:
            padding = (
                "Mind the edge cases. " * max(0, (size_bytes - len(encode_body(body)) - 50) // 21) * (turn_count == 1)
            )
            messages.append({"role": "user", "content": f"{padding}Now try case {COUNTER}."})
        else:
            result_length = (size_bytes - len(json.dumps(body))) // (turn_count - 1 - turn_index) - 950
            text = generate_code(max(result_length, 20), turn_index)
            result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": text}
            messages.append({"role": "user", "content": [result]})
    return body


def encode_body(body, number=None):
    """Return `body` as the official SDK encodes it, with `COUNTER` replaced by `number` if that is given."""
    data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    return data if number is None else replace_counter(data, number)


def replace_counter(data, number):
    """Return `data` with `COUNTER` replaced by `number`."""
    head, _, tail = data.rpartition(COUNTER.encode())
    return b"%b%0*d%b" % (head, len(COUNTER), number, tail)

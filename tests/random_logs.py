"""Generates seeded logs of many conversations with assorted mistakes, and writes them to files in several ways."""

import copy
import gzip
import json
import random
import tarfile

MODEL = "claude-fable-5-1"
LOG_KINDS = (
    "full",
    "requests_only",
    "some_responses",
    "no_signatures",
    "no_thinking",
    "scrubbed",
    "threads",
    "batches",
)
_COMMON_TEXTS = ("Done.", "continue", "Here is the answer to that question, in as few words as I could manage.")


def generate_log(seed, kind="full", conversation_count=40, has_common_texts=True):
    """Return the records of interleaved conversations. With `has_common_texts`, some of their messages are equal."""
    rng = random.Random(seed)
    conversations = [
        _generate_conversation(rng, number, kind, has_common_texts) for number in range(conversation_count)
    ]
    records = []
    while conversations:
        conversation = rng.choice(conversations)
        records.append(conversation.pop(0))
        conversations = [remaining for remaining in conversations if remaining]
    return records


def _generate_conversation(rng, number, kind, has_common_texts):
    def make_text():
        is_common = has_common_texts and rng.random() < 0.15
        return rng.choice(_COMMON_TEXTS) if is_common else rng.randbytes(20).hex()

    agent = rng.choice("abc")
    body = {
        "model": MODEL,
        "thinking": {"type": "adaptive"},
        "system": f"You are agent {agent * 5}. Answer all questions about the orders of this shop.",
        "tools": [{"name": f"search_{agent}", "input_schema": {"type": "object"}}],
        "messages": [{"role": "user", "content": make_text()}],
    }
    mistake = rng.choice([None, None, None, *_MISTAKES])
    is_thread = kind == "threads" and not mistake
    turn_count = rng.choice([1, 3, 4, 5, 6, 20])
    thinking_share = 0 if kind == "no_thinking" else 0.8
    records = []
    for turn in range(turn_count):
        if mistake and turn >= 2 and rng.random() < 0.5:
            mistake(body, turn)
        signature = {"no_signatures": "", "scrubbed": f"scrubbed-{turn}"}.get(kind, rng.randbytes(30).hex())
        content = [{"type": "thinking", "thinking": "", "signature": signature}] * (rng.random() < thinking_share)
        if rng.random() < 0.5:
            call_id = f"toolu_{rng.randbytes(8).hex()}"
            content.append({"type": "tool_use", "id": call_id, "name": f"search_{agent}", "input": {"n": 2**70}})
            answer = [{"type": "tool_result", "tool_use_id": call_id, "content": make_text()}]
        else:
            content.append({"type": "text", "text": make_text()})
            answer = make_text()
        usage = {"input_tokens": 100 * turn + 50, "output_tokens": 90}
        reply = {"id": f"msg_{number}_{turn}", "type": "message", "model": MODEL, "content": content, "usage": usage}
        request = copy.deepcopy(body)
        if is_thread and turn:
            thread = {"type": "continue", "previous_message_id": f"msg_{number}_{turn - 1}"}
            request = {"model": MODEL, "thread": thread, "messages": request["messages"][-1:]}
        elif is_thread:
            request["thread"] = {"type": "create"}
        record = {
            "timestamp": 1.8e9 + 100 * number + turn,
            "team": agent,
            "session": number,
            "url": "/v1/messages",
            "request": request,
        }
        if kind == "batches" and rng.random() < 0.3:
            records.append({"custom_id": reply["id"], "params": request})
            records.append({"custom_id": reply["id"], "result": {"type": "succeeded", "message": reply}})
        elif kind == "requests_only" or (kind == "some_responses" and rng.random() < 0.3):
            records.append(record)
        else:
            if rng.random() < 0.05:
                records.append(
                    record
                    | {
                        "timestamp": record["timestamp"] - 0.5,
                        "status": 529,
                        "response": {"error": {"message": "Overloaded \ud83d"}},
                    }
                )
            records.append(record | {"status": 200, "response": reply})
        body["messages"] += [
            {"role": "assistant", "content": copy.deepcopy(content)},
            {"role": "user", "content": answer},
        ]
    return records


def _change_system(body, turn):
    body["system"] += f" It is step {turn}."


def _add_tool(body, turn):
    body["tools"].append({"name": f"late_{turn}", "input_schema": {"type": "object"}})


def _rewrite_answer(body, turn):
    answer = body["messages"][2]
    if isinstance(answer["content"], str):
        answer["content"] += " [cut]"
    else:
        answer["content"][0]["content"] = "[cleared]"


def _remove_thinking(body, turn):
    for message in body["messages"][1::2]:
        message["content"] = [block for block in message["content"] if block["type"] != "thinking"]


def _remove_turn(body, turn):
    if len(body["messages"]) >= 5:
        del body["messages"][1:3]


_MISTAKES = (_change_system, _add_tool, _rewrite_answer, _remove_thinking, _remove_turn)


def encode_records(records):
    """Return `records` as JSON Lines."""
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def scatter_records(records, directory, seed, file_count=5, by_session=False):
    """Write each record to a random one of some plain, compressed and archived files in a new `directory`.

    With `by_session`, each conversation has its own file, as in a directory of cassettes.
    """
    rng = random.Random(seed)
    groups = [[] for _ in range(file_count)]
    for record in rng.sample(records, len(records)):
        (groups[record["session"]] if by_session else rng.choice(groups)).append(record)
    directory.mkdir()
    for number, group in enumerate(groups):
        path = directory / f"pod-{number}.jsonl"
        path.write_bytes(gzip.compress(encode_records(group)) if number % 3 == 1 else encode_records(group))
        if number % 3 == 2:
            with tarfile.open(path.with_suffix(".tar"), "w") as archive:
                archive.add(path, path.name)
            path.unlink()
    return directory

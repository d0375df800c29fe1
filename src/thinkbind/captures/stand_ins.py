"""Gives thinking blocks stand-in signatures, which link a reply to the requests that resend it.

A stand-in exists only in memory. It is computed from the reply's own content, so every file and process derives the
same value, and an edit elsewhere in the request leaves it unchanged. A reply's Nth thinking block is identified by
its Nth call id, which also holds if the client regroups or splits the reply. A reply without calls is identified by its
text. A short text such as "Done." is not unique, so its position is added: the turn that it answers and, if that is
short too, the position of the previous reply.
"""

from collections import Counter
from itertools import groupby
from typing import Any

from thinkbind.binding.canonical import compute_digest, convert_to_blocks, encode_canonical_json
from thinkbind.binding.history import ASSUMED_THINKING_TEXT, REPLACED_THINKING_TEXT
from thinkbind.captures.records import get_field, get_list
from thinkbind.protocol.body import Json

SIGNATURE_FIELDS = {"thinking": "signature", "redacted_thinking": "data"}
_MIN_UNIQUE_TEXT_BYTES = 32
_MIN_UNIQUE_TURN_BYTES = 24  # of a question and its reply together
_ASSUMED_SCOPE = "assumed"


def add_signatures(messages: list[Any], scope: str) -> list[Any]:
    """Return `messages` with a stand-in in each thinking block that lacks its signature field.

    Stand-ins of different `scope` values never match, because two loggers record one request differently.
    """
    result: list[Any] = []
    position = b""
    question: list[Any] = []
    for is_reply, group in groupby(messages, _is_assistant_message):
        run = list(group)
        blocks = [block for message in run for block in _list_blocks(message) if not is_thinking(block)]
        if is_reply:
            keys = _list_reply_keys(blocks, question, position)
            position = keys[-1]
            run = _sign_reply(run, [scope.encode() + key for key in keys])
        else:
            question = blocks
        result += run
    return result


def assume_thinking(messages: list[Any], scope: str) -> list[Any]:
    """Return `messages` with one signed thinking block at the start of each reply, instead of its real thinking.

    The real blocks cannot stay: one request does not show whether a reply had none, or the client removed them.
    The text of the new block says whether there were any, so that the analysis can compare it with the issued block.
    """
    result: list[Any] = []
    for message in messages:
        if _is_assistant_message(message) and isinstance(message.get("content"), str | list):
            blocks = [block for block in _list_blocks(message) if not is_thinking(block)]
            has_real_thinking = len(blocks) < len(_list_blocks(message))
            index = max((index + 1 for index, block in enumerate(blocks) if _starts_new_context(block)), default=0)
            if blocks[index:] and (index or not (result and _is_assistant_message(result[-1]))):
                text = REPLACED_THINKING_TEXT if has_real_thinking else ASSUMED_THINKING_TEXT
                blocks.insert(index, {"type": "thinking", "thinking": text})
            message = {**message, "content": blocks}
        result.append(message)
    return add_signatures(result, _ASSUMED_SCOPE + scope)


def is_thinking(block: Any) -> bool:
    """Return whether `block` is a thinking or redacted thinking block."""
    return get_field(block, "type") in ("thinking", "redacted_thinking")


def _starts_new_context(block: Any) -> bool:
    """Return whether the API ignores thinking that precedes `block` in its message."""
    return get_field(block, "type") in ("compaction", "fallback")


def _is_assistant_message(message: Any) -> bool:
    return bool(get_field(message, "role") == "assistant")


def _list_blocks(message: Any) -> list[Any]:
    return get_list(convert_to_blocks(get_field(message, "content")))


def _list_reply_keys(blocks: list[Any], question: list[Any], previous_key: bytes) -> list[bytes]:
    """Return a digest for each call in a reply's `blocks`, or else one digest of its text and position."""
    calls = [block for block in blocks if str(get_field(block, "type")).endswith("tool_use") and block.get("id")]
    if calls:
        return [compute_digest(encode_canonical_json(call["id"])) for call in calls]
    parts: list[Any] = [text := _join_text(blocks)]
    if len(text) < _MIN_UNIQUE_TEXT_BYTES:
        result_id = next(filter(None, (get_field(block, "tool_use_id") for block in question)), None)
        question_text = _join_text(question)
        parts.append(result_id or question_text)
        if not result_id and len(text + question_text) < _MIN_UNIQUE_TURN_BYTES:
            parts.append(previous_key)
    return [compute_digest(encode_canonical_json(parts))]


def _join_text(blocks: list[Any]) -> bytes:
    """Return the text of `blocks` without whitespace, which clients and loggers often change."""
    return "".join(word for block in blocks for word in str(get_field(block, "text") or "").split()).encode()


def _sign_reply(run: list[Json], keys: list[bytes]) -> list[Json]:
    """Return the adjacent assistant messages in `run` with stand-ins. Each block type is counted separately."""
    counts: Counter[str] = Counter()

    def sign_block(block: Any) -> Any:
        if not is_thinking(block) or (field := SIGNATURE_FIELDS[block["type"]]) in block:
            return block
        key_index = min(counts[field], len(keys) - 1)
        signature = f"{compute_digest(keys[key_index]).hex()}.{counts[field] - key_index}"
        counts[field] += 1
        return {**block, field: signature}

    return [
        {**message, "content": [*map(sign_block, message["content"])]} if get_list(message.get("content")) else message
        for message in run
    ]

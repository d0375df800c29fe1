"""OpenAI's chat form, with LiteLLM's `thinking_blocks`. It stores thinking, text and calls in separate fields."""

from typing import Any

from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.captures.messages.building import build_tool_result, build_tool_use
from thinkbind.captures.records import get_field, get_list
from thinkbind.protocol.body import Json


def convert_message(message: Json) -> Json:
    """Return `message` in the Messages form. An assistant's blocks are ordered as thinking, text and calls."""
    role = message["role"]
    content = message.get("content") or []
    if role in ("tool", "function"):
        return {"role": "user", "content": [build_tool_result(message.get("tool_call_id"), content)]}
    if role != "assistant":
        return {"role": "system" if role == "developer" else role, "content": content}
    blocks = convert_to_blocks(content)
    thinking = [block for block in list_thinking(message) if block not in blocks]
    return {"role": role, "content": [*thinking, *blocks, *map(_convert_call, get_list(message.get("tool_calls")))]}


def restore_reply(message: Json, is_streamed: bool) -> list[Json]:
    """Return the blocks of the reply `message` in their original order, without thinking whose position is unknown.

    A thinking block's `text_offset` is the length of the text before it. A call's `index` is its block index, except
    in a stream, where it counts calls only. Server tool blocks and the boundaries between text blocks are lost.
    """
    text = message.get("content") or ""
    thinking = list_thinking(message)
    calls = get_list(message.get("tool_calls"))
    blocks: list[Json] = []
    start = 0
    for block in thinking:
        end = block.get("text_offset") or 0
        blocks += [*convert_to_blocks(text[start:end] or []), block]
        start = end
    blocks += convert_to_blocks(text[start:] or [])
    indexes = [call.get("index") for call in calls]
    has_server_tools = not all(call["id"].startswith("toolu") for call in calls)
    has_block_indexes = bool(calls) and not is_streamed
    if has_block_indexes and indexes[-1] == len(blocks) + len(calls) - 1 and not has_server_tools:
        for index, call in zip(indexes, calls, strict=True):  # the indexes account for every block
            blocks.insert(index, _convert_call(call))
        return blocks
    leading = [block for block in thinking if not block.get("text_offset")]
    if has_block_indexes:
        leading = leading[: indexes[0] or 0]
    elif calls:  # a call may precede any block but the first
        leading = leading[: 0 if has_server_tools else 1]
    return [*leading, *convert_to_blocks(text or []), *map(_convert_call, calls)]


def list_thinking(message: Json) -> list[Json]:
    """Return the thinking blocks of `message`."""
    blocks = message.get("thinking_blocks") or get_field(message.get("provider_specific_fields"), "thinking_blocks")
    return get_list(blocks)


def _convert_call(call: Any) -> Json:
    return build_tool_use(call["id"], call["function"]["name"], call["function"].get("arguments"))

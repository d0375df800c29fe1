"""Normalizes requests and replies, so that duties ignore differences that the API ignores.

A gateway may send any JSON value. A value of the wrong type is treated as missing.
"""

from itertools import groupby, zip_longest
from typing import Any

from thinkbind.binding.canonical import (
    canonicalize_blocks,
    canonicalize_tool,
    convert_to_blocks,
    decode_canonical_json,
    encode_canonical_json,
)
from thinkbind.protocol.body import Json

_SIGNATURE_FIELDS = {"thinking": "signature", "redacted_thinking": "data"}
_OTHER_CONTENT = "other content"


def filter_objects(value: Any) -> list[Json]:
    """Return the JSON objects in the list `value`, or an empty list if `value` is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_member(value: Any, name: str) -> Any:
    """Return `value[name]`, or None if it is missing or `value` is not an object."""
    return value.get(name) if isinstance(value, dict) else None


def normalize_blocks(content: Any) -> list[Json]:
    """Return the canonical blocks of `content`, which is a string or a list of blocks."""
    return canonicalize_blocks(filter_objects(convert_to_blocks(content)))


def list_message_blocks(body: Json) -> list[Json]:
    """Return the canonical blocks of all messages in the request `body`."""
    return [
        block for message in filter_objects(body.get("messages")) for block in normalize_blocks(message.get("content"))
    ]


def normalize_tools(body: Json) -> Json:
    """Return the canonical tool definitions in the request `body`, by name."""
    return {str(tool.get("name")): canonicalize_tool(tool) for tool in filter_objects(body.get("tools"))}


def collect_signatures(content: list[Json]) -> set[str]:
    """Return the signatures of the thinking blocks in `content`, including the `data` of redacted ones."""
    return {signature for block in content if (signature := _get_signature(block))}


def _get_signature(block: Json) -> str | None:
    """Return the `signature` or `data` of a thinking block (empty if missing), or None for any other block."""
    field = _SIGNATURE_FIELDS.get(str(block.get("type")))
    return str(block.get(field) or "") if field else None


def build_thinking_outline(content: list[Json]) -> list[Any]:
    """Return the thinking blocks of `content`, with a placeholder for each run of other blocks."""
    outline: list[Any] = []
    for is_thinking, group in groupby(content, lambda block: _get_signature(block) is not None):
        outline += [_mask_thinking_text(block) for block in group] if is_thinking else [_OTHER_CONTENT]
    return outline


def _mask_thinking_text(block: Json) -> Json:
    """Return the type and signature of `block`, with a placeholder for its text, which may change but must exist."""
    kept = {"type": block["type"], _SIGNATURE_FIELDS[block["type"]]: _get_signature(block)}
    return kept | {"thinking": "any text"} if isinstance(block.get("thinking"), str) else kept


def list_system_entries(body: Json, anchor_texts: list[str]) -> list[Json]:
    """Return the blocks and effort settings of the system messages in `body`, each with its position.

    The position is the role of the preceding non-system message, and the last of `anchor_texts` seen so far.
    """
    entries = []
    last_anchor = None
    role = None
    for message in filter_objects(body.get("messages")):
        content = normalize_blocks(message.get("content"))
        if message.get("role") != "system":
            last_anchor = next((text for text in anchor_texts[::-1] if text in str(content)), last_anchor)
            role = message.get("role")
            continue
        position = {"after": f"{role}: {last_anchor}"}
        if message.get("clear_at") not in (None, "never"):
            position["clear_at"] = message["clear_at"]
        entries += [block | position for block in content]
        if effort := get_member(message.get("output_config"), "effort"):
            entries.append({"effort": effort} | position)
    return entries


def normalize_prefix(body: Json, reply: Json | None = None) -> Json:
    """Return the system prompt, tools and messages of `body`, with `reply` appended if it is given.

    Consecutive messages with the same role are merged, and thinking text is masked.
    """
    sent = filter_objects(body.get("messages")) + (
        [{"role": "assistant", "content": reply["content"]}] if reply else []
    )
    messages = []
    for role, group in groupby(sent, lambda message: message.get("role")):
        content = [block for message in group for block in normalize_blocks(message.get("content"))]
        messages.append(
            {
                "role": role,
                "content": [
                    _mask_thinking_text(block) if _get_signature(block) is not None else block for block in content
                ],
            }
        )
    return {"system": normalize_blocks(body.get("system")), "tools": normalize_tools(body), "messages": messages}


def find_difference(first: Any, second: Any, *path: object) -> tuple[str, Any, Any] | None:
    """Return the dotted path of the first difference and both values there, or None if there is no difference."""
    if _encode_canonical(first) == _encode_canonical(second):
        return None
    children: list[tuple[object, Any, Any]] = []
    if isinstance(first, list) and isinstance(second, list):
        children = [(index, *pair) for index, pair in enumerate(zip_longest(first, second))]
    elif isinstance(first, dict) and isinstance(second, dict) and first.get("type") == second.get("type"):
        children = [(key, first.get(key), second.get(key)) for key in first | second]
    differences = (
        find_difference(first_child, second_child, *path, key) for key, first_child, second_child in children
    )
    return next(filter(None, differences), (".".join(map(str, path)), first, second))


def _encode_canonical(value: Any) -> bytes:
    return encode_canonical_json(decode_canonical_json(encode_canonical_json(value)))  # 1.0 becomes 1

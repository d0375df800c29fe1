"""The canonical form of blocks and tools (docs/rules.md, "What is an edit").

The prefix check treats two values as equal exactly when their canonical forms are equal.
"""

import gc
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec
from blake3 import blake3

from thinkbind.protocol.body import MAX_NESTING, Json, check_nesting

DIGEST_SIZE = 20


def _parse_number(literal: str) -> float | int:
    """Parse a JSON float literal, as an int if its value is integral, so that `1.0` equals `1`."""
    value = float(literal)
    if math.isinf(value):
        raise ValueError("Number out of range")
    # Convert via the shortest decimal form, so that 1e23 equals 10**23. `int(1e23)` does not.
    return int(Decimal(repr(value))) if value.is_integer() else value


_decode = msgspec.json.Decoder(float_hook=_parse_number).decode
encode_canonical_json = msgspec.json.Encoder(order="sorted").encode


def decode_canonical_json(text: msgspec.Raw | bytes) -> Any:
    """Parse the JSON `text` with normalized numbers. Raises one of `DECODE_ERRORS`."""
    value = _decode(text)
    if len(text) > 2 * MAX_NESTING:
        check_nesting(value)
    return value


def decode_canonical_list(texts: Iterable[msgspec.Raw | bytes]) -> list[Any]:
    """Return `decode_canonical_json` of each of `texts`, which is faster than separate calls."""
    values = list(map(_decode, texts))
    check_nesting(*values)
    return values


def normalize_numbers(values: list[Any]) -> list[Any]:
    """Return what `decode_canonical_list` gives for the JSON of `values`, which `msgspec.json` has decoded.

    That is `values` itself unless they have a float.
    """
    level = values
    for _ in range(MAX_NESTING):
        if not level:
            return values
        if float in map(type, level):
            break
        level = gc.get_referents(*level)  # the items of every list and dict
    return decode_canonical_list(map(msgspec.json.encode, values))


def compute_digest(data: Any) -> bytes:
    """Return the BLAKE3 digest, `DIGEST_SIZE` bytes long, of the buffer `data`."""
    return blake3(data).digest(DIGEST_SIZE)


_BLOCK_DEFAULTS: dict[str, Json] = {
    "text": {"citations": []},
    "tool_result": {"is_error": False, "status": "completed"},
    "mcp_tool_result": {"is_error": False},
}
_NO_DEFAULTS: Json = {}
_TOOL_DEFAULTS: Json = {
    "type": "custom",
    "description": "",
    "strict": False,
    "defer_loading": False,
    "input_examples": [],
    "allowed_callers": ["direct"],
}
# These fields hold user data: only JSON syntax is normalized in them, and nulls and `cache_control` are significant.
_USER_DATA_FIELDS = frozenset({"input", "input_schema", "input_examples", "output_schema", "output_examples"})
_NULLABLE_SCHEMA_FIELDS = ("properties", "required")  # the exception: at the top of `input_schema`, null means absent
_IGNORED_TYPES = ("fallback", "mcp_tool_listing")
_RESULT_TYPES = ("tool_result", "mcp_tool_result")


def convert_to_blocks(content: Any) -> Any:
    """Return a string `content` as a list of one text block, and any other value unchanged."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def canonicalize_text(text: str) -> Json | None:
    """Return the canonical form of a text block that has only `text`, or None if `text` is blank."""
    return {"type": "text", "text": text} if (text := text.strip()) else None


def canonicalize_block(block: Json) -> Json | None:
    """Return the canonical form of `block`, or None if the prefix check ignores the block.

    The result shares the values of `_USER_DATA_FIELDS` with `block`. Everything else is copied.
    """
    block_type = block.get("type")
    if type(block_type) is not str:
        return _canonicalize_fields(block, _NO_DEFAULTS)
    if block_type == "text" and len(block) == 2 and type(text := block.get("text")) is str:
        return canonicalize_text(text)
    form = _canonicalize_fields(block, _BLOCK_DEFAULTS.get(block_type, _NO_DEFAULTS))
    if "caller" in form:
        del form["caller"]
    if block_type == "text":
        if type(text := form.get("text")) is str:
            return (minimal_form := canonicalize_text(text)) and form | minimal_form
    elif block_type in _RESULT_TYPES:
        content = form.get("content")
        if type(content) is str:
            content = form["content"] = [text_form] if (text_form := canonicalize_text(content)) else []
        if content == []:
            del form["content"]
    elif block_type in _IGNORED_TYPES or (block_type == "compaction" and "content" not in form):
        return None
    return form


def canonicalize_blocks(blocks: list[Any]) -> list[Any]:
    """Return the canonical forms of `blocks`, without the blocks that the prefix check ignores."""
    canonical_forms = (canonicalize_block(block) if isinstance(block, dict) else block for block in blocks)
    return [canonical_form for canonical_form in canonical_forms if canonical_form is not None]


def canonicalize_tool(tool: Json) -> Json:
    """Return the canonical form of a tool definition. An MCP toolset's pinned `tools` are not part of it."""
    form = _canonicalize_fields(tool, _TOOL_DEFAULTS)
    if isinstance(schema := form.get("input_schema"), dict):
        form["input_schema"] = {
            key: value for key, value in schema.items() if value is not None or key not in _NULLABLE_SCHEMA_FIELDS
        }
    if form.get("type") == "mcp_toolset":
        form.pop("tools", None)
    return form


def _canonicalize_fields(fields: Json, defaults: Json) -> Json:
    """Return `fields` in canonical form, without nulls, `cache_control` and values that equal `defaults`."""
    form = fields.copy()
    for key, value in fields.items():
        if type(value) is str and key not in defaults:
            continue
        if value is None or (key in defaults and _is_strictly_equal(defaults[key], value)):
            del form[key]
        elif key not in _USER_DATA_FIELDS:
            form[key] = _canonicalize_value(key, value)
    if "cache_control" in form:
        del form["cache_control"]
    return form


def _is_strictly_equal(default: Any, value: Any) -> bool:
    return type(value) is type(default) and value == default  # in Python, 0 == False


def _canonicalize_value(key: str, value: Any) -> Any:
    """Return the canonical form of the `value` of the field `key`."""
    if key in _USER_DATA_FIELDS:
        return value
    if isinstance(value, list):
        return (
            canonicalize_blocks(value)
            if key in ("content", "tool_changes")
            else [_canonicalize_value("", item) for item in value]
        )
    if isinstance(value, dict):
        if value.get("type") == "tool_definition" and isinstance(value.get("definition"), dict):
            value = {**value, "definition": canonicalize_tool(value["definition"])}
        return {name: _canonicalize_value(name, nested) for name, nested in value.items() if nested is not None}
    return value

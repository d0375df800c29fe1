"""The messages of OpenTelemetry's GenAI conventions, which are lists of `parts`."""

import re
from typing import Any

from thinkbind.captures.messages.building import build_tool_result, build_tool_use
from thinkbind.captures.records import UnreadableRecordError, get_field
from thinkbind.protocol.body import Json

_OPAQUE_DATA = re.compile(r"[A-Za-z0-9+/]{64,}={0,2}")


def convert_message(message: Json) -> Json:
    """Return `message` in the Messages form. A thinking block has no signature field unless its part has one."""
    role = {"tool": "user", "developer": "system"}.get(message["role"], message["role"])
    return {"role": role, "content": [*map(convert_part, message["parts"])]}


def convert_part(part: Json) -> Json:
    """Return the block for `part`. Raises `UnreadableRecordError` if the logger omitted its content."""
    kind = part["type"]
    if kind == "text":
        if "content" not in part and "text" not in part:
            raise UnreadableRecordError("the span was recorded without the content of its messages", is_traffic=True)
        return {"type": kind, "text": get_field(part, "content", "text") or ""}
    if kind in ("reasoning", "thinking") and "thinking" not in part:
        return _convert_reasoning(part)
    if kind == "anthropic_redacted_thinking":
        return {"type": "redacted_thinking"}
    if kind == "tool_call":
        return build_tool_use(part.get("id"), part.get("name"), part.get("arguments"))
    if kind == "tool_call_response":
        result: Any = get_field(part, "response", "result")
        return build_tool_result(part.get("id"), result)
    if kind == "compaction" and "signature" not in part:
        return {"type": kind, "content": part.get("content")}
    # The SDK records only the type of a compaction block, but the prefix restarts there regardless of its content.
    return {"type": "compaction", "content": kind} if kind == "anthropic_compaction" else part


def _convert_reasoning(part: Json) -> Json:
    text = part.get("content") or ""
    if part.get("signature"):
        return {"type": "thinking", "thinking": text, "signature": part["signature"]}
    if _OPAQUE_DATA.fullmatch(text):  # the data of a redacted block
        return {"type": "redacted_thinking", "data": text}
    return {"type": "thinking", "thinking": text}

"""Parses scripts: user-written replies that the simulator returns in order."""

from collections import deque
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from thinkbind.backends.base import BlockKind
from thinkbind.backends.faults import Fault
from thinkbind.errors import ThinkbindError
from thinkbind.files import read_text
from thinkbind.protocol.body import DECODE_ERRORS, Json

_FIELDS_BY_BLOCK_TYPE = {
    "text": ("text",),
    "thinking": ("thinking",),
    "redacted_thinking": ("thinking",),
    "tool_use": ("name", "input"),
}


class ScriptedBlock(Struct, forbid_unknown_fields=True):
    """One content block of a scripted reply. The simulator generates any content that is left empty."""

    type: BlockKind
    text: str = ""
    thinking: str = ""
    name: str = ""
    input: Json | None = None  # if None, the simulator generates the arguments


class _ScriptLine(Struct, forbid_unknown_fields=True):
    """The object form of a script line."""

    content: str | list[ScriptedBlock] | None = None
    stop_reason: str | None = None
    without_tools: bool = False
    fault: Fault | None = None


class ScriptedReply(Struct):
    """The blocks and stop reason of one reply for the simulator to return."""

    blocks: list[ScriptedBlock]
    stop_reason: str | None = None
    without_tools: bool = False  # if true, a request without tools may consume this reply
    fault: Fault | None = None
    padding_bytes: int = 0  # of text, added whatever `max_tokens` is
    input_tokens: int | None = None  # if set, replaces the server's estimate in `usage`
    shows_thinking: bool | None = None  # if set, overrides `thinking.display`


def parse_scripted_reply(line: Any) -> ScriptedReply:
    """Return the reply for a decoded script `line`: a string, a list of blocks, or an object.

    A thinking block is prepended if the reply has none. Raises `msgspec.ValidationError`.
    """
    fields = line if isinstance(line, dict) else {"content": line}
    if isinstance(fields.get("fault"), int):
        fields = {**fields, "fault": str(fields["fault"])}
    reply = msgspec.convert(fields, _ScriptLine)
    if reply.content is None and not reply.fault:
        raise msgspec.ValidationError("a reply needs `content` or `fault`")
    blocks = reply.content if isinstance(reply.content, list) else [ScriptedBlock("text", reply.content or "")]
    for index, block in enumerate(blocks):
        _validate_block(block, f"$.content[{index}]")
    if not any(block.type.endswith("thinking") for block in blocks):
        blocks = [ScriptedBlock("thinking"), *blocks]
    return ScriptedReply(blocks, reply.stop_reason, reply.without_tools, reply.fault)


def build_fault_reply(fault: Fault) -> ScriptedReply:
    """Return a reply of thinking and text that `fault` replaces, interrupts or stops."""
    return ScriptedReply([ScriptedBlock("thinking"), ScriptedBlock("text")], fault=fault)


def _validate_block(block: ScriptedBlock, path: str) -> None:
    """Raise `msgspec.ValidationError` if `block` sets a field of another block type, or is a call without a name."""
    for field, value in msgspec.structs.asdict(block).items():
        if value and field != "type" and field not in _FIELDS_BY_BLOCK_TYPE[block.type]:
            raise msgspec.ValidationError(f"a `{block.type}` block has no field `{field}` - at `{path}`")
    if block.type == "tool_use" and not block.name:
        raise msgspec.ValidationError(f"a `tool_use` block needs a `name` - at `{path}`")


def load_script(path: Path) -> deque[ScriptedReply]:
    """Return the replies in the JSON Lines file at `path`. Raises `ThinkbindError` if it is invalid or empty."""
    replies: deque[ScriptedReply] = deque()
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                replies.append(parse_scripted_reply(msgspec.json.decode(line)))
        except DECODE_ERRORS as error:
            raise ThinkbindError(f"{path}:{line_number}: {error}") from None
    if not replies:
        raise ThinkbindError(f"{path}: the script has no replies")
    return replies

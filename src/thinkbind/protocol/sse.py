"""Encodes and decodes server-sent events, and converts between stream events and messages."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from thinkbind.protocol.body import DECODE_ERRORS, Json

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"\ndata:(.*)")
_decoder = msgspec.json.Decoder(Json)


def encode_event(event: Json) -> bytes:
    """Return `event` as one server-sent event."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def iter_payloads(stream: bytes) -> Iterator[bytes]:
    """Yield the `data` of each event in `stream`."""
    for event in _BLANK_LINE.split(stream.removeprefix(BOM_UTF8)):
        if data := b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip():
            yield data


def decode_events(stream: bytes) -> list[Json]:
    """Return the events in `stream`, up to the first truncated or malformed one."""
    with suppress(*DECODE_ERRORS):  # fast path: one decoder call is several times faster than one for each event
        return _decoder.decode_lines(b"\n".join(_DATA.findall(b"\n" + stream.removeprefix(BOM_UTF8))))
    events = []
    with suppress(*DECODE_ERRORS):
        for data in iter_payloads(stream):
            events.append(_decoder.decode(data))
    return events


# The fields of a message that are null in `message_start` and get their values in `message_delta`.
_STOP_FIELDS = ("stop_reason", "stop_sequence")


def build_events(message: Json) -> list[Json]:
    """Return the stream events of a complete `message`. This is the inverse of `assemble_message`.

    Each text, thinking text and tool input is split into two deltas, so that a consumer has to concatenate them.
    Blocks of other types, and fields that have no delta type, are sent in `content_block_start`.
    """
    stop_fields = {field: message[field] for field in _STOP_FIELDS if field in message}
    start: Json = message | dict.fromkeys(stop_fields) | {"content": []}
    events: list[Json] = [{"type": "message_start", "message": start}]
    for index, block in enumerate(message["content"]):
        initial_fields, deltas = _split_block(block)
        events.append({"type": "content_block_start", "index": index, "content_block": block | initial_fields})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": stop_fields, "usage": message.get("usage", {})})
    events.append({"type": "message_stop"})
    return events


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Return the initial values of the streamed fields of `block`, and the deltas that complete them."""
    match block:
        case {"type": "text", "text": str(text)}:
            return {"text": ""}, _build_deltas("text_delta", text)
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": tool_input}:
            return {"input": {}}, _build_deltas("input_json_delta", msgspec.json.encode(tool_input).decode())
        case {"type": "thinking", "thinking": str(text), "signature": signature}:
            signature_delta = {"type": "signature_delta", "signature": signature}
            return {"thinking": "", "signature": ""}, [*_build_deltas("thinking_delta", text), signature_delta]
    return {}, []


def _build_deltas(delta_type: str, text: str) -> list[Json]:
    """Return `text` as two deltas, or as one if it is shorter than two characters."""
    middle = len(text) // 2
    parts = [text[:middle], text[middle:]] if middle else [text]
    return [{"type": delta_type, _DELTA_FIELDS[delta_type]: part} for part in parts]


# The blocks that have started and not stopped, by index, each with the text fragments received for its fields.
_OpenBlocks = dict[int, tuple[Json, dict[str, list[str]]]]
# The block field that each delta type appends to. The delta holds its fragment under the same key.
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def assemble_message(events: Iterable[Json]) -> Json | None:
    """Return the message that `events` describe, with its complete blocks only.

    Returns the error event if one precedes `message_start`, and None if there is neither. A malformed event is treated
    as the end of the stream.
    """
    message: Json | None = None
    open_blocks: _OpenBlocks = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for event in events:
            event_type = event.get("type")
            if event_type == "message_start":
                message = {**event["message"], "content": list(event["message"].get("content") or ())}
            elif event.get("incomplete"):
                continue  # a block that the API marks as incomplete is not part of the message
            elif message is not None:
                _apply_event(event, message, open_blocks)
            elif event_type == "error":
                return event
        # A client that stops reading just after a signature has the whole thinking block.
        for block, fragments in open_blocks.values():
            if message is not None and block.get("type") == "thinking" and block.get("signature"):
                message["content"].append(_finish_block(block, fragments))
    return message


def _apply_event(event: Json, message: Json, open_blocks: _OpenBlocks) -> None:
    """Update `message` and `open_blocks` with an `event` that follows `message_start`."""
    event_type = event.get("type")
    if event_type == "content_block_start":
        open_blocks[event["index"]] = (dict(event["content_block"]), {})
    elif event_type == "content_block_delta":
        _apply_delta(event["delta"], *open_blocks[event["index"]])
    elif event_type == "content_block_stop":
        message["content"].append(block := _finish_block(*open_blocks.pop(event["index"])))
        if block.get("type") == "fallback":
            message["model"] = block["to"]["model"]
    elif event_type == "message_delta":
        message.update(event.get("delta") or {})
        token_counts = {field: count for field, count in (event.get("usage") or {}).items() if count is not None}
        message["usage"] = {**(message.get("usage") or {}), **token_counts}
        for field in ("input_transformations", "context_management"):
            if event.get(field) is not None:
                message[field] = event[field]


def _apply_delta(delta: Json, block: Json, fragments: dict[str, list[str]]) -> None:
    """Add `delta` to `fragments` if it appends text, or else apply it to `block`."""
    delta_type = delta["type"]
    if field := _DELTA_FIELDS.get(delta_type):
        fragments.setdefault(field, []).append(delta[field])
    elif delta_type == "citations_delta":
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    elif delta_type in ("signature_delta", "compaction_delta"):
        block.update({field: value for field, value in delta.items() if field != "type"})


def _finish_block(block: Json, fragments: dict[str, list[str]]) -> Json:
    """Join `fragments` into the fields of `block`, decode its tool input, and return it."""
    for field, parts in fragments.items():
        block[field] = (block.get(field) or "") + "".join(parts)
    if arguments := block.pop("partial_json", ""):
        try:
            block["input"] = msgspec.json.decode(arguments)
        except DECODE_ERRORS:
            block["input"] = {}  # truncated by `max_tokens`; no thinking can follow it in this reply
    return block

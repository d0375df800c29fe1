"""Converts a message, or its stream events, to a Converse response."""

import time
from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from thinkbind.protocol import eventstream
from thinkbind.protocol.body import Json, decode_json
from thinkbind.protocol.routes import Route

_PATHS_FIELD = "additionalModelResponseFieldPaths"
_ALWAYS_RETURNED_PATHS = ("/input_transformations",)
_STOP_REASONS = {"refusal": "content_filtered", "pause_turn": "end_turn"}  # the others have the same name


class _ResponseOptions(Struct):
    paths: list[Annotated[str, Meta(pattern="^/", max_length=256)]] | None = field(default=None, name=_PATHS_FIELD)


def parse_response_field_paths(raw_body: bytes) -> list[str]:
    """Return the JSON Pointers in a request's `additionalModelResponseFieldPaths`. Raises `ApiError`."""
    return (_PATHS_FIELD.encode() in raw_body and decode_json(raw_body, _ResponseOptions).paths) or []


class ConverseEncoder:
    """Encodes one response. `field_paths` are JSON Pointers into the message, for `additionalModelResponseFields`."""

    def __init__(self, field_paths: Sequence[str] = ()) -> None:
        self._field_paths = (*field_paths, *_ALWAYS_RETURNED_PATHS)
        self._start_time = time.monotonic()
        self._streamed_message: Json = {}  # the fields of `message_start`

    def encode_response(self, body: Json, route: Route) -> Json:
        """Return the Converse response for the message `body`."""
        content = [converted for block in body["content"] if (converted := _convert_block(block))]
        output = {"message": {"role": "assistant", "content": content}}
        return {"output": output, **self._build_stop_fields(body), **self._build_metadata(body)}

    def encode_events(self, events: list[Json]) -> bytes:
        """Return the ConverseStream frames for the next Messages `events`."""
        return b"".join(frame for event in events for frame in self._encode_event(event))

    def _encode_event(self, event: Json) -> Iterator[bytes]:
        """Yield the frames for `event`. A `ping` has none, and only a tool call has a `contentBlockStart`."""
        position = {"contentBlockIndex": event.get("index")}
        match event:
            case {"type": "message_start", "message": message}:
                self._streamed_message = message
                yield eventstream.encode_event_frame("messageStart", {"role": "assistant"})
            case {"type": "content_block_start", "content_block": {"type": "tool_use"} as block}:
                start = {"toolUse": {"toolUseId": block["id"], "name": block["name"]}}
                yield eventstream.encode_event_frame("contentBlockStart", position | {"start": start})
            case {"type": "content_block_start", "content_block": {"type": "redacted_thinking"} as block}:
                yield eventstream.encode_event_frame("contentBlockDelta", position | {"delta": _convert_block(block)})
            case {"type": "content_block_delta", "delta": delta} if converted := _convert_delta(delta):
                yield eventstream.encode_event_frame("contentBlockDelta", position | {"delta": converted})
            case {"type": "content_block_stop"}:
                yield eventstream.encode_event_frame("contentBlockStop", position)
            case {"type": "message_delta"}:
                message = self._streamed_message | event | event["delta"]
                yield eventstream.encode_event_frame("messageStop", self._build_stop_fields(message))
                yield eventstream.encode_event_frame("metadata", self._build_metadata(message))
            case {"type": "error"}:
                yield eventstream.encode_event(event)

    def _build_stop_fields(self, message: Json) -> Json:
        stop_reason = message.get("stop_reason") or "end_turn"
        fields: Json = {"stopReason": _STOP_REASONS.get(stop_reason, stop_reason)}
        if selected := _select_fields(message, self._field_paths):
            fields["additionalModelResponseFields"] = selected
        return fields

    def _build_metadata(self, message: Json) -> Json:
        latency_ms = round((time.monotonic() - self._start_time) * 1000)
        return {"usage": _convert_usage(message.get("usage") or {}), "metrics": {"latencyMs": latency_ms}}


def _select_fields(message: Json, pointers: Sequence[str]) -> Json:
    """Return the parts of `message` that the JSON `pointers` name, in their nesting. Missing ones are ignored."""
    selected: Json = {}
    for pointer in pointers:
        *parents, name = (key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])
        source: Any = message
        for key in parents:
            source = source.get(key) if isinstance(source, dict) else None
        if isinstance(source, dict) and name in source:
            target = selected
            for key in parents:
                target = target.setdefault(key, {})
            target[name] = source[name]
    return selected


def _convert_usage(usage: Json) -> Json:
    counts = {
        "inputTokens": usage.get("input_tokens") or 0,
        "outputTokens": usage.get("output_tokens") or 0,
        "cacheReadInputTokens": usage.get("cache_read_input_tokens") or 0,
        "cacheWriteInputTokens": usage.get("cache_creation_input_tokens") or 0,
    }
    return counts | {"totalTokens": sum(counts.values())}


def _convert_block(block: Json) -> Json | None:
    """Return the Converse block for a block of a reply, or None if Converse has no such type."""
    match block["type"]:
        case "text":
            return {"text": block["text"]}
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
        case "redacted_thinking":
            return {"reasoningContent": {"redactedContent": b64encode(block["data"].encode()).decode()}}
        case "tool_use":
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
    return None


def _convert_delta(delta: Json) -> Json | None:
    """Return the ConverseStream delta for a Messages `delta`, or None if Converse has no such type."""
    match delta["type"]:
        case "text_delta":
            return {"text": delta["text"]}
        case "thinking_delta":
            return {"reasoningContent": {"text": delta["thinking"]}}
        case "signature_delta":
            return {"reasoningContent": {"signature": delta["signature"]}}
        case "input_json_delta":
            return {"toolUse": {"input": delta["partial_json"]}}
    return None

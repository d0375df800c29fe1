"""AWS event-stream framing, which Bedrock uses for streamed responses."""

import struct
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from thinkbind.protocol.body import DECODE_ERRORS, Json

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")  # total length, length of the headers, CRC of these two
_STRING_HEADER_TYPE = 7
# The exception in a stream for each of the Claude API's error types.
_EXCEPTION_TYPES = {
    "invalid_request_error": "validationException",
    "rate_limit_error": "throttlingException",
    "overloaded_error": "serviceUnavailableException",
    "api_error": "internalServerException",
}


def encode_frame(headers: dict[str, str], payload: Json) -> bytes:
    """Return one frame with the string `headers` and the JSON `payload`."""
    header_bytes = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), _STRING_HEADER_TYPE, len(value), value.encode()
        )
        for name, value in {**headers, ":content-type": "application/json"}.items()
    )
    body = msgspec.json.encode(payload)
    lengths = struct.pack(">II", _PRELUDE.size + len(header_bytes) + len(body) + 4, len(header_bytes))
    frame = lengths + zlib.crc32(lengths).to_bytes(4, "big") + header_bytes + body
    return frame + zlib.crc32(frame).to_bytes(4, "big")


def encode_event_frame(event_type: str, payload: Json) -> bytes:
    """Return the frame of an event of `event_type`."""
    return encode_frame({":message-type": "event", ":event-type": event_type}, payload)


def encode_event(event: Json) -> bytes:
    """Return the frame for one Messages `event`."""
    if event["type"] == "error":
        exception_type = _EXCEPTION_TYPES.get(event["error"].get("type"), "modelStreamErrorException")
        headers = {":message-type": "exception", ":exception-type": exception_type}
        return encode_frame(headers, {"message": event["error"]["message"]})
    return encode_event_frame("chunk", {"bytes": b64encode(msgspec.json.encode(event)).decode()})


def is_framed(stream: bytes) -> bool:
    """Return whether `stream` starts with a frame prelude that has a valid CRC."""
    return len(stream) >= _PRELUDE.size and zlib.crc32(stream[:8]) == _PRELUDE.unpack_from(stream)[2]


def iter_frames(stream: bytes) -> Iterator[tuple[str, Json]]:
    """Yield the event type and payload of each frame, up to the first truncated or corrupt one.

    The event type of an exception frame is empty.
    """
    start = 0
    while is_framed(stream[start : start + _PRELUDE.size]):
        total_length, headers_length, _ = _PRELUDE.unpack_from(stream, start)
        payload_start = start + _PRELUDE.size + headers_length
        end = start + total_length - 4
        if payload_start > end or zlib.crc32(stream[start:end]).to_bytes(4, "big") != stream[end : end + 4]:
            return
        _, _, rest = stream[start + _PRELUDE.size : payload_start].partition(b":event-type\x07")
        try:
            event_type = rest[2 : 2 + int.from_bytes(rest[:2], "big")].decode()
            payload = msgspec.json.decode(stream[payload_start:end], type=Json)
        except DECODE_ERRORS:
            return
        yield event_type, payload
        start += total_length


def decode_events(stream: bytes) -> Iterator[Json]:
    """Yield the Messages events of an `invoke-with-response-stream` response, up to the first malformed one."""
    with suppress(*DECODE_ERRORS, LookupError, TypeError, ValueError):
        for event_type, payload in iter_frames(stream):
            if event_type == "chunk":
                yield msgspec.json.decode(b64decode(payload["bytes"]), type=Json)
            elif not event_type:
                yield {"type": "error", "error": payload}

"""mitmproxy's flow files, which are sequences of tnetstrings. A record's line number is the flow's ordinal."""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import IO, Any

from thinkbind.captures.chunks import open_chunks
from thinkbind.captures.fields import find_request_id
from thinkbind.captures.records import MAX_RECORD_BYTES, TOO_LARGE_MESSAGE, HttpRecord, Record, UnreadableRecordError
from thinkbind.protocol.body import SHAPE_ERRORS, Json

_START_PATTERN = re.compile(rb"\d{2,12}:\d{1,2}:[a-z_]+[;,]\d")
_LENGTH = re.compile(rb"(\d{1,12}):")
_MAX_LENGTH_BYTES = 13
_SCALAR_DECODERS: dict[bytes, Callable[[bytes], Any]] = {
    b",": bytes,
    b";": lambda data: data.decode(errors="replace"),
    b"#": int,
    b"^": float,
    b"!": lambda data: data == b"true",
    b"~": lambda data: None,
}


def can_read(head: bytes) -> bool:
    """Return whether `head` starts a tnetstring dictionary."""
    return bool(_START_PATTERN.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each HTTP flow as a record. Raises `UnreadableRecordError` if the file is corrupt."""
    file = open_chunks(chunks)
    for ordinal in count(1):
        try:
            if not (data := _read_flow(file)):
                return
            flow, _ = _decode_value(data, 0)
            if flow.get("request"):
                yield _build_record(ordinal, flow)
        except SHAPE_ERRORS:
            message = "the flow is corrupt or truncated; the rest was not read"
            raise UnreadableRecordError(message, ordinal, is_traffic=True) from None


def _read_flow(file: IO[bytes]) -> bytes:
    """Return the next tnetstring in `file`, or empty bytes at its end."""
    if not (start := file.read(_MAX_LENGTH_BYTES)).strip():
        return b""
    digits, _, payload = start.partition(b":")
    if int(digits) > MAX_RECORD_BYTES:
        raise UnreadableRecordError(TOO_LARGE_MESSAGE, is_traffic=True)
    return start + file.read(max(0, int(digits) + 1 - len(payload)))


def _decode_value(data: bytes, offset: int) -> tuple[Any, int]:
    """Return the tnetstring at `offset`, and the offset after it. Raises one of `SHAPE_ERRORS`."""
    if not (length := _LENGTH.match(data, offset)):
        raise ValueError("a tnetstring must start with its length")
    offset = length.end()
    end = offset + int(length[1])
    tag = data[end : end + 1]
    if tag not in (b"]", b"}"):
        return _SCALAR_DECODERS[tag](data[offset:end]), end + 1
    items = []
    while offset < end:
        item, offset = _decode_value(data, offset)
        items.append(item)
    return items if tag == b"]" else dict(zip(map(_decode_text, items[::2]), items[1::2], strict=True)), end + 1


def _decode_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _list_headers(message: Json) -> list[Json]:
    return [{"name": _decode_text(name), "value": value} for name, value in message.get("headers") or ()]


def _build_record(ordinal: int, flow: Json) -> HttpRecord:
    request = flow["request"]
    response = flow.get("response") or {}
    scheme, host, path, method = (_decode_text(request[name]) for name in ("scheme", "host", "path", "method"))
    return HttpRecord(
        ordinal,
        request.get("content"),
        response.get("content"),
        response.get("status_code"),
        f"{scheme}://{host}{path}",
        _list_headers(request),
        method,
        find_request_id(_list_headers(response)),
        request.get("timestamp_start"),
        (flow,),
    )

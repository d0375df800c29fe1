"""HTTP Archive, as browsers, debugging proxies and Polly.JS write it."""

import re
from base64 import b64decode
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct

from thinkbind.captures.fields import find_request_id
from thinkbind.captures.records import HttpRecord, Record, UnreadableRecordError, get_field, join_chunks
from thinkbind.protocol.body import DECODE_ERRORS, Json, build_decode_error

_START_PATTERN = re.compile(rb'\{\s*"log"\s*:\s*\{.*?"(entries|creator)"', re.DOTALL)


class _HarLog(Struct):
    entries: list[Raw]


class _HarFile(Struct):
    log: _HarLog


class _HarEntryTime(Struct, rename="camel"):
    started_date_time: datetime


def can_read(head: bytes) -> bool:
    """Return whether `head` starts a HAR `log` object."""
    return bool(_START_PATTERN.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each entry as a record, in the order of `startedDateTime`."""
    data = join_chunks(chunks)
    try:
        entries = msgspec.json.decode(data, type=_HarFile).log.entries
    except DECODE_ERRORS as error:
        raise UnreadableRecordError(build_decode_error(error, "HAR").message) from None
    timed_entries = []
    line = 1
    offset = 0
    start_time = 0.0
    for entry in entries:
        start = data.find(entry, offset)
        line += data.count(b"\n", offset, start)
        start_time = _parse_start_time(entry) or start_time  # an entry without a timestamp stays after the previous one
        timed_entries.append((start_time, line, entry))
        offset = start + len(entry)
        line += data.count(b"\n", start, offset)
    for _, line, entry in sorted(timed_entries, key=lambda item: item[0]):
        try:
            yield _build_record(line, msgspec.json.decode(entry, type=Json))
        except (*DECODE_ERRORS, ValueError, TypeError):
            yield UnreadableRecordError("not a valid HAR entry", line)


def _parse_start_time(entry: Raw) -> float | None:
    try:
        return msgspec.json.decode(entry, type=_HarEntryTime).started_date_time.timestamp()
    except (*DECODE_ERRORS, ValueError, OverflowError):
        return None


def _build_record(line: int, entry: Json) -> HttpRecord:
    request = entry.get("request")
    response = entry.get("response")
    return HttpRecord(
        line,
        _extract_body(get_field(request, "postData")),
        _extract_body(get_field(response, "content")),
        get_field(response, "status"),
        get_field(request, "url"),
        get_field(request, "headers"),
        get_field(request, "method"),
        find_request_id(get_field(response, "headers")),
        entry.get("startedDateTime"),
        (entry,),
    )


def _extract_body(content: Any) -> Any:
    text = get_field(content, "text")
    if not text or get_field(content, "encoding") != "base64":
        return text
    parts = msgspec.json.decode(text, type=list[str]) if text[:1] == "[" else [text]  # Polly.JS stores a list
    return b"".join(map(b64decode, parts))

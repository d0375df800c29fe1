"""A text log in which some lines end with a record, after a prefix such as a timestamp and a level."""

import json
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from thinkbind.captures.detection import TrafficScanner
from thinkbind.captures.formats import lines
from thinkbind.captures.formats.sdk_debug import REQUEST_MARKER, SdkDebugLog
from thinkbind.captures.payloads import parse_payload
from thinkbind.captures.records import (
    NOT_A_CAPTURE_MESSAGE,
    UNKNOWN_FORM_MESSAGE,
    JsonRecord,
    Record,
    UnreadableRecordError,
)

_MARKERS = rb"messages\\*[\"']|stop_reason|BodyS3Path|resourceSpans"
_RECORD_MARKER = re.compile(_MARKERS)
_PREFIXED_RECORD = re.compile(rb"\n[^\s{\"][^\n{]{0,400}\{ ?[\"'][^\n]{0,65536}?(?:" + _MARKERS + b")")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_MAX_PREFIX_LENGTH = 100


def can_read(head: bytes) -> bool:
    """Return whether `head` is text."""
    return b"\0" not in head


def has_prefixed_record(head: bytes) -> bool:
    """Return whether a line of `head` has a prefix and then an object that may be Messages traffic."""
    return bool(_PREFIXED_RECORD.search(b"\n" + head))  # a literal is found faster than `^`


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield the records in the log. Raises `UnreadableRecordError` if it has none."""
    records = parse_lines(lines.split_lines(chunks))
    if (first_record := next(records, None)) is None:
        raise UnreadableRecordError(NOT_A_CAPTURE_MESSAGE)
    yield first_record
    yield from records


def parse_lines(log_lines: Iterable[Record]) -> Iterator[Record]:
    """Yield the record in each line that has one, and then an error if the other lines hold Messages traffic."""
    scanner = TrafficScanner()
    scanned_line = 1
    sdk_log = SdkDebugLog()
    for record in log_lines:
        if not isinstance(record, JsonRecord):
            yield record
            continue
        text = record.text.decode(errors="surrogateescape")
        prefix_time = _TIMESTAMP.search(text, 0, min(_MAX_PREFIX_LENGTH, len(text.partition("{")[0])))
        record = replace(record, timestamp=prefix_time[0] if prefix_time else record.timestamp)
        is_sdk_request = REQUEST_MARKER.search(text.partition("{")[0])
        payload = parse_payload(text) if is_sdk_request or _RECORD_MARKER.search(record.text) else None
        if payload is None and is_sdk_request and "/v1/messages" in text:
            yield UnreadableRecordError("the request options are truncated or malformed", record.line, is_traffic=True)
        elif payload is None:
            yield from sdk_log.read_line(text)
            scanner.add_chunk(b"\n" * (record.line - scanned_line) + record.text)
            scanned_line = record.line
        elif is_sdk_request and "url" in payload:
            yield from sdk_log.add_request(payload, record)
        else:
            yield record if text.startswith('{"') else replace(record, text=json.dumps(payload).encode())
    yield from sdk_log.pop_records()
    if (line := scanner.find_traffic_line()) is not None:
        yield UnreadableRecordError(UNKNOWN_FORM_MESSAGE, line, is_traffic=True)

"""A container's output as Docker's `json-file` driver or a CRI runtime stores it. Both split a line at 16 KB."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from thinkbind.captures.bodies import parse_json
from thinkbind.captures.formats import lines, text_log
from thinkbind.captures.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE_MESSAGE,
    JsonRecord,
    Record,
    UnreadableRecordError,
    get_field,
)

_DOCKER_START = re.compile(rb'\{"log": ?"[^\n]*"stream": ?"std(out|err)"')
_CRI_PREFIX = re.compile(rb"(\d{4}-\d\d-\d\dT\S+) (stdout|stderr) ([PF]) ?")


def can_read(head: bytes) -> bool:
    """Return whether the first line of `head` is an entry of either format."""
    return bool(_DOCKER_START.match(head) or _CRI_PREFIX.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield the records in the container's output."""
    return text_log.parse_lines(_join_entries(lines.split_lines(chunks)))


def _join_entries(entries: Iterator[Record]) -> Iterator[Record]:
    """Yield each line of output, with the line number of its last entry."""
    buffers: dict[str, bytearray] = {}  # by stream
    line = 0
    for entry in entries:
        if not isinstance(entry, JsonRecord) or not (parsed := _parse_entry(entry)):
            yield entry
            continue
        stream, fragment, is_last = parsed
        line = entry.line
        buffer = buffers.setdefault(stream, bytearray())
        buffer += fragment.text
        if len(buffer) > MAX_RECORD_BYTES:
            raise UnreadableRecordError(TOO_LARGE_MESSAGE, line)
        if is_last:
            yield replace(fragment, text=bytes(buffers.pop(stream)).strip())
    for buffer in buffers.values():
        yield JsonRecord(line, bytes(buffer))


def _parse_entry(entry: JsonRecord) -> tuple[str, JsonRecord, bool] | None:
    """Return the stream of `entry`, its output, and whether that ends a line. Return None if it is malformed."""
    if match := _CRI_PREFIX.match(entry.text):
        fragment = JsonRecord(entry.line, entry.text[match.end() :], match[1].decode(errors="replace"))
        return match[2].decode(), fragment, match[3] == b"F"
    try:
        value = parse_json(entry.text)
    except UnreadableRecordError:
        return None
    if not isinstance(text := get_field(value, "log"), str):
        return None
    fragment = JsonRecord(entry.line, text.encode(errors="replace"), value.get("time"))
    return str(value.get("stream")), fragment, text.endswith("\n")

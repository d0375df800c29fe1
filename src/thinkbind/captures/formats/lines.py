"""JSON Lines of exchanges or of bare request bodies."""

import codecs
import re
from collections.abc import Iterator

from thinkbind.captures.formats.values import is_truncated_json
from thinkbind.captures.records import MAX_RECORD_BYTES, TOO_LARGE_MESSAGE, JsonRecord, Record, UnreadableRecordError

TRUNCATED_LINE_MESSAGE = "the last line is truncated, and was skipped"
_OBJECT_LINE = re.compile(rb'^[ \t]*\{[ \t]*["}]', re.MULTILINE)
_BLANK = re.compile(rb"\s*")


def can_read(head: bytes) -> bool:
    """Return whether `head` is empty or starts a JSON object."""
    return not head or bool(_OBJECT_LINE.match(head))


def has_object_line(head: bytes) -> bool:
    """Return whether any line of `head` starts a JSON object."""
    return bool(_OBJECT_LINE.search(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each non-blank line as a record. A truncated last line is a warning, unless it is the only line."""
    last_record: Record | None = None
    is_only_record = True
    for record in split_lines(chunks):
        if last_record:
            is_only_record = False
            yield last_record
        last_record = record
    if isinstance(last_record, JsonRecord) and not is_only_record and is_truncated_json(last_record.text):
        yield UnreadableRecordError(TRUNCATED_LINE_MESSAGE, last_record.line, "warning")
    elif last_record:
        yield last_record


def split_lines(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield the non-blank lines, copying each byte once. `readline` is several times slower on very long lines."""
    line_number = 1
    size = 0
    fragments: list[memoryview] = []
    for chunk in chunks:
        view = memoryview(chunk)
        start = 0
        while start < len(chunk):
            if (
                not size
                and chunk.startswith(b"{", start)
                and 0 < (newline := chunk.find(b"\n", start)) <= MAX_RECORD_BYTES
            ):
                yield JsonRecord(line_number, chunk[start:newline])
                line_number += 1
                start = newline + 1
                continue
            if not size and (blank := _BLANK.match(chunk, start)):
                line_number += chunk.count(b"\n", start, blank.end())
                start = blank.end()
            newline = chunk.find(b"\n", start)
            end = len(chunk) if newline < 0 else newline
            if (size := size + end - start) > MAX_RECORD_BYTES:
                yield UnreadableRecordError(f"{TOO_LARGE_MESSAGE}; the rest was not read", line_number)
                return
            if size:
                fragments.append(view[start:end])
            if newline >= 0:
                yield _join_line(line_number, fragments)
                line_number = line_number + 1
                size = 0
                fragments = []
            start = end + 1
    if size:
        yield _join_line(line_number, fragments)


def _join_line(line_number: int, fragments: list[memoryview]) -> JsonRecord:
    """Return the record for one line, without a BOM. Concatenated files may each start with one."""
    return JsonRecord(line_number, b"".join(fragments).removeprefix(codecs.BOM_UTF8))

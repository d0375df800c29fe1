"""A JSON array of exchanges or of bare request bodies."""

import re
from collections.abc import Iterator

from thinkbind.captures.formats.values import JsonValueSplitter
from thinkbind.captures.records import Record, UnreadableRecordError

_START_PATTERN = re.compile(rb"\[\s*[{\]]")


def can_read(head: bytes) -> bool:
    """Return whether `head` starts an array that is empty or whose first item is an object."""
    return bool(_START_PATTERN.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each array item as a record. The file may hold several consecutive arrays."""
    splitter = JsonValueSplitter(chunks)
    while splitter.skip_byte(b"["):
        while not splitter.skip_byte(b"]"):
            yield splitter.read_value()
            if not splitter.skip_byte(b",") and splitter.peek_byte() != b"]":
                raise UnreadableRecordError("not valid JSON: expected ',' or ']'", splitter.line)
    if splitter.peek_byte():
        raise UnreadableRecordError("not valid JSON: something follows the array", splitter.line)

"""One or more pretty-printed requests or exchanges, such as the output of `jq .`."""

import re
from collections.abc import Iterator

from thinkbind.captures.formats.values import JsonValueSplitter
from thinkbind.captures.records import Record

# Matches a first line that leaves an object open. If the next line starts an object, the file is JSON Lines with a
# corrupt first line instead.
_START_PATTERN = re.compile(rb"\{([^\n]*[,:\[{])?[ \t\r]*\n(?![\r\n]*\{)")


def can_read(head: bytes) -> bool:
    """Return whether `head` starts a JSON object that spans several lines."""
    return bool(_START_PATTERN.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield each top-level JSON value as a record."""
    splitter = JsonValueSplitter(chunks)
    while splitter.peek_byte():
        yield splitter.read_value()

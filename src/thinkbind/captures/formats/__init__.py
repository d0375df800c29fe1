"""The capture file formats. To add one, write a module that implements `CaptureFormat` and list it in `FORMATS`."""

import codecs
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Protocol

from thinkbind.captures.chunks import peek_chunks
from thinkbind.captures.formats import (
    array,
    cassette,
    container_log,
    csv_table,
    document,
    har,
    journal,
    lines,
    mitmproxy,
    parallel_cassette,
    text_log,
)
from thinkbind.captures.records import NOT_A_CAPTURE_MESSAGE, Record, UnreadableRecordError

HEAD_BYTES = 2**18


class CaptureFormat(Protocol):
    """The functions of a format module."""

    def can_read(self, head: bytes) -> bool:
        """Return whether a file is in this format. `head` is its start, without a BOM or leading whitespace."""

    def parse_records(self, chunks: Iterator[bytes]) -> Iterator[Record]:
        """Yield the records in the file's `chunks`."""


# A file is parsed by the first format whose `can_read` returns True.
FORMATS: tuple[CaptureFormat, ...] = (
    journal,
    har,
    array,
    document,
    mitmproxy,
    container_log,
    csv_table,
    cassette,
    parallel_cassette,
    lines,
)


def read_records(chunks: Iterator[bytes], may_start_with_text: bool = True) -> Iterator[Record]:
    """Detect the format of the file's `chunks` and return its records. Raises `UnreadableRecordError`.

    With `may_start_with_text`, a file in no format is read as a text log, or as JSON Lines with a corrupt start.
    """
    head, rest = peek_chunks(chunks, HEAD_BYTES)
    head = head.removeprefix(codecs.BOM_UTF8)
    return detect_parser(head, may_start_with_text)(chain([head], rest))


def detect_parser(head: bytes, may_start_with_text: bool = True) -> Callable[[Iterator[bytes]], Iterator[Record]]:
    """Return `parse_records` of the format of a file that starts with `head`. Raises `UnreadableRecordError`."""
    start = head[:HEAD_BYTES].lstrip()
    for candidate in FORMATS:
        if candidate.can_read(start):
            if candidate is lines and may_start_with_text and text_log.has_prefixed_record(start):
                break
            return candidate.parse_records
    if may_start_with_text and lines.has_object_line(start) and not text_log.has_prefixed_record(start):
        return lines.parse_records
    if may_start_with_text and text_log.can_read(start):
        return text_log.parse_records
    raise UnreadableRecordError(NOT_A_CAPTURE_MESSAGE)

"""Splits a byte stream into JSON values, regardless of line breaks, and buffers little more than one value."""

import re
from collections.abc import Iterator

import msgspec

from thinkbind.captures.bodies import parse_json
from thinkbind.captures.records import (
    MAX_RECORD_BYTES,
    TOO_DEEP_MESSAGE,
    TOO_LARGE_MESSAGE,
    JsonRecord,
    UnreadableRecordError,
)

_scan_json = msgspec.json.Decoder(msgspec.Raw).decode
_SYNTAX_ERROR = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_NOT_BLANK = re.compile(rb"\S")
_READ_AHEAD_BYTES = 2**22


def is_truncated_json(text: bytes) -> bool:
    """Return whether `text` is a valid but incomplete start of a JSON object."""
    try:
        if not text.startswith(b"{") or _find_value_length(memoryview(text.rstrip()), 0) is not None:
            return False
    except UnreadableRecordError:
        return False
    try:
        parse_json(text)  # msgspec reports a lone surrogate near the end as truncation
    except UnreadableRecordError:
        return True
    return False


def _find_value_length(window: memoryview, line: int) -> int | None:
    """Return the length of the JSON value at the start of `window`, or None if it is incomplete."""
    try:
        _scan_json(window)
    except RecursionError:
        raise UnreadableRecordError(TOO_DEEP_MESSAGE, line) from None
    except msgspec.DecodeError as error:
        # msgspec has no call that stops after one value, but its error says where the next one starts.
        if not (match := _SYNTAX_ERROR.match(str(error))):
            return None
        description = match[1]
        offset = int(match[2])
        if description == "trailing characters":
            return offset - 1
        if offset >= len(window):
            return None
        raise UnreadableRecordError(
            f"not valid JSON: {description}", line + bytes(window[:offset]).count(b"\n")
        ) from None
    return len(window)


class JsonValueSplitter:
    """Reads JSON values and punctuation from `chunks`. `line` is the current line number."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.line = 1
        self._chunks = chunks
        self._buffer = b""
        self._offset = 0

    def peek_byte(self) -> bytes:
        """Skip whitespace and return the next byte without consuming it, or empty bytes at the end."""
        while not (match := _NOT_BLANK.search(self._buffer, self._offset)):
            self._advance_offset(len(self._buffer))
            if not self._fill_buffer():
                return b""
        self._advance_offset(match.start())
        return match[0]

    def skip_byte(self, expected: bytes) -> bool:
        """Consume the next non-whitespace byte if it is `expected`, and return whether it was."""
        if is_next := self.peek_byte() == expected:
            self._offset += 1
        return is_next

    def read_value(self) -> JsonRecord:
        """Consume and return the next JSON value. Raises `UnreadableRecordError` if it is invalid or too large."""
        self.peek_byte()
        while (length := _find_value_length(memoryview(self._buffer)[self._offset :], self.line)) is None:
            if len(self._buffer) - self._offset > MAX_RECORD_BYTES:
                raise UnreadableRecordError(TOO_LARGE_MESSAGE, self.line)
            if not self._fill_buffer():
                raise UnreadableRecordError("the file ends in the middle of this record", self.line)
        record = JsonRecord(self.line, self._buffer[self._offset : self._offset + length])
        self._advance_offset(self._offset + length)
        return record

    def _advance_offset(self, end: int) -> None:
        self.line += self._buffer.count(b"\n", self._offset, end)
        self._offset = end

    def _fill_buffer(self) -> bool:
        """Read more chunks, and return whether there were any. The buffer doubles, to limit rescans of a value."""
        buffers = [self._buffer[self._offset :]]
        added_bytes = 0
        requested_bytes = min(max(_READ_AHEAD_BYTES, len(buffers[0])), MAX_RECORD_BYTES - len(buffers[0]))
        while added_bytes <= requested_bytes and (chunk := next(self._chunks, None)) is not None:
            buffers.append(chunk)
            added_bytes += len(chunk)
        self._buffer = b"".join(buffers)
        self._offset = 0
        return added_bytes > 0

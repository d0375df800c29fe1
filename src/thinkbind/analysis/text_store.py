"""Keeps the text behind digests out of memory until a finding quotes it."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Protocol

from msgspec import Raw

from thinkbind.binding.history import TextSpan
from thinkbind.errors import ThinkbindError

_MAX_MEMORY_BYTES = 8 * 2**20
READ_BYTES = 2**14  # the records of a partition are close to each other
_WRITE_BYTES = 2**16  # a buffer of this size stays in the processor's cache


class TextReader(Protocol):
    """Reads what a `TextStore` has stored."""

    def read_bytes(self, text_span: TextSpan) -> bytes:
        """Return the text at `text_span`, or empty bytes if it is not available."""


class SpooledTextStore:
    """An append-only store. Past `max_memory_bytes`, it moves its content to the file that `open_file` returns.

    The file must be unbuffered. By default it has no name, so no other process can open it. The offsets of the spans
    start at `first_offset`.
    """

    def __init__(
        self,
        first_offset: int = 0,
        max_memory_bytes: float = _MAX_MEMORY_BYTES,
        open_file: Callable[[], IO[bytes]] = lambda: tempfile.TemporaryFile(buffering=0),  # noqa: SIM115
    ) -> None:
        self.buffer = bytearray()  # the content that is not in the file
        self._buffer_offset = first_offset
        self._first_offset = first_offset
        self._max_memory_bytes = max_memory_bytes
        self._open_file = open_file
        self._file: IO[bytes] | None = None
        self._read_buffer = b""  # the part of the file that was read last
        self._read_offset = 0
        self._lock = threading.Lock()  # a report may be built while a server thread stores text

    def put(self, text: Raw | bytes, key: bytes = b"") -> TextSpan:
        """Store `text` and return its span. Raises `ThinkbindError` if the temporary file cannot be written."""
        with self._lock:
            offset = self._buffer_offset + len(self.buffer)
            self.buffer += text
        if len(self.buffer) > (_WRITE_BYTES if self._file else self._max_memory_bytes):
            self.flush()
        return offset, len(text), key

    def flush(self) -> None:
        """Move the content of `buffer` to the file. Raises `ThinkbindError` if that cannot be written."""
        with self._lock:
            try:
                if self._file is None:
                    self._file = self._open_file()
                    weakref.finalize(self, self._file.close)
                self._file.seek(self._buffer_offset - self._first_offset)
                written_bytes = 0
                while written_bytes < len(self.buffer):
                    written_bytes += self._file.write(memoryview(self.buffer)[written_bytes:])
            except OSError as error:
                raise build_write_error(error) from None
            self._buffer_offset += written_bytes
            self.buffer = bytearray()

    def read_bytes(self, text_span: TextSpan) -> bytes:
        """Return the text at `text_span`."""
        offset, size_bytes, _ = text_span
        with self._lock:
            if (start := offset - self._buffer_offset) >= 0:
                return bytes(self.buffer[start : start + size_bytes])
            if not 0 <= (start := offset - self._read_offset) <= len(self._read_buffer) - size_bytes:
                assert self._file
                self._file.seek(offset - self._first_offset)
                if size_bytes > READ_BYTES:
                    return self._file.read(size_bytes)
                self._read_buffer = self._file.read(READ_BYTES)
                self._read_offset = offset
                start = 0
            return self._read_buffer[start : start + size_bytes]


def build_write_error(error: OSError) -> ThinkbindError:
    """Return the error for a temporary file that cannot be written."""
    return ThinkbindError(
        f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to change it"
    )

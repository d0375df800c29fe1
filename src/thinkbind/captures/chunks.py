"""Helpers for a byte stream that is an iterator of chunks."""

import io
from collections.abc import Iterator
from typing import Any

from thinkbind.captures.records import UnreadableRecordError

CHUNK_BYTES = 2**18  # fits in the CPU cache


def peek_chunks(chunks: Iterator[bytes], size_bytes: int) -> tuple[bytes, Iterator[bytes]]:
    """Return at least the first `size_bytes` of `chunks`, or all if there are fewer, and an iterator of the rest.

    An `UnreadableRecordError` is deferred to that iterator, so that the bytes before it are still read.
    """
    head = b""
    try:
        while len(head) < size_bytes and (chunk := next(chunks, None)) is not None:
            head += chunk
    except UnreadableRecordError as error:
        return head, raise_on_iteration(error)
    return head, chunks


def raise_on_iteration(error: UnreadableRecordError) -> Iterator[bytes]:
    """Return an iterator that raises `error` instead of yielding a chunk."""
    yield from ()
    raise error


def open_chunks(chunks: Iterator[bytes]) -> io.BufferedReader:
    """Return a binary file that reads `chunks`. It is not seekable."""
    return io.BufferedReader(_ChunkStream(chunks))


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._chunks, b""))
        size_bytes = min(len(buffer), len(self._unread))
        buffer[:size_bytes] = self._unread[:size_bytes]
        self._unread = self._unread[size_bytes:]
        return size_bytes

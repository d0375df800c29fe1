"""Copies a response's body while the caller reads it, without delaying any chunk."""

import re
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from thinkbind.protocol.body import DECODE_ERRORS, Json
from thinkbind.protocol.dialects import detect_stream_dialect

_LAST_EVENT = re.compile(rb"\nevent: ?message_stop")
_decode_object = msgspec.json.Decoder(Json).decode
_OVERLAP_BYTES = 32  # the last event's name may be split between two chunks


def decode_response_body(data: bytes) -> Json | None:
    """Return the message or the error in the response body `data`. A truncated stream gives its complete blocks."""
    if dialect := detect_stream_dialect(data):
        return dialect.decode_stream(data)
    with suppress(*DECODE_ERRORS):
        return _decode_object(data)
    return None


class BodyCollector:
    """Buffers chunks, and calls `on_body` at the `message_stop` event or at the end of the body."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self._on_body: Callable[[bytes], None] | None = on_body
        self._buffer = bytearray()

    def get_partial_body(self) -> bytes:
        """Return the bytes that have arrived, or empty bytes after `on_body` has returned."""
        return bytes(self._buffer)

    def add_chunk(self, chunk: bytes) -> bytes:
        """Append `chunk` to the buffer, and return it."""
        if self._on_body:
            self._buffer += chunk
            # A caller may stop reading at the last event, or send the next request while handling that event.
            if _LAST_EVENT.search(self._buffer, max(0, len(self._buffer) - len(chunk) - _OVERLAP_BYTES)):
                self.flush_body()
        return chunk

    def flush_body(self) -> None:
        """Call `on_body`, unless it has been called."""
        on_body = self._on_body
        self._on_body = None
        if on_body:
            on_body(bytes(self._buffer))
            self._buffer.clear()


def tee_response_body(
    response: Any, on_body: Callable[[bytes], None], on_close: Callable[[], object] = lambda: None
) -> BodyCollector:
    """Call `on_body` once with the whole body of an `httpx2.Response`, or never if the caller stops reading early.

    `on_close` is called once if the response is closed or garbage-collected before that. The garbage collector may
    call it at any point in any thread, so it must not acquire a lock. No callback may refer to `response`.
    """
    if response.is_closed:
        on_body(response.content)
        return BodyCollector(on_body)
    finalizer = weakref.finalize(response, on_close)
    response_reference = weakref.ref(response)
    # Every way to read a response uses one of the first two methods, and both yield decompressed bytes.
    iter_chunks = response.iter_bytes
    aiter_chunks = response.aiter_bytes
    close_response = response.close
    aclose_response = response.aclose

    def deliver_body(data: bytes) -> None:
        finalizer.detach()
        _remove_wrappers(response_reference())
        on_body(data)

    collector = BodyCollector(deliver_body)

    def iter_bytes(chunk_size: int | None = None) -> Iterator[bytes]:
        yield from map(collector.add_chunk, iter_chunks(chunk_size))
        collector.flush_body()

    async def aiter_bytes(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        async for chunk in aiter_chunks(chunk_size):
            yield collector.add_chunk(chunk)
        collector.flush_body()

    def close() -> None:
        finalizer()
        _remove_wrappers(response)
        close_response()

    async def aclose() -> None:
        finalizer()
        _remove_wrappers(response)
        await aclose_response()

    vars(response).update(iter_bytes=iter_bytes, aiter_bytes=aiter_bytes, close=close, aclose=aclose)
    return collector


def _remove_wrappers(response: Any) -> None:
    """Break the wrappers' reference cycle with `response`, which would keep the request's body until a GC run."""
    for name in ("iter_bytes", "aiter_bytes", "close", "aclose"):
        vars(response).pop(name, None)

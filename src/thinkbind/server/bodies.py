"""Wrappers of ASGI's `receive` that decompress a request body, and that bound the memory of all buffered bodies."""

import asyncio
import zlib
from collections.abc import Mapping

from thinkbind.protocol.errors import ApiError
from thinkbind.server.http import Message, Receive, read_chunk

DEFAULT_MAX_BUFFERED_BYTES = 128 * 2**20
_SMALL_BODY_BYTES = 2**20
_LARGE_BODY_SHARE = 0.75  # of the budget; the rest is reserved, so that large uploads cannot starve small requests
_INFLATE_STEP_BYTES = 2**20
_ZLIB_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_GZIP_OR_ZLIB_WBITS = zlib.MAX_WBITS | 32


class BufferBudget:
    """Bounds the total size of the request bodies in memory to `max_bytes`, plus the largest body.

    The largest is exempt, so that a request of any permitted size can be served, and one of several concurrent uploads
    always completes. Bytes count when they arrive, so a client cannot reserve memory with `Content-Length` alone.
    """

    def __init__(self, max_bytes: int = DEFAULT_MAX_BUFFERED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._total_bytes = 0
        self._sizes: dict[str, int] = {}  # by request id

    def meter_body(self, request_id: str, receive: Receive) -> Receive:
        """Return a `receive` that counts the body until `release_body`, and raises `ApiError` (529) past the bound."""

        async def receive_metered() -> Message:
            message = await receive()
            self._add_bytes(request_id, len(message.get("body", b"")))
            return message

        return receive_metered

    def release_body(self, request_id: str) -> None:
        """Stop counting the body of `request_id`."""
        self._total_bytes -= self._sizes.pop(request_id, 0)

    def _add_bytes(self, request_id: str, byte_count: int) -> None:
        size_bytes = self._sizes[request_id] = self._sizes.get(request_id, 0) + byte_count
        self._total_bytes += byte_count
        limit = self._max_bytes if size_bytes <= _SMALL_BODY_BYTES else self._max_bytes * _LARGE_BODY_SHARE
        if self._total_bytes > limit and self._total_bytes - max(self._sizes.values()) > limit:
            self.release_body(request_id)
            message = f"Overloaded: concurrent request bodies exceed the server's buffer of {self._max_bytes >> 20} MB"
            raise ApiError(message, 529, headers={b"retry-after": b"1"})


def decode_body(receive: Receive, headers: Mapping[bytes, bytes]) -> Receive:
    """Return a `receive` that undoes the request's `Content-Encoding`. Raises `ApiError` (415) if it is unsupported."""
    encoding = headers.get(b"content-encoding", b"").strip().lower()
    if encoding in (b"", b"identity"):
        return receive
    if encoding not in _ZLIB_ENCODINGS:
        message = "content-encoding: only gzip and deflate are supported"
        raise ApiError(message, 415, headers={b"accept-encoding": b"gzip, deflate"})
    return _InflatingReceiver(receive, encoding.decode())


class _InflatingReceiver:
    """A `receive` that returns at most `_INFLATE_STEP_BYTES` at a time, so that its caller can limit the total."""

    def __init__(self, receive: Receive, encoding: str) -> None:
        self._receive = receive
        self._error_prefix = f"The request body is not valid {encoding} data"
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
        self._input = b""
        self._has_more_input = True

    async def __call__(self) -> Message:
        if self._input or not self._has_more_input:
            await asyncio.sleep(0)  # one chunk can expand a thousandfold, and other requests must not wait for that
        else:
            self._input, self._has_more_input = await read_chunk(self._receive)
        output = self._inflate_step()
        is_drained = not (output or self._input or self._has_more_input)
        if is_drained and not self._inflater.eof:
            raise ApiError(f"{self._error_prefix}: it is truncated")
        return {"type": "http.request", "body": output, "more_body": not is_drained}

    def _inflate_step(self) -> bytes:
        if self._inflater.eof and self._input:  # gzip data may have several members
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
        try:
            output = self._inflater.decompress(self._input, _INFLATE_STEP_BYTES)
        except zlib.error as error:
            raise ApiError(f"{self._error_prefix}: {error}") from None
        self._input = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
        return output

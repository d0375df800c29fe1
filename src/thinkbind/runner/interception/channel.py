"""HTTP/1.1 connections over anyio streams, and the relaying of messages and bytes between two of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import anyio
import h11
from anyio.abc import ByteStream

from thinkbind.server.http_protocol import MAX_HEADER_BYTES

# `OSError` includes TLS errors and timeouts.
CONNECTION_ERRORS = (
    OSError,
    anyio.EndOfStream,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
    h11.ProtocolError,
)


class Origin(NamedTuple):
    """The scheme, the normalized host and the port of a server."""

    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        """`host:port`, with an IPv6 address in brackets."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class PrefixedStream(ByteStream):
    """A stream that returns `prefix`, which has already been read from `stream`, before the rest of `stream`."""

    def __init__(self, prefix: bytes, stream: ByteStream) -> None:
        self._prefix = prefix
        self._stream = stream

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Return the next bytes."""
        data = self._prefix[:max_bytes]
        self._prefix = self._prefix[max_bytes:]
        return data or await self._stream.receive(max_bytes)

    async def send(self, item: bytes) -> None:
        """Send `item`."""
        await self._stream.send(item)

    async def send_eof(self) -> None:
        """Close the write side."""
        await self._stream.send_eof()

    async def aclose(self) -> None:
        """Close the stream."""
        await self._stream.aclose()


class HttpChannel:
    """One side of an HTTP/1.1 connection. `role` is `h11.CLIENT` or `h11.SERVER`."""

    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.state = h11.Connection(role, MAX_HEADER_BYTES)
        self._stream = stream

    async def receive_event(self) -> object:
        """Return the peer's next h11 event."""
        while (event := self.state.next_event()) is h11.NEED_DATA:
            await self.buffer_input()
        return event

    async def buffer_input(self) -> bool:
        """Wait for input and store it for `receive_event`. Returns False at the end of the input."""
        try:
            data = await self._stream.receive()
        except anyio.EndOfStream:
            data = b""
        self.state.receive_data(data)
        return bool(data)

    async def send_events(self, *events: h11.Event) -> None:
        """Send `events` in one write."""
        if data := b"".join(self.state.send(event) or b"" for event in events):
            await self._stream.send(data)

    def detach_stream(self) -> ByteStream:
        """Return the connection as a byte stream, after a successful CONNECT or upgrade."""
        return PrefixedStream(self.state.trailing_data[0], self._stream)


async def relay_bytes(first: ByteStream, second: ByteStream) -> None:
    """Copy bytes in both directions, until both have ended or one fails."""

    async def copy_bytes(source: ByteStream, destination: ByteStream) -> None:
        try:
            async for data in source:
                await destination.send(data)
            await destination.send_eof()
        except (*CONNECTION_ERRORS, NotImplementedError):  # a TLS stream cannot be half-closed
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(copy_bytes, first, second)
        tasks.start_soon(copy_bytes, second, first)


async def relay_exchange(client: HttpChannel, server: HttpChannel, request_events: Sequence[h11.Event]) -> None:
    """Send `request_events` and the rest of the client's request to `server`, and stream the response to `client`.

    It returns early if either connection fails. The state of `client` tells how much of the response was sent.
    """

    async def relay_request() -> None:
        with suppress(*CONNECTION_ERRORS):
            while client.state.their_state is h11.SEND_BODY:
                event = await client.receive_event()
                assert isinstance(event, h11.Event)
                with suppress(*CONNECTION_ERRORS):  # a server may respond and close before the body ends
                    await server.send_events(event)
            # Wait for a disconnect, so that the server stops generating. Pipelined input stays in the buffer.
            while await client.buffer_input():
                if len(client.state.trailing_data[0]) > MAX_HEADER_BYTES:
                    return
        tasks.cancel_scope.cancel()

    with suppress(*CONNECTION_ERRORS):
        await server.send_events(*request_events)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(relay_request)
        with suppress(*CONNECTION_ERRORS):
            await _relay_response(client, server)
        tasks.cancel_scope.cancel()
    if client.state.our_state is h11.SWITCHED_PROTOCOL:
        await relay_bytes(client.detach_stream(), server.detach_stream())


async def _relay_response(client: HttpChannel, server: HttpChannel) -> None:
    while client.state.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
        event = await server.receive_event()
        if isinstance(event, h11.Response | h11.InformationalResponse):  # h11 sends only HTTP/1.1
            event = type(event)(status_code=event.status_code, headers=event.headers, reason=event.reason)
        assert isinstance(event, h11.Event)
        await client.send_events(event)

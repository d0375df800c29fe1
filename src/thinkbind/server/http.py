"""ASGI types and helpers that the server, the proxy and the audit share."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractAsyncContextManager, contextmanager
from io import BytesIO
from typing import Any, TypeAlias

import msgspec

from thinkbind.protocol import betas
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
Application: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers: TypeAlias = list[tuple[bytes, bytes]]  # lowercase names

# The key in `scope["state"]` of the request's `http_protocol.ClientTransport`.
TRANSPORT_STATE_KEY = "client_transport"

_encode_json = msgspec.json.Encoder().encode


class ClientDisconnectedError(Exception):
    """The client closed its connection before the response was complete."""


def index_headers(header_list: Headers) -> dict[bytes, bytes]:
    """Return the last value of each header. Repeated `anthropic-beta` headers are joined with commas."""
    headers = dict(header_list)
    if len(headers) < len(header_list) and b"anthropic-beta" in headers:
        headers[b"anthropic-beta"] = b",".join(value for name, value in header_list if name == b"anthropic-beta")
    return headers


def parse_beta_header(headers: Mapping[bytes, bytes]) -> frozenset[str]:
    """Return the values of the `anthropic-beta` header."""
    return betas.parse_betas(headers.get(b"anthropic-beta", b"").decode("latin-1"))


def build_too_large_error(max_bytes: int) -> ApiError:
    """Return the 413 error for a request body that exceeds `max_bytes`."""
    return ApiError(f"Request exceeds the maximum allowed size of {max_bytes >> 20} MB", 413)


async def read_chunk(receive: Receive) -> tuple[bytes, bool]:
    """Return the next bytes of the request body, and whether more follow. Raises `ClientDisconnectedError`."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnectedError
    return message.get("body", b""), message.get("more_body", False)


async def read_body(receive: Receive, headers: Mapping[bytes, bytes], max_bytes: int) -> bytes:
    """Return the whole request body. Raises `ClientDisconnectedError`, or `ApiError` if it exceeds `max_bytes`."""
    if int(headers.get(b"content-length", 0)) > max_bytes:
        raise build_too_large_error(max_bytes)
    buffer = BytesIO()  # unlike joining a list of chunks, `getvalue` makes no second copy
    has_more = True
    while has_more:
        chunk, has_more = await read_chunk(receive)
        if buffer.tell() + len(chunk) > max_bytes:
            raise build_too_large_error(max_bytes)
        buffer.write(chunk)
    return buffer.getvalue()


async def start_response(send: Send, status: int, headers: Headers) -> None:
    """Send the status and the headers of a response."""
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def send_chunk(send: Send, chunk: bytes, is_last: bool) -> None:
    """Send part of a response body. This waits while the client's write buffer is full."""
    await send({"type": "http.response.body", "body": chunk, "more_body": not is_last})


def encode_json_response(document: object, request_id: str) -> tuple[Headers, bytes]:
    """Return the headers and the body of a JSON response."""
    body = _encode_json(document)
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        (b"request-id", request_id.encode()),
    ]
    return headers, body


def build_stream_headers(content_type: bytes, request_id: str) -> Headers:
    """Return the headers of a streamed response."""
    return [(b"content-type", content_type), (b"cache-control", b"no-cache"), (b"request-id", request_id.encode())]


def merge_headers(headers: Headers, overrides: Mapping[bytes, bytes]) -> Headers:
    """Return `headers` with `overrides` added. Each replaces any header with the same name."""
    return [header for header in headers if header[0] not in overrides] + list(overrides.items())


async def send_json(
    send: Send, status: int, document: object, request_id: str, extra_headers: Mapping[bytes, bytes] | None = None
) -> None:
    """Send a complete JSON response."""
    headers, body = encode_json_response(document, request_id)
    await start_response(send, status, merge_headers(headers, extra_headers) if extra_headers else headers)
    await send_chunk(send, body, is_last=True)


async def send_error(send: Send, error: ApiError) -> None:
    """Send `error` in the Claude API's format, with a new request id."""
    request_id = generate_id("req")
    await send_json(send, error.status, error.build_envelope(request_id), request_id)


async def run_lifespan(lifespan: AbstractAsyncContextManager[None], receive: Receive, send: Send) -> None:
    """Serve an ASGI `lifespan` scope: enter `lifespan` at startup, and exit it at shutdown."""
    await receive()
    async with lifespan:
        await send({"type": "lifespan.startup.complete"})
        await receive()
    await send({"type": "lifespan.shutdown.complete"})


@contextmanager
def cancel_on_disconnect(scope: Scope) -> Iterator[None]:
    """Cancel the block, and raise `ClientDisconnectedError`, when the request's connection closes.

    ASGI's `http.disconnect` message would need a second task for each request, and uvicorn does not deliver it to a
    request that has a pipelined request behind it.
    """
    closed: asyncio.Future[None] = scope["state"][TRANSPORT_STATE_KEY].closed
    task = asyncio.current_task()
    assert task

    is_inside_block = True

    def cancel_task(_: object) -> None:
        if is_inside_block:  # a callback that is already scheduled cannot be removed
            task.cancel()

    closed.add_done_callback(cancel_task)
    try:
        yield
    except asyncio.CancelledError:
        if not closed.done():
            raise
        if sys.version_info >= (3, 11):
            task.uncancel()
        raise ClientDisconnectedError from None
    finally:
        is_inside_block = False
        closed.remove_done_callback(cancel_task)


async def close_connection(scope: Scope) -> None:
    """Close the request's connection in the middle of a response, so that the client sees that it is truncated."""
    transport = scope["state"][TRANSPORT_STATE_KEY]
    transport.close()
    await asyncio.shield(transport.closed)  # uvicorn logs an error if the application returns earlier

"""The HTTP client for model servers."""

import asyncio
from collections.abc import AsyncGenerator
from functools import cached_property

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from thinkbind.backends.openai import errors
from thinkbind.backends.openai.config import ModelConfig
from thinkbind.protocol import sse
from thinkbind.protocol.body import Json

NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, asyncio.TimeoutError, OSError)
MAX_STREAM_BYTES = 256 * 2**20


class ModelServerClient:
    """Sends requests to model servers. It uses no proxy, follows no redirects and forwards no client headers."""

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # llama.cpp may close a keep-alive connection just as the next request is sent, so do not reuse any.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()
        )

    async def send_request(self, config: ModelConfig, url: str, body: Json | None) -> aiohttp.ClientResponse:
        """POST `body` to `url`, or GET it if there is no `body`, and return the response once its headers arrive."""
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if config.key_variable:
            headers["authorization"] = f"Bearer {config.key}"
        pending_response = self._session.request(
            "POST" if body else "GET",
            url,
            data=aiohttp.BytesPayload(msgspec.json.encode(body)) if body else None,
            headers=headers,
            allow_redirects=False,
        )
        return await asyncio.wait_for(pending_response, config.timeout)

    async def stream_completion(self, config: ModelConfig, body: Json) -> AsyncGenerator[list[bytes]]:
        """Request a chat completion, and yield batches of event payloads as they arrive. Raises `ApiError`.

        Closing the generator early closes the connection, which cancels the generation.
        """
        response = None
        try:
            async with await self.send_request(config, f"{config.url}/chat/completions", body) as response:
                if response.status != 200:
                    raise errors.translate_error_response(
                        config, response.status, await _read_chunk(response, config.timeout)
                    )
                buffer = bytearray()
                is_streamed = response.content_type != "application/json"
                while data := await _read_chunk(response, config.timeout):
                    if response.content.total_bytes > MAX_STREAM_BYTES:
                        raise errors.report_failure(config, f"sent more than {MAX_STREAM_BYTES >> 20} MB")
                    search_start = max(0, len(buffer) - 2)
                    buffer += data
                    end = max(buffer.rfind(b"\n\n", search_start), buffer.rfind(b"\n\r\n", search_start)) + 1
                    if end and is_streamed:
                        yield list(sse.iter_payloads(bytes(buffer[:end])))
                        del buffer[:end]
                if not is_streamed:  # treat a non-streaming JSON response as a single event
                    yield [bytes(buffer)]
        except asyncio.TimeoutError:
            raise errors.report_failure(config, f"sent no data for {config.timeout:g} seconds", 504) from None
        except NETWORK_ERRORS:
            raise errors.report_failure(
                config, errors.INCOMPLETE_REPLY_MESSAGE if response else "cannot be reached"
            ) from None

    async def close(self) -> None:
        """Close the HTTP session, if one was opened."""
        if "_session" in vars(self):
            await self._session.close()


async def _read_chunk(response: aiohttp.ClientResponse, timeout_seconds: float) -> bytes:
    """Return the next bytes of the body, or empty bytes at its end. Raises `asyncio.TimeoutError`.

    This sets its own timer, because aiohttp's read timeout never fires after a malformed HTTP chunk.
    """
    timer = asyncio.get_running_loop().call_later(
        timeout_seconds, response.content.set_exception, asyncio.TimeoutError()
    )
    try:
        return await response.content.readany()
    finally:
        timer.cancel()

"""Validates requests with very many blocks in a worker thread, so that the event loop can serve other requests.

The parser, the validator and their caches are not thread-safe, so each such request gets a new `RequestValidator`. That
also keeps its blocks out of the caches.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from thinkbind.backends.base import Transcript
from thinkbind.protocol.body import Fallback, Json
from thinkbind.protocol.errors import ApiError
from thinkbind.server.messages.request import IncomingRequest
from thinkbind.server.messages.validation import RequestValidator, ValidatedRequest

T = TypeVar("T")

# A container is a JSON object or array. Parsing takes about 5 µs and 500 bytes for each.
MAX_CONTAINERS = 1_000_000
_OFFLOAD_CONTAINERS = 50_000
_MIN_CONTAINER_BYTES = 3
_SAMPLE_STRIDES = (251, 257)  # two primes, because a body of equal-sized blocks can alias with one


class OffloadingValidator(RequestValidator):
    """A `RequestValidator` that delegates each large request to a result of `create_validator`, in a worker thread.

    The other arguments are those of `RequestValidator`.
    """

    def __init__(self, *arguments: Any, create_validator: Callable[[], RequestValidator]) -> None:
        super().__init__(*arguments)
        self._create_validator = create_validator
        self._executor = ThreadPoolExecutor(1, "thinkbind-validator")

    async def validate_request(self, incoming: IncomingRequest) -> ValidatedRequest:
        """Parse and validate `incoming`. Raises `ApiError` if it is rejected or exceeds `MAX_CONTAINERS`."""
        if not _is_large(incoming.raw_body):
            return await super().validate_request(incoming)
        return await self._run_in_thread(lambda validator: _validate_large_request(validator, incoming))

    async def validate_fallback(self, validated: ValidatedRequest, fallback: Fallback) -> ValidatedRequest:
        """Validate the request again with the model and the parameters of `fallback`."""
        if not _is_large(validated.expanded_body):
            return await super().validate_fallback(validated, fallback)
        return await self._run_in_thread(lambda validator: validator.validate_fallback(validated, fallback))

    async def validate_after_compaction(self, validated: ValidatedRequest, block: Json) -> ValidatedRequest:
        """Validate the request again with the reply's compaction `block` appended as an assistant message."""
        if not _is_large(validated.expanded_body):
            return await super().validate_after_compaction(validated, block)
        return await self._run_in_thread(lambda validator: validator.validate_after_compaction(validated, block))

    async def render_transcript(self, validated: ValidatedRequest) -> Transcript:
        """Return the transcript that the model reads, including the content of uploaded files."""
        if not _is_large(validated.expanded_body):
            return await super().render_transcript(validated)
        return await self._run_in_thread(lambda validator: validator.render_transcript(validated))

    async def _run_in_thread(self, operation: Callable[[RequestValidator], Awaitable[T]]) -> T:
        """Return the result of `operation` on a new validator in the worker thread, or raise its exception."""

        async def run_operation() -> T | ApiError:
            validator = self._create_validator()
            try:
                return await operation(validator)
            except ApiError as error:
                # Raised through the futures, it would form a reference cycle that keeps the parsed request in memory.
                error.__context__ = None
                return error.with_traceback(None)
            finally:
                await validator.sources.close()

        result = await asyncio.wrap_future(self._executor.submit(lambda: asyncio.run(run_operation())))
        try:
            if isinstance(result, ApiError):
                raise result
            return result
        finally:
            del result  # the traceback refers to this frame


async def _validate_large_request(validator: RequestValidator, incoming: IncomingRequest) -> ValidatedRequest:
    raw_body = incoming.raw_body
    if _estimate_containers(raw_body) > MAX_CONTAINERS // 2 and _count_containers(raw_body) > MAX_CONTAINERS:
        raise ApiError(f"The request body has more than {MAX_CONTAINERS:,} JSON objects and arrays", 413)
    return await validator.validate_request(incoming)


def _is_large(data: bytes) -> bool:
    return len(data) > _OFFLOAD_CONTAINERS * _MIN_CONTAINER_BYTES and _estimate_containers(data) > _OFFLOAD_CONTAINERS


def _estimate_containers(data: bytes) -> int:
    """Estimate `_count_containers(data)` from a sample. An exact count would take longer than a cached parse."""
    return max(_count_containers(data[::stride]) * stride for stride in _SAMPLE_STRIDES)


def _count_containers(data: bytes) -> int:
    """Return the number of opening braces and brackets in `data`, including those in strings."""
    return data.count(b"{") + data.count(b"[")

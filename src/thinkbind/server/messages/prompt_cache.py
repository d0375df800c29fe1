"""Simulates prompt-cache `usage`, to show what an edit costs. It does not make generation faster."""

import time
from typing import Protocol

from blake3 import blake3

from thinkbind.binding.history import ParsedRequest
from thinkbind.cache import Cache
from thinkbind.protocol.body import Json
from thinkbind.server.messages.context import ModelContext

_LOOKBACK_BLOCKS = 20
_MAX_BREAKPOINTS = 4
_TTL_SECONDS = {"5m": 300, "1h": 3600}


class PrefixStore(Protocol):
    """Stores the keys of cached prompt prefixes."""

    async def touch_prefixes(self, lookup_keys: list[bytes], ttl_by_key: dict[bytes, float]) -> set[bytes]:
        """Return the cached keys among `lookup_keys`, then store each key of `ttl_by_key` for its TTL in seconds."""


class InMemoryPrefixStore:
    """The `PrefixStore` of a single-process server."""

    def __init__(self) -> None:
        self._expiries = Cache[bytes, float](200_000)

    async def touch_prefixes(self, lookup_keys: list[bytes], ttl_by_key: dict[bytes, float]) -> set[bytes]:
        """Return the cached keys among `lookup_keys`, then store each key of `ttl_by_key` for its TTL in seconds."""
        now = time.monotonic()
        cached_keys = {key for key in lookup_keys if (self._expiries.get(key) or 0) > now}
        for key, seconds in ttl_by_key.items():
            self._expiries.put(key, max(now + seconds, self._expiries.get(key) or 0))
        return cached_keys


def build_uncached_usage(input_tokens: int) -> Json:
    """Return the `usage` of a request that neither reads nor writes the cache."""
    return {
        "input_tokens": input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": 0,
    }


def _list_segments(
    request: ParsedRequest, model_context: ModelContext, url_digests: dict[str, bytes]
) -> list[tuple[bytes, int, str]]:
    """Return the segments of the prompt in order, each as (digest, token count, `cache_control` TTL or "")."""
    body = request.body
    segments = [
        (tool.digest, tool.token_count, tool.cache_ttl) for tool in request.tools.tools.values() if not tool.deferred
    ]
    segments += [(block.digest, block.token_count, block.cache_ttl) for block in request.system.blocks]
    # A change to these parameters invalidates the cached messages, but not the tools or the system prompt.
    effort = body.output_config and body.output_config.effort
    segments.append((repr((effort, body.thinking and body.thinking.get("type"), body.tool_choice)).encode(), 0, ""))
    last_reference_index = 0
    for context_block in model_context.context_blocks:
        block = context_block.block
        digest = block.digest + b"-" * context_block.cleared
        if block.references or block.canonical_form:
            digest += b"".join(url_digests.get(target, b"") for _, target in block.references)
            last_reference_index = len(segments)
        segments.append((digest, context_block.token_count, block.cache_ttl))
    if last_reference_index:  # add the tokens of referenced documents and tools to this segment
        digest, tokens, ttl = segments[last_reference_index]
        segments[last_reference_index] = (
            digest,
            max(0, tokens + model_context.token_count - sum(segment[1] for segment in segments)),
            ttl,
        )
    return segments


async def compute_cache_usage(
    prefix_store: PrefixStore,
    scope: str,
    request: ParsedRequest,
    model_context: ModelContext,
    url_digests: dict[str, bytes],
) -> Json:
    """Return the input fields of `usage`, and store the prefixes at the request's cache breakpoints.

    `scope` identifies the account and the model, so that neither shares cache entries with another.
    """
    body = request.body
    segments = _list_segments(request, model_context, url_digests)
    ttl_by_index = {index: ttl for index, (_, _, ttl) in enumerate(segments) if ttl}
    if body.cache_control:
        ttl_by_index.setdefault(len(segments) - 1, str(body.cache_control.get("ttl")))
    breakpoints = sorted(ttl_by_index)[-_MAX_BREAKPOINTS:]

    candidate_indexes = {index for end in breakpoints for index in range(max(0, end - _LOOKBACK_BLOCKS), end + 1)}
    keys = {}  # by the index of the prefix's last segment
    prefix_tokens = {-1: 0}
    hasher = blake3(scope.encode())
    previous_index = -1
    for index in sorted(candidate_indexes):
        digests, token_counts, _ = zip(*segments[previous_index + 1 : index + 1], strict=True)
        keys[index] = hasher.update(b"".join(digests)).digest(16)
        prefix_tokens[index] = prefix_tokens[previous_index] + sum(token_counts)
        previous_index = index

    ttl_by_key = {
        keys[index]: float(_TTL_SECONDS.get(ttl_by_index[index], _TTL_SECONDS["5m"])) for index in breakpoints
    }
    cached_keys = await prefix_store.touch_prefixes(list(keys.values()), ttl_by_key)
    read_end = cached_end = max((index for index, key in keys.items() if key in cached_keys), default=-1)
    created_tokens = {"5m": 0, "1h": 0}
    for index in breakpoints:
        if index > cached_end:
            ttl = "1h" if ttl_by_index[index] == "1h" else "5m"
            created_tokens[ttl] += prefix_tokens[index] - prefix_tokens[cached_end]
            cached_end = index
    return {
        "input_tokens": max(0, model_context.token_count - prefix_tokens[cached_end]),
        "cache_creation_input_tokens": sum(created_tokens.values()),
        "cache_read_input_tokens": prefix_tokens[read_end],
        "cache_creation": {f"ephemeral_{ttl}_input_tokens": count for ttl, count in created_tokens.items()},
    }

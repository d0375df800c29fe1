"""Totals of the `usage` that replies report."""

from msgspec import Struct, structs

from thinkbind.protocol.body import Json

_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_SAMPLING_TYPES = ("message", "fallback_message")


class Usage(Struct, frozen=True):
    """A number of requests, and their total token counts under the API's names."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, structs.astuple(self), structs.astuple(other)))

    @property
    def total_tokens(self) -> int:
        """The sum of the four token counts."""
        return self.input_tokens + self.output_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens


def parse_usage(reply: Json) -> Usage:
    """Return the usage of the request that `reply` answers, including its compaction and fallback iterations."""
    return sum(map(_parse_token_counts, _list_iterations(reply)), Usage(requests=1))


def count_context_tokens(reply: Json) -> int:
    """Return the size of the conversation at the end of `reply`, or 0 if its `usage` does not tell."""
    iterations = [
        iteration for iteration in _list_iterations(reply) if iteration.get("type") in (None, *_SAMPLING_TYPES)
    ]
    return _parse_token_counts(iterations[-1]).total_tokens if iterations else 0


def _list_iterations(reply: Json) -> list[Json]:
    """Return `usage.iterations`, or `usage` itself as the only iteration. Malformed values are omitted."""
    usage = reply.get("usage")
    iterations = usage.get("iterations") if isinstance(usage, dict) else None
    candidates = iterations if iterations and isinstance(iterations, list) else [usage]
    return [iteration for iteration in candidates if isinstance(iteration, dict)]


def _parse_token_counts(iteration: Json) -> Usage:
    return Usage(**{name: count for name in _TOKEN_FIELDS if isinstance(count := iteration.get(name), int)})

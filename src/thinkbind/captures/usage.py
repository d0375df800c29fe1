"""Converts the token counts of other formats to the `usage` of a Messages response."""

from typing import Any

from thinkbind.captures.records import get_dict, get_field
from thinkbind.protocol.body import Json

# For each field of `usage`: its names in Converse, OpenAI, OpenTelemetry, LangChain, Langfuse and Inspect records.
_ALIASES = {
    "input_tokens": ("inputTokens", "prompt_tokens", "input"),
    "output_tokens": ("outputTokens", "completion_tokens", "output"),
    "cache_read_input_tokens": (
        "cacheReadInputTokens",
        "cache_read.input_tokens",
        "details.cache_read_input_tokens",
        "cache_read",
        "input_cache_read",
        "input_tokens_cache_read",
    ),
    "cache_creation_input_tokens": (
        "cacheWriteInputTokens",
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "details.cache_creation_input_tokens",
        "cache_creation",
        "input_cache_creation",
        "input_tokens_cache_write",
    ),
}


def convert_usage(counts: Any, includes_cache: bool = False) -> Json:
    """Return `counts` in the Messages form. With `includes_cache`, its input count includes the cached tokens."""
    counts = {**get_dict(get_field(counts, "input_token_details")), **get_dict(counts)}
    values = {name: get_field(counts, name, *aliases) for name, aliases in _ALIASES.items()}
    usage = {name: value for name, value in values.items() if type(value) is int}
    cached_count = usage.get("cache_read_input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
    if includes_cache and cached_count and usage.get("input_tokens", 0) >= cached_count:
        usage["input_tokens"] -= cached_count
    return usage

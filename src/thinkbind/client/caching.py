"""Sets the prompt-cache breakpoints of a request. `cache_control` is not part of the prefix, so none is an edit."""

import copy
from collections.abc import Iterator

from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PlatformName
from thinkbind.rewrite.directives import is_reminder

_MAX_BREAKPOINTS = 4
_DEFAULT_CACHE_CONTROL = {"type": "ephemeral"}
_AUTOMATIC_CACHING_PLATFORMS = ("anthropic", "foundry")  # known to accept the top-level `cache_control` parameter
_CACHEABLE_TYPES = ("text", "image", "document", "search_result", "tool_result")


def set_cache_breakpoints(arguments: Json, platform: PlatformName, use_default: bool) -> Json:
    """Return the SDK's `arguments` with a valid number of breakpoints.

    If they have none and `use_default` is set, one is added at the end of the history.
    """
    messages = arguments["messages"]
    message_count = sum(1 for message in messages for _ in _iter_breakpoints(message["content"]))
    prompt = [arguments, *arguments.get("tools", ()), *arguments.get("system", ())]
    prompt_count = sum(1 for _ in _iter_breakpoints(prompt))
    if excess_count := max(0, message_count + prompt_count - _MAX_BREAKPOINTS):
        return arguments | {"messages": _remove_oldest_breakpoints(messages, excess_count)}
    if message_count or prompt_count or not use_default or not messages:
        return arguments
    # The next request clears a reminder, so a cache entry that ends with one would never be read.
    if platform in _AUTOMATIC_CACHING_PLATFORMS and not is_reminder(messages[-1]):
        return arguments | {"cache_control": _DEFAULT_CACHE_CONTROL}
    return arguments | {"messages": _mark_last_user_block(messages)}


def _iter_breakpoints(blocks: list[Json]) -> Iterator[Json]:
    """Yield each of `blocks`, and of the blocks and definitions in them, that has `cache_control`."""
    for block in blocks:
        block_type = block.get("type")
        if block_type == "tool_result" and isinstance(block.get("content"), list):
            yield from _iter_breakpoints(block["content"])
        elif block_type == "tool_addition" and "definition" in block["tool"]:
            yield from _iter_breakpoints([block["tool"]["definition"]])
        if block.get("cache_control"):
            yield block


def _remove_oldest_breakpoints(messages: list[Json], count: int) -> list[Json]:
    """Return `messages` without their first `count` breakpoints, which accumulate in an append-only history."""
    copied = [copy.deepcopy(message) if any(_iter_breakpoints(message["content"])) else message for message in messages]
    for block in [block for message in copied for block in _iter_breakpoints(message["content"])][:count]:
        del block["cache_control"]
    return copied


def _mark_last_user_block(messages: list[Json]) -> list[Json]:
    """Return `messages` with a breakpoint on the last cacheable block that a user message ends with."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "user" and message["content"][-1]["type"] in _CACHEABLE_TYPES:
            *blocks, last_block = message["content"]
            content = [*blocks, last_block | {"cache_control": _DEFAULT_CACHE_CONTROL}]
            return [*messages[:index], message | {"content": content}, *messages[index + 1 :]]
    return messages

"""Finds and strips thinking blocks. A message's `content` may be a string or a list of blocks."""

from collections.abc import Container, Sequence
from typing import TypeAlias

from thinkbind.protocol.body import THINKING_TYPES, Json

BlockPosition: TypeAlias = tuple[int, int]  # the index of the message, and the index of the block in it


def get_signature(block: Json) -> str | None:
    """Return the signature of a thinking block, "" if it is unsigned, and None for any other block."""
    if block.get("type") not in THINKING_TYPES:
        return None
    return block.get("signature") or block.get("data") or ""


def find_thinking_blocks(messages: Sequence[Json], start: int = 0) -> dict[BlockPosition, str]:
    """Return the position and the signature of each thinking block in `messages[start:]`, in order."""
    return {
        (message_index, block_index): signature
        for message_index, message in enumerate(messages[start:], start)
        for block_index, block in enumerate(_get_blocks(message))
        if (signature := get_signature(block)) is not None
    }


def find_trailing_thinking(messages: Sequence[Json]) -> BlockPosition | None:
    """Return the position of the first run of thinking that ends a reply, which the API refuses, or None."""
    for message_index, message in enumerate(messages):
        blocks = _get_blocks(message)
        if not blocks or blocks[-1].get("type") not in THINKING_TYPES:
            continue
        if any(following["role"] == "assistant" for following in messages[message_index + 1 : message_index + 2]):
            continue  # the API merges the two messages
        run_start = len(blocks)
        while run_start and blocks[run_start - 1].get("type") in THINKING_TYPES:
            run_start -= 1
        return message_index, run_start
    return None


def strip_thinking(messages: Sequence[Json], positions: Container[BlockPosition]) -> list[Json]:
    """Return `messages` without the blocks at `positions`. Messages left empty are omitted; none is mutated."""
    stripped = []
    for message_index, message in enumerate(messages):
        blocks = _get_blocks(message)
        kept = [block for index, block in enumerate(blocks) if (message_index, index) not in positions]
        if len(kept) == len(blocks):
            stripped.append(message)
        elif kept:
            stripped.append({**message, "content": kept})
    return stripped


def _get_blocks(message: Json) -> Sequence[Json]:
    content = message.get("content")
    return () if content is None or isinstance(content, str) else content

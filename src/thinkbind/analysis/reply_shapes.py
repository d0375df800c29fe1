"""Detects the features of a reply that clients tend to damage when they send it back."""

from typing import Any

from thinkbind.protocol.body import THINKING_TYPES, Json


def list_coverage_features(content: list[Json]) -> tuple[str, ...]:
    """Return the names of the `Coverage` items that a reply's `content` has."""
    shapes = set()
    previous_type = ""
    call_count = 0
    for block in content:
        block_type = block["type"]
        if block_type in THINKING_TYPES:
            if block_type == "redacted_thinking":
                shapes.add(block_type)
            if previous_type and previous_type not in THINKING_TYPES:
                shapes.add("interleaved_thinking")
        elif block_type == "text":
            if previous_type == "text":
                shapes.add("neighbouring_texts")
            if not str(block.get("text")).isascii():
                shapes.add("non_ascii_text")
        elif block_type == "tool_use":
            call_count += 1
            if call_count == 2:
                shapes.add("parallel_calls")
            if _contains_float(block.get("input")):
                shapes.add("floats")
        elif block_type == "compaction":
            shapes.add(block_type)
            continue
        previous_type = block_type
    return tuple(sorted(shapes)) if shapes else ()


def _contains_float(value: Any) -> bool:
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list):
            stack += value
        elif isinstance(value, float):
            return True
    return False

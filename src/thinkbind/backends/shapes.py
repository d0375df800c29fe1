"""Reply shapes. A *shape* is a reply's sequence of block types, separated by commas."""

from functools import lru_cache
from typing import cast, get_args

from thinkbind.backends.base import BlockKind
from thinkbind.backends.script import ScriptedBlock
from thinkbind.protocol.body import ToolChoice
from thinkbind.protocol.errors import ApiError

TOOL_SHAPES = (
    "thinking,tool_use",
    "thinking,tool_use,thinking,tool_use",
    "thinking,redacted_thinking,text,tool_use,tool_use",
    "thinking,text,text,thinking,tool_use",
)
CLOSING_SHAPES = ("thinking,text", "thinking,redacted_thinking,text", "thinking,text,text,thinking,text")
_MAX_SHAPE_BLOCKS = 100


@lru_cache(maxsize=64)
def parse_shape(shape: str) -> tuple[tuple[ScriptedBlock, ...], bool]:
    """Return the blocks of `shape` up to any `refusal`, and whether it has one. Raises `ApiError` if it is invalid."""
    kinds = [kind.strip() for kind in shape.lower().split(",")]
    choices = (*get_args(BlockKind), "refusal")
    if not set(kinds) <= set(choices) or len(kinds) > _MAX_SHAPE_BLOCKS:
        raise ApiError(
            f"thinkbind-shape: expected at most {_MAX_SHAPE_BLOCKS} comma-separated values from {', '.join(choices)}"
        )
    is_refusal = "refusal" in kinds
    kinds = kinds[: kinds.index("refusal")] if is_refusal else kinds
    return tuple(ScriptedBlock(cast(BlockKind, kind)) for kind in kinds), is_refusal


def allows_parallel_calls(choice: ToolChoice | None) -> bool:
    """Return whether a reply to a request with the `tool_choice` `choice` may hold several tool calls."""
    return not (choice and (choice.disable_parallel_tool_use or choice.type == "tool"))


def build_round_blocks(shape: str, choice: ToolChoice | None) -> tuple[ScriptedBlock, ...]:
    """Return the blocks of `shape`, which end with its first call if `choice` allows only one."""
    blocks = parse_shape(shape)[0]
    return blocks if allows_parallel_calls(choice) else blocks[: [block.type for block in blocks].index("tool_use") + 1]

"""Context editing (`context_management.edits`). It runs after validation, and changes only what the model reads."""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from thinkbind.binding.digests import estimate_tokens
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.models import Model
from thinkbind.protocol import betas
from thinkbind.protocol.body import THINKING_TYPES, Json, build_decode_error
from thinkbind.protocol.errors import ApiError, build_missing_beta_error

CLEARED_RESULT = "[This tool result was cleared to save context.]"
_CLEARED_TOKENS = estimate_tokens(len(CLEARED_RESULT))
_MIN_COMPACTION_TRIGGER = 50_000


class ContextBlock(NamedTuple):
    """A block that the model reads."""

    node: MessageNode
    block: Block
    cleared: bool = False  # the tool result or tool input is replaced by a placeholder

    @property
    def token_count(self) -> int:
        """The estimated token count of the block, or of its placeholder if it is cleared."""
        return min(self.block.token_count, _CLEARED_TOKENS) if self.cleared else self.block.token_count


class _Quantity(Struct, frozen=True):
    type: Literal["input_tokens", "tool_uses"]
    value: Annotated[int, Meta(ge=0)]


class _TurnCount(Struct, frozen=True, tag="thinking_turns"):
    value: Annotated[int, Meta(ge=1)]


class _AllTurns(Struct, tag="all"):
    pass


class ClearThinkingEdit(Struct, tag="clear_thinking_20251015"):
    """Removes the thinking blocks of all but the last `keep` turns that have any."""

    keep: _TurnCount | _AllTurns | Literal["all"] = _TurnCount(1)

    def apply_edit(
        self, context_blocks: list[ContextBlock], token_count: int
    ) -> tuple[list[ContextBlock], Json | None]:
        """Return the edited blocks, and the entry for `applied_edits` or None if nothing was cleared."""
        turn = 0
        block_turns = []  # the turn of each thinking block, and None for other blocks
        for node, block, _ in context_blocks:
            # A user message with a tool result continues the current turn.
            turn += node.message.role == "user" and all(
                sibling.kind != "tool_result" for sibling in node.message.blocks
            )
            block_turns.append(turn if block.kind in THINKING_TYPES else None)
        thinking_turns = sorted({turn for turn in block_turns if turn is not None})
        cleared = set(thinking_turns[: -self.keep.value]) if isinstance(self.keep, _TurnCount) else set()
        edited = [
            context_block
            for context_block, turn in zip(context_blocks, block_turns, strict=True)
            if turn not in cleared
        ]
        return edited, _build_applied_edit(
            self, context_blocks, edited, cleared_thinking_turns=len(cleared)
        ) if cleared else None


class ClearToolUsesEdit(Struct, tag="clear_tool_uses_20250919"):
    """Clears the results of all but the last `keep` tool uses, once the request exceeds `trigger`."""

    trigger: _Quantity = _Quantity("input_tokens", 100_000)
    keep: _Quantity = _Quantity("tool_uses", 3)
    clear_at_least: _Quantity | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None

    def apply_edit(
        self, context_blocks: list[ContextBlock], token_count: int
    ) -> tuple[list[ContextBlock], Json | None]:
        """Return the edited blocks, and the entry for `applied_edits` or None if nothing was cleared."""
        tool_uses = [context_block.block for context_block in context_blocks if context_block.block.kind == "tool_use"]
        if (token_count if self.trigger.type == "input_tokens" else len(tool_uses)) <= self.trigger.value:
            return context_blocks, None
        clearable = [tool_use for tool_use in tool_uses if tool_use.tool_name not in (self.exclude_tools or ())]
        cleared_ids = {tool_use.call_id for tool_use in clearable[: max(0, len(clearable) - self.keep.value)]}
        edited = [
            context_block._replace(cleared=True)
            if context_block.block.call_id in cleared_ids and self._should_clear(context_block.block)
            else context_block
            for context_block in context_blocks
        ]
        applied = _build_applied_edit(self, context_blocks, edited, cleared_tool_uses=len(cleared_ids))
        if not cleared_ids or (self.clear_at_least and applied["cleared_input_tokens"] < self.clear_at_least.value):
            return context_blocks, None
        return edited, applied

    def _should_clear(self, block: Block) -> bool:
        inputs = self.clear_tool_inputs
        return block.kind == "tool_result" or (block.tool_name in inputs if isinstance(inputs, list) else bool(inputs))


class CompactEdit(Struct, tag="compact_20260112"):
    """Requests a compaction block at the start of the reply if the input exceeds `threshold`."""

    trigger: _Quantity | None = None
    pause_after_compaction: bool = False
    instructions: str | None = None

    @property
    def threshold(self) -> int:
        """The input token count above which the conversation is compacted."""
        return self.trigger.value if self.trigger else 150_000


ContextEdit = ClearThinkingEdit | ClearToolUsesEdit | CompactEdit
_EDIT_TYPES: dict[object, type[ContextEdit]] = {
    edit_type.__struct_config__.tag: edit_type for edit_type in (ClearThinkingEdit, ClearToolUsesEdit, CompactEdit)
}


def _build_applied_edit(
    edit: ContextEdit, before: list[ContextBlock], after: list[ContextBlock], **counts: int
) -> Json:
    cleared_token_count = sum(context_block.token_count for context_block in before) - sum(
        context_block.token_count for context_block in after
    )
    return {"type": edit.__struct_config__.tag, **counts, "cleared_input_tokens": cleared_token_count}


def parse_edits(config: Json, model: Model, request_betas: frozenset[str]) -> list[ContextEdit]:
    """Return the edits in the `context_management` object `config`. Edits of an unknown type are ignored.

    Raises `ApiError` if an edit is malformed, lacks its beta, or is not supported by `model`.
    """
    edits: list[ContextEdit] = []
    path = "context_management.edits"
    try:
        for index, raw_edit in enumerate(msgspec.convert(config.get("edits") or [], list[Json])):
            path = f"context_management.edits.{index}"
            if edit_type := _EDIT_TYPES.get(str(raw_edit.get("type"))):
                edits.append(msgspec.convert(raw_edit, edit_type))
                _check_edit(edits[-1], path, index, model, request_betas)
    except msgspec.ValidationError as error:
        raise build_decode_error(error, path) from None
    return edits


def _check_edit(edit: ContextEdit, path: str, index: int, model: Model, request_betas: frozenset[str]) -> None:
    beta = betas.THRESHOLD_COMPACTION if isinstance(edit, CompactEdit) else betas.CONTEXT_MANAGEMENT
    if beta not in request_betas:
        raise build_missing_beta_error(f"{path}: this edit", beta)
    if isinstance(edit, ClearThinkingEdit) and index:
        raise ApiError(f"{path}: `clear_thinking_20251015` must be the first edit")
    if isinstance(edit, CompactEdit) and not model.compaction:
        raise ApiError(f"{path}: compaction is not supported on this model")
    if isinstance(edit, CompactEdit) and edit.threshold < _MIN_COMPACTION_TRIGGER:
        raise ApiError(f"{path}.trigger.value: Input should be greater than or equal to {_MIN_COMPACTION_TRIGGER}")

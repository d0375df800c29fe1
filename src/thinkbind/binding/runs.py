"""Checks the runs of thinking blocks in an open tool round (docs/rules.md, "Runs").

The result is not a `Mismatch`: it depends on where the history ends, which a resumable fold does not know.
"""

from typing import NamedTuple

from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.models import Model
from thinkbind.binding.records import BindingLookup, ThinkingBinding
from thinkbind.protocol.body import THINKING_TYPES


class _SentBlock(NamedTuple):
    """A thinking block of the request, with the binding that it was issued with."""

    node: MessageNode
    block: Block
    binding: ThinkingBinding

    @property
    def merged_position(self) -> int:
        """The index of the block in its merged message."""
        return self.node.merged_offset + self.block.index


def find_modified_run(history: MessageNode, lookup: BindingLookup, model: Model) -> str | None:
    """Return the merged path of the first block that gets the "cannot be modified" 400, or None.

    That is a block whose neighbour in its run is missing or, if `model` has no prefix check, a block that starts a run
    directly after another run. Only the last assistant message is checked, and only if tool results follow it.
    """
    sent_blocks = _list_open_round_thinking(history, lookup)
    sent_ids = {sent.block.digest for sent in sent_blocks}
    continued_ids = {sent.binding.predecessor for sent in sent_blocks if sent.binding.starts_run is False}
    previous_position = None
    for sent in sent_blocks:
        node, block, binding = sent
        if (
            (binding.starts_run is False and binding.predecessor not in sent_ids)
            or (binding.ends_run is False and block.digest not in continued_ids)
            or (model.prefix_check == "none" and binding.starts_run and previous_position == sent.merged_position - 1)
        ):
            return node.format_merged_path(block)
        previous_position = sent.merged_position
    return None


def _list_open_round_thinking(history: MessageNode, lookup: BindingLookup) -> list[_SentBlock]:
    """Return the thinking blocks of the last merged assistant message if tool results follow it, in order."""
    node = history
    has_tool_results = False
    while node.index >= 0 and node.merged_role != "assistant":
        has_tool_results = has_tool_results or any(block.kind == "tool_result" for block in node.message.blocks)
        node = node.parent
    sent_blocks: list[_SentBlock] = []
    while has_tool_results and node.merged_role == "assistant":
        for block in reversed(node.message.blocks):
            if block.kind == "compaction":
                return sent_blocks[::-1]
            if block.kind in THINKING_TYPES and isinstance(binding := lookup(block), ThinkingBinding):
                sent_blocks.append(_SentBlock(node, block, binding))
        node = node.parent
    return sent_blocks[::-1]

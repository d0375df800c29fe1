"""Tells apart the two kinds of block that `--assume-thinking` adds, by the visible text that the reader gave them."""

from thinkbind.binding.canonical import compute_digest
from thinkbind.binding.history import ASSUMED_THINKING_TEXT, REPLACED_THINKING_TEXT, Block

ASSUMED_DIGEST = compute_digest(ASSUMED_THINKING_TEXT.encode())
REPLACED_DIGEST = compute_digest(REPLACED_THINKING_TEXT.encode())


def is_only_assumed(block: Block) -> bool:
    """Return whether `block` was added to a reply that had no thinking in the log."""
    return block.visible_text_digest == ASSUMED_DIGEST


def replaces_real_thinking(block: Block) -> bool:
    """Return whether `block` stands for thinking that its reply had in the log."""
    return block.visible_text_digest == REPLACED_DIGEST

"""Aligns the content that preceded a block when it was issued with the content that precedes it now."""

from difflib import SequenceMatcher
from typing import NamedTuple

from thinkbind.analysis.comparison import PartReference
from thinkbind.analysis.ledger import Ledger
from thinkbind.binding.history import Block, MessageNode
from thinkbind.protocol.body import THINKING_TYPES


class ContentItem(NamedTuple):
    """A block other than thinking, with the node of its message."""

    node: MessageNode
    block: Block

    @property
    def role(self) -> str:
        """The role of its message."""
        return self.node.message.role

    @property
    def reference(self) -> PartReference:
        """The reference to its text."""
        return PartReference(self.node.message.text_span, self.block)

    @property
    def path(self) -> str:
        """Its path in the request."""
        return self.node.format_path(self.block)


class Hunk(NamedTuple):
    """A range in which the old and the new content differ."""

    start: int  # in the new content
    old: list[ContentItem]
    new: list[ContentItem]
    is_replacement: bool = False  # one block that changed at its position


def list_content_before(ledger: Ledger, node: MessageNode, block: Block) -> list[ContentItem]:
    """Return the content before `block`, from the last compaction block on.

    A compaction block whose request was seen is replaced by the messages that it summarised.
    """
    items: list[ContentItem] = []
    expanded_ids: set[bytes] = set()
    remaining = [item for item in _list_content(node) if item.node is not node or item.block.index < block.index]
    while remaining:
        item = remaining.pop()
        if item.block.kind != "compaction":
            items.append(item)
            continue
        issued = ledger.get_block(item.block.digest)
        origin = ledger.get_exchange(issued.origin) if issued and issued.reply_message else None
        if origin is None or item.block.digest in expanded_ids:
            items.append(item)
            break
        expanded_ids.add(item.block.digest)
        remaining = _list_content(origin.exchange.history)
    return items[::-1]


def align_content(old: list[ContentItem], new: list[ContentItem]) -> list[Hunk]:
    """Return the hunks that turn `old` into `new`."""
    start, old_end, new_end = 0, len(old), len(new)
    while start < min(old_end, new_end) and old[start].block.digest == new[start].block.digest:
        start += 1
    while start < min(old_end, new_end) and old[old_end - 1].block.digest == new[new_end - 1].block.digest:
        old_end -= 1
        new_end -= 1
    old, new = old[start:old_end], new[start:new_end]
    hunks = []
    matcher = SequenceMatcher(None, _list_match_keys(old), _list_match_keys(new))
    for operation, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        old_items, new_items = old[old_from:old_to], new[new_from:new_to]
        if operation == "equal" or _list_types(old_items) == _list_types(new_items):
            for index, (old_item, new_item) in enumerate(zip(old_items, new_items, strict=True), start + new_from):
                if old_item.block.digest != new_item.block.digest:
                    hunks.append(Hunk(index, [old_item], [new_item], is_replacement=True))
        else:
            hunks.append(Hunk(start + new_from, old_items, new_items))
    return hunks


def _list_content(history: MessageNode) -> list[ContentItem]:
    return [
        ContentItem(node, block)
        for node in history.list_nodes()
        for block in node.message.blocks
        if block.kind not in THINKING_TYPES
    ]


def _list_match_keys(items: list[ContentItem]) -> list[object]:
    """Identify a tool call or result by its id, so that it aligns with itself even when it was rewritten."""
    return [(item.block.kind, item.block.call_id) if item.block.call_id else item.block.digest for item in items]


def _list_types(items: list[ContentItem]) -> list[tuple[str, str]]:
    return [(item.role, item.block.kind) for item in items]

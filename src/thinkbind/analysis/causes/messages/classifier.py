"""Classifies a change of the messages before a thinking block."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from thinkbind.analysis.alignment import ContentItem, Hunk
from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit
from thinkbind.analysis.causes.tools.classifier import classify_redefinition
from thinkbind.analysis.comparison import PartDifference, PartReference, RequestComparison
from thinkbind.analysis.excerpts import build_excerpt, quote_values
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.records import IssuedBlock
from thinkbind.binding.history import Message, MessageNode, TextSpan
from thinkbind.binding.rejection import EditLocation
from thinkbind.binding.state import Mismatch
from thinkbind.protocol import errors

_MIN_RESERIALIZED_BLOCKS = 4
# The role and the type of the edited block separate the bugs that have one of these causes.
_CAUSES_OF_ANY_BLOCK = (Cause.BLOCK_INSERTED, Cause.HISTORY_BLOCK_STRIPPED, Cause.MESSAGE_REWRITTEN)
_SUMMARY_REQUEST = re.compile("summar|compact", re.IGNORECASE)


def classify_hunks(
    comparison: RequestComparison, hunks: list[Hunk], mismatch: Mismatch, new: list[ContentItem], reply: Message | None
) -> list[Edit]:
    """Return one edit for each hunk. `new` is the content before the failing block, which came from `reply`."""
    edits = [_classify_hunk(comparison, hunk, mismatch, new, reply) for hunk in hunks]
    rewritten = [hunk.old[0] for hunk in hunks if hunk.is_replacement]
    if len(rewritten) >= _MIN_RESERIALIZED_BLOCKS and len({(item.role, item.block.kind) for item in rewritten}) > 2:
        edits[0] = replace(edits[0], cause=Cause.RESERIALIZED, variant="")
    return edits


def classify_reference_change(comparison: RequestComparison, new: list[ContentItem]) -> Edit | None:
    """Return the edit if the blocks are unchanged but a deferred tool or a URL that they refer to is not."""
    before, after = comparison.before, comparison.after
    for item in new:
        for kind, target in item.block.references:
            old_tool, new_tool = before.tools.tools.get(target), after.tools.tools.get(target)
            if kind == "tool" and old_tool and old_tool.deferred and old_tool.digest != (new_tool and new_tool.digest):
                return classify_redefinition(comparison, old_tool, "content")
    old_digests = {digest for _, digest in before.url_digests}
    changed_urls = {url for url, digest in after.url_digests if digest not in old_digests}
    for item in new:
        if any(target in changed_urls for _, target in item.block.references):
            return Edit(Cause.MEDIA_CHANGED, item.path, "content")
    return None


def classify_location(location: EditLocation | None) -> tuple[Cause, str]:
    """Return the cause and the path of an edit of which only a signature's recent digests tell."""
    if location is None or location.sentence == errors.CONTENT_OLDER:
        return Cause.HISTORY_EDITED, "messages"
    item = ContentItem(location.node, location.block)
    causes = {
        errors.CONTENT_INSERTED: Cause.BLOCK_INSERTED,
        errors.CONTENT_MISSING: Cause.HISTORY_BLOCK_STRIPPED,
        errors.CONTENT_CHANGED: _classify_replacement(item, item),
    }
    path = f"messages.{item.node.index}.content.{item.block.index + location.after}"
    return causes.get(location.sentence, Cause.HISTORY_EDITED), path


def is_side_call_reply(
    comparison: RequestComparison,
    issued: IssuedBlock,
    old: list[ContentItem],
    new: list[ContentItem],
    is_other_agent: Callable[[], bool],
) -> bool:
    """Return whether a reply calls no tool, and comes back for the first time without the question that it answered.

    `is_other_agent` returns whether its request had another system prompt or other tools than an older one in use now.
    """
    reply = issued.reply_message
    if issued.was_valid or not reply or any(block.kind == "tool_use" for block in reply.blocks):
        return False
    question = [item for item in old if item.node.merged_index == comparison.before.history.merged_index]
    if not new or not question or question[-1].block.digest in {item.block.digest for item in new}:
        return False
    # Under the conversation's own prompt, only the question tells a summary from the last turn of a kept tail.
    text = (question[-1].reference.read_value(comparison.text_reader) or {}).get("text")
    return is_other_agent() or (question[0].node.merged_index > 0 and bool(_SUMMARY_REQUEST.search(str(text))))


def find_changed_url(before: MessageNode, after: MessageNode) -> str | None:
    """Return the path of a block whose URL differs. The search ends at the first node that both histories share."""
    while before is not after and min(before.index, after.index) >= 0:
        if before.message is not after.message:
            for old, new in zip(before.message.blocks, after.message.blocks, strict=False):
                if old.digest == new.digest and old.references != new.references:
                    return after.format_path(new)
        before, after = before.parent, after.parent
    return None


def _classify_hunk(
    comparison: RequestComparison, hunk: Hunk, mismatch: Mismatch, new: list[ContentItem], reply: Message | None
) -> Edit:
    first_item = (hunk.new or hunk.old)[0]
    references = (items[0].reference if items else PartReference() for items in (hunk.old, hunk.new))
    excerpt = PartDifference(build_excerpt if hunk.is_replacement else quote_values, *references).build_excerpt
    following = new[hunk.start] if hunk.start < len(new) else ContentItem(mismatch.node, mismatch.block)
    preceding = new[hunk.start - 1] if hunk.start else None
    if _is_moved_within_reply(hunk, following, mismatch):
        cause = Cause.REPLY_REORDERED
    elif reply and preceding and _splits_reply(hunk, preceding, reply):
        cause = Cause.REPLY_SPLIT
    else:
        cause = _classify_difference(hunk)
    # Thinking directly before the edit may be affected too, so start after the last block that is unchanged.
    position = (preceding.node.index, preceding.block.index) if preceding else (0, 0)
    call_id = first_item.block.call_id
    tool_names = (item.block.tool_name for item in new if item.block.tool_name and item.block.call_id == call_id)
    edited_item = (hunk.old or hunk.new)[0]
    variant = f"{edited_item.role} {edited_item.block.kind}" if cause in _CAUSES_OF_ANY_BLOCK else ""
    return Edit(
        cause,
        first_item.path,
        "content",
        excerpt,
        next(tool_names, None),
        position,
        variant=variant,
        role=edited_item.role,
        is_user_text=all((item.role, item.block.kind) == ("user", "text") for item in hunk.old + hunk.new),
        spans=(_find_span(hunk.old, hunk.new, comparison.before), _find_span(hunk.new, hunk.old, comparison.after)),
    )


def _find_span(items: list[ContentItem], other_items: list[ContentItem], exchange: Exchange) -> TextSpan | None:
    """Return the span of the message that holds `items`.

    If `items` is empty, return that of the message in `exchange` that only lacks `other_items`, if there is one.
    """
    if items:
        return items[0].node.message.text_span
    other_node = other_items[0].node
    node = next((node for node in exchange.history.iter_backward() if node.index == other_node.index), None)
    other_ids = {block.digest for block in other_node.message.blocks}
    return node.message.text_span if node and any(block.digest in other_ids for block in node.message.blocks) else None


def _is_moved_within_reply(hunk: Hunk, following: ContentItem, mismatch: Mismatch) -> bool:
    """Return whether the missing or extra blocks only changed their order with the thinking of their own reply."""
    items = hunk.old + hunk.new
    if hunk.is_replacement or any(item.role != "assistant" for item in items):
        return False
    reply_ids = {block.digest for block in following.node.message.blocks + mismatch.node.message.blocks}
    return all(item.block.digest in reply_ids for item in items) and all(
        item.node is mismatch.node for item in hunk.new
    )


def _splits_reply(hunk: Hunk, preceding: ContentItem, reply: Message) -> bool:
    """Return whether `hunk` inserts another role's message between two parts of `reply`."""
    is_inside = preceding.role == "assistant" and any(block.digest == preceding.block.digest for block in reply.blocks)
    return is_inside and not hunk.old and any(item.role != "assistant" for item in hunk.new)


def _classify_difference(hunk: Hunk) -> Cause:
    if hunk.is_replacement:
        return _classify_replacement(hunk.old[0], hunk.new[0])
    if not hunk.old:
        return Cause.BLOCK_INSERTED
    roles = {item.role for item in hunk.old}
    if {"user", "assistant"} <= roles:
        if hunk.new:
            return Cause.TAIL_KEPT
        if hunk.start == 0:
            return Cause.ROLLING_TRUNCATION
        # Keeping only the first message and the newest turns is a trim, and not a removal from the middle.
        return Cause.TURN_REMOVED if hunk.old[0].node.merged_index > 1 else Cause.TAIL_KEPT
    if roles == {"system"}:
        return Cause.SYSTEM_BLOCK_RERENDERED if hunk.new else Cause.SYSTEM_BLOCKS_STRIPPED
    if any(item.block.media_count and item.block.kind != "tool_result" for item in hunk.old):
        return Cause.MEDIA_STRIPPED
    if hunk.new:
        return _classify_replacement(hunk.old[0], hunk.new[0])
    if hunk.start == 0 and hunk.old[0].node.message.sent_block_count == len(hunk.old):
        return Cause.ROLLING_TRUNCATION
    is_text = all(item.block.kind == "text" for item in hunk.old)
    return Cause.REMINDER_STRIPPED if is_text and "assistant" not in roles else Cause.HISTORY_BLOCK_STRIPPED


def _classify_replacement(old: ContentItem, new: ContentItem) -> Cause:
    if old.block.media_count > new.block.media_count or old.block.kind in ("image", "document"):
        return Cause.MEDIA_STRIPPED
    if old.block.kind.endswith("tool_result"):
        return Cause.TOOL_RESULTS_REWRITTEN if old.block.call_id == new.block.call_id else Cause.TOOL_USE_REWRITTEN
    if old.block.kind.endswith("tool_use"):
        return Cause.TOOL_USE_REWRITTEN
    if old.block.kind == "compaction":
        return Cause.COMPACTION_MISMATCH
    if old.role == "system":
        return Cause.SYSTEM_BLOCK_RERENDERED
    return Cause.FIRST_MESSAGE_REWRITTEN if old.node.merged_index == 0 else Cause.MESSAGE_REWRITTEN

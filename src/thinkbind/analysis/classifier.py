"""`EditClassifier`: chooses the requests to compare for failing blocks, and runs the classifiers in `causes`."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from thinkbind.analysis.alignment import align_content, list_content_before
from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit, deduplicate_edits
from thinkbind.analysis.causes.messages import classifier as messages
from thinkbind.analysis.causes.system.classifier import classify_system_change, was_hoisted
from thinkbind.analysis.causes.thinking.classifier import classify_order, classify_swap
from thinkbind.analysis.causes.tools.classifier import classify_tool_changes
from thinkbind.analysis.comparison import RequestComparison
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.records import IssuedBlock
from thinkbind.analysis.results import ResentReply
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.rejection import locate_edit
from thinkbind.binding.state import Mismatch, MismatchKind, ValidationContext
from thinkbind.binding.validator import BindingValidator

_EARLIER_RUN_NOTE = "the thinking is from an earlier run; put both under one `thinkbind run` to see the difference"


class EditClassifier:
    """Names the edits behind failing blocks. It reads the ledger and never changes it."""

    def __init__(self, ledger: Ledger, validator: BindingValidator, text_reader: TextReader | None) -> None:
        self._ledger = ledger
        self._validator = validator
        self._text_reader = text_reader
        self.repair_insertions: Container[bytes] = ()  # the digests of blocks that repair, not the client, had added

    def classify(
        self,
        exchange: Exchange,
        context: ValidationContext,
        stale: list[Mismatch],
        new_mismatches: list[Mismatch],
        replies: Sequence[ResentReply],
    ) -> list[Edit]:
        """Return the edits behind `new_mismatches`, which are those of `stale` that no earlier request explained."""
        prefix_mismatches = [mismatch for mismatch in new_mismatches if mismatch.kind is MismatchKind.PREFIX]
        edits = []
        # The first new failure shows the earliest edit, and the last one's prefix includes all the others.
        for mismatch in prefix_mismatches[:1] + prefix_mismatches[1:][-1:]:
            issued = self._ledger.get_block(mismatch.block.digest)
            origin = self._ledger.get_exchange(issued.origin) if issued and issued.has_reliable_origin else None
            if issued and origin:
                comparison = RequestComparison(origin.exchange, exchange, self._text_reader)
                edits += self._classify_prefix(comparison, mismatch, issued, origin.sequence_number)
            else:
                edits += self._classify_from_signature(mismatch, context)
        if swap := classify_swap(exchange.history, new_mismatches):
            return deduplicate_edits([swap, *(edit for edit in edits if edit.section != "content")])
        if mismatch_in_order := _find_order_mismatch(stale, new_mismatches):
            edits.append(classify_order(exchange.history, mismatch_in_order, replies))
        return deduplicate_edits(edits)

    def _classify_prefix(
        self, comparison: RequestComparison, mismatch: Mismatch, issued: IssuedBlock, origin_number: int
    ) -> list[Edit]:
        assert mismatch.binding
        system_differs, tools_differ, content_differs = mismatch.binding.prefix.compare_sections(mismatch.prefix)
        edits = [classify_system_change(comparison)] if system_differs else []
        edits += classify_tool_changes(comparison) if tools_differ else []
        if not content_differs:
            return edits
        old = list_content_before(self._ledger, issued.get_node(comparison.before), issued.block)
        new = list_content_before(self._ledger, mismatch.node, mismatch.block)
        if self.repair_insertions:
            new_digests = {item.block.digest for item in new}
            old = [
                item
                for item in old
                if item.block.digest in new_digests or item.block.digest not in self.repair_insertions
            ]

        def is_other_agent() -> bool:
            return bool(edits) and self._ledger.get_first_use(comparison.after) < origin_number

        if messages.is_side_call_reply(comparison, issued, old, new, is_other_agent):
            return [Edit(Cause.SIDE_CALL_REPLAYED, mismatch.path, "content")]
        hunks = align_content(old, new)
        if not hunks:
            if reference_edit := messages.classify_reference_change(comparison, new):
                return [*edits, reference_edit]
            # Behind a compaction block, a changed system prompt or tool list restarts the content too.
            is_compacted = any(block.kind == "compaction" for block in mismatch.node.first_message.blocks)
            cause = Cause.COMPACTION_MISMATCH if is_compacted else Cause.HISTORY_EDITED
            return edits or [Edit(cause, "messages.0", "content")]
        content_edits = messages.classify_hunks(comparison, hunks, mismatch, new, issued.reply_message)
        for index, (edit, hunk) in enumerate(zip(content_edits, hunks, strict=True)):
            if edit.cause is Cause.SYSTEM_BLOCKS_STRIPPED and system_differs and was_hoisted(comparison, hunk):
                content_edits[index] = replace(edit, cause=Cause.SYSTEM_MESSAGE_HOISTED)
                edits.append(
                    Edit(Cause.SYSTEM_MESSAGE_HOISTED, edit.path, "system", edit.build_excerpt, spans=edit.spans)
                )
        return edits + content_edits

    def _classify_from_signature(self, mismatch: Mismatch, context: ValidationContext) -> list[Edit]:
        """Return the edits for a block from an earlier run, whose request is not in the ledger."""
        assert mismatch.binding
        system_differs, tools_differ, content_differs = mismatch.binding.prefix.compare_sections(mismatch.prefix)
        edits = []
        if system_differs:
            edits.append(Edit(Cause.SYSTEM_RERENDERED, "system", "system", note=_EARLIER_RUN_NOTE))
        if tools_differ:
            edits.append(Edit(Cause.TOOL_SET_CHANGED, "tools", "tools", note=_EARLIER_RUN_NOTE))
        if content_differs:
            cause, path = messages.classify_location(locate_edit(self._validator, context, mismatch))
            edits.append(Edit(cause, path, "content", note=_EARLIER_RUN_NOTE))
        return edits


def _find_order_mismatch(stale: list[Mismatch], new_mismatches: list[Mismatch]) -> Mismatch | None:
    """Return the first new mismatch that has an intact prefix and does not merely follow a failing block."""
    new_ids = set(map(id, new_mismatches))
    failed_ids: set[bytes | None] = set()
    for mismatch in stale:
        follows_failure = mismatch.binding and not failed_ids.isdisjoint(
            (mismatch.previous_thinking_id, mismatch.binding.predecessor)
        )
        if mismatch.kind is not MismatchKind.PREFIX and not follows_failure and id(mismatch) in new_ids:
            return mismatch
        failed_ids.add(mismatch.block.digest)
    return None

"""Classifies thinking that is reordered, damaged, split or left out."""

from collections.abc import Sequence
from itertools import pairwise

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit
from thinkbind.analysis.causes.finding import build_finding
from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import Finding
from thinkbind.analysis.results import ResentReply
from thinkbind.analysis.retention import compute_retention, rate_loss
from thinkbind.binding.digests import EMPTY_TEXT_DIGEST
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.state import Mismatch, MismatchKind
from thinkbind.protocol.body import THINKING_TYPES


def classify_swap(history: MessageNode, mismatches: list[Mismatch]) -> Edit | None:
    """Return the edit if a block stands before its predecessor. Its prefix then differs too, but that is one edit."""
    order = {block.digest: index for index, (_, block) in enumerate(history.list_thinking_blocks())}
    for mismatch in mismatches:
        if mismatch.binding and order.get(mismatch.binding.predecessor or b"", -1) > order[mismatch.block.digest]:
            return Edit(Cause.PREDECESSOR_REORDERED, mismatch.path, "thinking")
    return None


def classify_order(history: MessageNode, mismatch: Mismatch, replies: Sequence[ResentReply]) -> Edit:
    """Return the edit behind a block that fails although its prefix is intact."""
    cause, note = Cause.THINKING_PUT_BACK, None
    if mismatch.binding is None:
        cause, note = Cause.SIGNATURE_DAMAGED, describe_signature_damage(mismatch.node, mismatch.block, replies)
    elif mismatch.kind is MismatchKind.FALLBACK:
        cause, note = Cause.REPLY_REORDERED, "the `fallback` block before it was left out, or one was moved there"
    elif mismatch.kind is MismatchKind.COMPACTION:
        cause = Cause.COMPACTION_MISMATCH
    elif mismatch.kind is MismatchKind.REINSERTED:
        note = "uncertain: the vendor's pages disagree on a block that returns at the very front"
    elif (predecessor := mismatch.binding.predecessor) and all(
        block.digest != predecessor for _, block in history.list_thinking_blocks()
    ):
        cause = Cause.PREDECESSOR_MISSING
    return Edit(cause, mismatch.path, "thinking", position=(mismatch.node.index, mismatch.block.index), note=note)


def describe_signature_damage(node: MessageNode, block: Block, replies: Sequence[ResentReply]) -> str:
    """Return what happened to a rejected signature, by comparing its length and type with the block that was issued."""
    reply = next((reply for reply in replies if reply.origin and node.index in (n.index for n in reply.nodes)), None)
    if reply is None:
        return (
            "the reply that held this block was not seen, so the signature may be cut, invented or another provider's"
        )
    sent_ids = {sent.digest for _, sent in reply.list_sent_blocks()}
    missing = [issued for issued in reply.issued_blocks if issued.digest not in sent_ids]
    if not missing:
        return "the reply never had this block, so the client made it up; send only the thinking that the API returned"
    issued = min(missing, key=lambda issued: abs(issued.index - block.index))
    if issued.kind != block.kind:
        return f"a `{issued.kind}` block was sent back as `{block.kind}`; keep each block's type and field names"
    if block.status != "signed":
        return "the signature is empty; in a stream it arrives in a `signature_delta` event, after the text"
    if block.token_count < issued.token_count:
        return "the signature is shorter than the one that was issued; store it whole, with no limit on its length"
    return "the signature differs from the one that was issued; store it as an opaque string"


def find_split_run(reply: ResentReply) -> tuple[str, list[bytes]] | None:
    """Return the path and the ids of what is left of a run of thinking blocks, if `reply` has only part of one."""
    if len(reply.issued_blocks) < 2:
        return None
    sent = {block.digest: (node, block) for node, block in reply.list_sent_blocks() if block.kind in THINKING_TYPES}
    if len(sent) >= len(reply.issued_blocks):
        return None
    for first, second in pairwise(reply.issued_blocks):
        kept = [sent[block.digest] for block in (first, second) if block.digest in sent]
        if first.index + 1 == second.index and len(kept) == 1:
            node, block = kept[0]
            return node.format_path(block), [block.digest]
    return None


def describe_omitted_blocks(omitted: Sequence[Block], kept: Sequence[Block]) -> str | None:
    """Return the pattern of the `omitted` blocks, if they all have a property that none of the `kept` ones has."""
    if {block.kind for block in omitted} == {"redacted_thinking"} and all(block.kind == "thinking" for block in kept):
        return "every `redacted_thinking` block is left out" if kept else None
    if all(block.visible_text_digest == EMPTY_TEXT_DIGEST for block in omitted):
        if kept and all(block.visible_text_digest != EMPTY_TEXT_DIGEST for block in kept):
            return "every block with empty text is left out"
        if not kept:
            return "no thinking comes back; every block that was left out has empty text"
    return None if kept else "no thinking comes back"


def find_lost_thinking(conversation: ExchangeGroup) -> Finding | None:
    """Return the finding for a conversation whose retention is below 100%."""
    severity = rate_loss(conversation)
    if severity is None:
        return None
    omissions = list(conversation.omissions.values())
    first, request_index = min(omissions, key=lambda pair: conversation.exchanges[pair[1]].sequence_number)
    analyzed = conversation.exchanges[request_index]
    kept = [
        issued.block
        for issued in conversation.blocks.values()
        if issued.was_sent_back and issued.block.digest not in conversation.omissions
    ]
    omitted = [omission.block for omission, _ in omissions]
    if any(
        issued.was_sent_back and issued.block.digest in conversation.omissions
        for issued in conversation.blocks.values()
    ):
        pattern: str | None = "older thinking is removed after it has been sent back"
    else:
        pattern = describe_omitted_blocks(omitted, kept)
    return build_finding(
        Cause.THINKING_LOST,
        severity,
        analyzed,
        conversation,
        first.origin_index,
        variant=(pattern or "").partition(";")[0],
        path=f"messages.{first.message_index}",
        block=f"messages.{first.message_index}.content.{first.block.index}",
        effect="refused" if analyzed.exchange.status == 400 else None,
        blocks=len(omissions),
        requests=conversation.omitting_request_count,
        pattern=pattern,
        retention=compute_retention(conversation.sent_count, conversation.expected_count),
    )

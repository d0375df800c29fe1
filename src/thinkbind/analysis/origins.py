"""In a log without responses, infers which request a thinking block answered."""

from enum import Enum

from thinkbind.analysis.keys import compute_key
from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.records import AnalyzedExchange
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.records import Prefix, ThinkingBinding
from thinkbind.protocol.body import THINKING_TYPES


class OriginMatching(Enum):
    """How much a later request may differ from one without a response, and still be taken for its continuation."""

    EXACT = 0
    SAME_MESSAGES = 1
    APPROXIMATE = 2


def find_reply_slot(history: MessageNode) -> tuple[int, bytes]:
    """Return where a reply to `history` starts: the index of its merged message, and the thinking block before it."""
    merged_index = history.merged_index + (history.merged_role != "assistant")
    for node in history.iter_backward():
        for block in reversed(node.message.blocks):
            if block.kind in THINKING_TYPES:
                return merged_index, block.digest
    return merged_index, b""


def list_origin_keys(history: MessageNode, prefix: Prefix, matching: OriginMatching) -> list[int]:
    """Return the keys under which a request without a response is offered as an origin."""
    exact_keys, approximate_keys = _compute_keys(history, prefix)
    return exact_keys + approximate_keys[: matching.value]


def list_unattributed_replies(history: MessageNode, ledger: Ledger) -> list[tuple[MessageNode, Block]]:
    """Return the newest replies whose origin may have no recorded response, each with its first thinking block."""
    replies: list[tuple[MessageNode, Block]] = []
    for node in history.iter_backward():
        if block := next((block for block in node.message.blocks if block.kind in THINKING_TYPES), None):
            issued = ledger.get_block(block.digest)
            origin = issued and ledger.get_exchange(issued.origin)
            # The last reply is listed even if its block is known, because a mock repeats one signature.
            if origin and (replies or origin.exchange.reply):
                break
            replies.append((node, block))
    return replies[::-1]


def find_origin(ledger: Ledger, history: MessageNode, prefix: Prefix, block: Block) -> AnalyzedExchange | None:
    """Return the request that issued `block`, which now follows `history` with `prefix`."""
    (slot_key, prefix_key), approximate_keys = _compute_keys(history, prefix)
    issued = ledger.get_block(block.digest)
    if issued and issued.is_traced and isinstance(issued.binding, ThinkingBinding) and issued.binding.prefix == prefix:
        return None  # the request is a retry, or the log holds it twice
    is_known = issued is not None
    if exact_matches := ledger.find_exchanges(slot_key):
        origin = min(exact_matches, key=lambda match: (match.is_reply_resent, not match.is_reply_claimed))
        return None if is_known and origin.is_reply_resent else origin
    if is_known:
        return None
    same_prefix = ledger.find_exchanges(prefix_key)
    # A claimed request belongs to an identical conversation. An unclaimed one held thinking that is gone now.
    unclaimed = [match for match in same_prefix if not match.is_reply_claimed]
    if same_prefix and not find_reply_slot(history)[1]:  # `block` is first in its chain, so it cannot have a gap
        return next((match for match in unclaimed if not match.is_reply_resent), None)
    if unclaimed:
        return None
    matches = (match for key in approximate_keys for match in reversed(ledger.find_exchanges(key)))
    unanswered = (match for match in matches if not match.is_reply_resent)
    return next((match for match in unanswered if not _is_answered_earlier(match.exchange.history, history)), None)


def _is_answered_earlier(candidate: MessageNode, history: MessageNode) -> bool:
    """Return whether the last message of `candidate` occurs in `history` only before the last reply.

    After a turn is removed, the index of a later reply may equal the index at which `candidate` was answered.
    """
    last_ids = [block.digest for block in candidate.message.blocks[:1]]
    has_later_reply = False
    for node in history.iter_backward():
        if [block.digest for block in node.message.blocks[:1]] == last_ids:
            return has_later_reply
        has_later_reply |= node.message.role == "assistant"
    return False


def _compute_keys(history: MessageNode, prefix: Prefix) -> tuple[list[int], list[int]]:
    """Return the exact keys and the approximate keys, each most specific first."""
    slot = find_reply_slot(history)
    sections = (prefix.system, prefix.tools, prefix.content)
    # With no thinking in common, a request with another prompt and other messages is another conversation's.
    loosest_key = compute_key(slot) if slot[1] else compute_key(slot, "system", prefix.system)
    return [compute_key(slot, sections), compute_key(sections)], [compute_key(slot, prefix.content), loosest_key]

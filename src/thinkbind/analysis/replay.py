"""Finds the earlier replies in a request's history, also when their thinking is gone or their content was rewritten."""

from __future__ import annotations

import weakref
from itertools import islice
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.assumed_thinking import is_only_assumed, replaces_real_thinking
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.keys import (
    advance_position,
    compute_key,
    compute_unanswered_key,
    is_reply_node,
    list_content_keys,
)
from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.records import AnalyzedExchange, ExchangeId, HistoryPosition, Omission
from thinkbind.analysis.results import Replay, ResentReply
from thinkbind.analysis.retention import has_similar_setup
from thinkbind.binding.fold_cache import FoldCache
from thinkbind.binding.history import Block, Message, MessageNode
from thinkbind.protocol.body import THINKING_TYPES

_get_kind = attrgetter("kind")
_STATE_BYTES = 700
_MAX_SEARCHED_MESSAGES = 100
_MAX_LAST_TURN_MESSAGES = 4


class _OmissionList(Struct, frozen=True):
    """A linked list, so that the cached states of a history share their earlier entries."""

    previous: _OmissionList | None
    omissions: list[Omission]


class _ReplayState(Struct, eq=False):
    """The fold over a history."""

    position: HistoryPosition = HistoryPosition()
    position_before_last_reply: HistoryPosition = HistoryPosition()
    last_reply: ResentReply | None = None  # a later message may be another part of it
    last_origin: ExchangeId | None = None
    expected_count: int = 0  # without `last_reply`
    omission_list: _OmissionList | None = None  # likewise
    new_nodes: list[MessageNode] = []
    new_replies: list[ResentReply] = []
    tracker: ReplayTracker | None = None

    @property
    def size_bytes(self) -> int:
        """The estimated size of a cached copy."""
        return _STATE_BYTES

    def copy(self) -> _ReplayState:
        """Return a copy that has no new nodes or replies."""
        return replace(self, new_nodes=[], new_replies=[])

    def visit(self, node: MessageNode) -> None:
        """Advance the state over one message."""
        message = node.message
        self.new_nodes.append(node)
        if is_reply_node(node):
            assert self.tracker
            self._add_reply(self.tracker.recognize_reply(node, self.position))
        self.position = advance_position(self.position, message)

    def _add_reply(self, reply: ResentReply) -> None:
        previous = self.last_reply
        is_adjacent = previous and previous.nodes[-1] is reply.nodes[0].parent
        if previous and previous.origin and (reply.origin == previous.origin or (is_adjacent and not reply.origin)):
            self.last_reply = replace(previous, nodes=previous.nodes + reply.nodes)
            self.new_replies[-1:] = [self.last_reply]
            return
        if _has_compaction(reply.nodes[0].message):
            self.expected_count = 0  # the model reads nothing before a compaction block
            self.omission_list = None
        elif previous:
            self.expected_count += len(previous.issued_blocks)
            if omissions := _list_omissions(previous):
                self.omission_list = _OmissionList(self.omission_list, omissions)
        self.last_reply = reply
        self.last_origin = reply.origin or self.last_origin
        self.position_before_last_reply = self.position
        self.new_replies.append(reply)


class ReplayTracker:
    """Matches assistant messages with the replies in the ledger. It reads the ledger and never changes it."""

    def __init__(self, ledger: Ledger, max_cache_bytes: int) -> None:
        self._ledger = ledger
        self._cache = FoldCache[tuple[str, int | None], _ReplayState](max_cache_bytes)
        self._exchange: Exchange | None = None
        self._inferred_conversation_id: int | None = None  # of `_exchange`, in a log without responses
        self._proxy = weakref.proxy(self)  # the cached states must not form a reference cycle with this object

    def trace(self, exchange: Exchange) -> Replay:
        """Return what `exchange` sends back of earlier replies."""
        self._exchange = exchange
        self._inferred_conversation_id = None
        if self._ledger.has_unknown_replies:
            self._inferred_conversation_id = self._identify_conversation(exchange.history, _MAX_LAST_TURN_MESSAGES)
        context = self._ledger.scope, self._inferred_conversation_id
        state = self._cache.fold(exchange.history, context, lambda _: _ReplayState(tracker=self._proxy))
        last_reply = state.last_reply
        if last_reply and not state.new_replies and last_reply.is_matched_by_content:
            # The cached match may belong to another conversation with identical messages.
            rematched = self.recognize_reply(last_reply.nodes[0], state.position_before_last_reply)
            last_reply = replace(rematched, nodes=last_reply.nodes)
        omissions = _list_omissions(last_reply) if last_reply else []
        expected_count = state.expected_count + (len(last_reply.issued_blocks) if last_reply else 0)
        omissions.reverse()
        entry = state.omission_list
        while entry:
            omissions += reversed(entry.omissions)
            entry = entry.previous
        omissions.reverse()
        tool_outcomes = _list_tool_outcomes(exchange.history, last_reply.nodes[-1]) if last_reply else ()
        return Replay(
            state.position,
            state.new_nodes,
            state.new_replies or ([last_reply] if last_reply else []),
            (last_reply and last_reply.origin) or state.last_origin,
            state.position_before_last_reply,
            expected_count,
            omissions,
            tool_outcomes,
            bool(last_reply and not tool_outcomes and last_reply.nodes[-1].index < exchange.history.index),
        )

    def recognize_reply(self, node: MessageNode, position: HistoryPosition) -> ResentReply:
        """Return the message at `node`, which follows `position`, with the exchange that it was the reply of."""
        for block in node.message.blocks:
            is_identifying = block.status == "signed" and block.digest not in self._ledger.ambiguous_ids
            issued = self._ledger.get_block(block.digest) if is_identifying else None
            if issued and issued.reply_message and (origin := self._ledger.get_exchange(issued.origin)):
                # A signature that several replies share does not say which of them this is.
                blocks = _list_required_thinking(origin, issued.reply_message) if issued.is_traced else ()
                return ResentReply((node,), origin.id, blocks, origin.position.content_hash != position.content_hash)
        candidates = self._find_candidates(node, position)
        if not candidates:
            return ResentReply((node,), None)

        exchange = self._exchange
        assert exchange
        has_rivals = len({candidate.id.conversation_id for candidate in candidates}) > 1
        conversation_id = self._identify_conversation(exchange.history) if has_rivals else None

        def rank_candidate(candidate: AnalyzedExchange) -> tuple[bool, ...]:
            return (
                candidate.position != position,
                candidate.id.conversation_id != conversation_id,
                has_rivals and not has_similar_setup(candidate.exchange, exchange),
                candidate.is_reply_claimed or candidate.is_reply_resent,
                has_rivals
                and _list_previous_reply_ids(candidate.exchange.history) != _list_previous_reply_ids(node.parent),
                bool(candidate.issued),
            )

        origin = min(candidates, key=rank_candidate)
        assert origin.reply_message
        best_rank = rank_candidate(origin)
        rivals = {candidate.id.conversation_id for candidate in candidates if rank_candidate(candidate) == best_rank}
        blocks = _list_required_thinking(origin, origin.reply_message)
        has_changed_prefix = origin.position.content_hash != position.content_hash
        return ResentReply((node,), origin.id, blocks, has_changed_prefix, True, len(rivals) > 1)

    def _identify_conversation(self, history: MessageNode, message_count: int = _MAX_SEARCHED_MESSAGES) -> int | None:
        """Return the conversation that issued the newest known signature in the last `message_count` messages."""
        for node in islice(history.iter_backward(), message_count):
            for block in node.message.blocks:
                issued = self._ledger.get_block(block.digest) if block.status == "signed" else None
                if issued and issued.is_traced:
                    return issued.origin.conversation_id
        return None

    def _find_candidates(self, node: MessageNode, position: HistoryPosition) -> list[AnalyzedExchange]:
        """Return the exchanges whose reply matches by position and content, or else by content, or else by position."""
        keys = list_content_keys(node)
        assert self._exchange
        at_position = self._ledger.find_exchanges(position.content_hash)
        # The text of an inferred reply identifies it only within the conversation that a signature identifies.
        conversation_id = None if _has_thinking(node) else self._inferred_conversation_id
        matching = [
            candidate
            for candidate in at_position
            if (candidate.exchange.reply or candidate.id.conversation_id == conversation_id)
            and _shares_key(candidate, keys)
        ]
        if matching:
            return matching
        for key in keys:
            if matching := self._ledger.find_exchanges(key):
                return matching
        if _has_thinking(node):
            return []  # it has other thinking, so it is another reply
        unanswered = self._ledger.find_exchanges(compute_unanswered_key(position))
        if any(other.exchange.is_reply_unknown for other in unanswered):
            return []  # it may be the unrecorded reply to an identical request
        return [
            candidate
            for candidate in at_position
            if candidate.exchange.reply
            and not candidate.is_reply_claimed
            and has_similar_setup(candidate.exchange, self._exchange)
        ]


def _shares_key(candidate: AnalyzedExchange, keys: list[int]) -> bool:
    assert candidate.reply_message
    return not set(keys).isdisjoint(list_content_keys(MessageNode(candidate.exchange.history, candidate.reply_message)))


def _has_thinking(node: MessageNode) -> bool:
    return any(block.kind in THINKING_TYPES for block in node.message.blocks)


def _list_previous_reply_ids(history: MessageNode) -> list[bytes]:
    """Return the block digests, thinking included, of the last assistant message in `history`."""
    replies = (node.message for node in history.iter_backward() if node.message.role == "assistant")
    return [block.digest for message in islice(replies, 1) for block in message.blocks]


def _has_compaction(message: Message) -> bool:
    return "compaction" in map(_get_kind, message.blocks)


def _list_required_thinking(origin: AnalyzedExchange, reply: Message) -> tuple[Block, ...]:
    """Return the signed thinking of a reply, except at its very end, where a client must leave it out."""
    if origin.exchange.has_assumed_thinking:
        return tuple(filter(replaces_real_thinking, reply.blocks))  # the client never had the others
    blocks = reply.blocks
    while blocks and blocks[-1].kind in THINKING_TYPES:
        blocks = blocks[:-1]
    return tuple([block for block in blocks if block.status == "signed" and block.kind in THINKING_TYPES])


def _list_omissions(reply: ResentReply) -> list[Omission]:
    if not (reply.origin and reply.issued_blocks):
        return []
    if len(reply.nodes) == 1 and reply.nodes[0].message.blocks[: len(reply.issued_blocks)] == reply.issued_blocks:
        return []
    sent = [block for node in reply.nodes for block in node.message.blocks if block.kind in THINKING_TYPES]
    if replaces_real_thinking(reply.issued_blocks[0]):
        sent = [block for block in sent if not is_only_assumed(block)]
    sent_ids = [block.digest for block in sent]
    # Each block with an unknown signature stands for one issued block, which was damaged and not left out.
    omitted_count = len(reply.issued_blocks) - len(sent_ids)
    if omitted_count <= 0:
        return []
    first_node = reply.nodes[0]
    content_ids = [block.digest for block in first_node.message.blocks if block.kind not in THINKING_TYPES]
    question = first_node.parent.message.blocks
    reply_key = compute_key(content_ids[:1], question[-1].digest if question else b"")
    omitted = [block for block in reply.issued_blocks if block.digest not in sent_ids][:omitted_count]
    return [Omission(block, reply.origin.request_index, first_node.index, reply_key) for block in omitted]


def _list_tool_outcomes(history: MessageNode, reply: MessageNode) -> tuple[str, ...]:
    outcomes = []
    while history.index > reply.index:
        for block in history.message.blocks:
            if block.kind == "tool_result":
                outcomes.append("tool_failure" if block.status == "failed" else "tool_success")
        history = history.parent
    return tuple(outcomes)

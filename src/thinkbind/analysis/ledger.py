"""`Ledger`: the one owner of the analysis state. It stores what the stages return, counts its size and evicts it."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from thinkbind.analysis.archive import TOOL_BYTES, ConversationArchive
from thinkbind.analysis.bugs import add_token_counts
from thinkbind.analysis.eviction import EvictionQueue
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.keys import compute_key, list_reply_keys
from thinkbind.analysis.multi_index import MultiIndex
from thinkbind.analysis.packing import HistoryPacker, PackedHistory
from thinkbind.analysis.records import (
    AnalyzedExchange,
    ExchangeGroup,
    ExchangeId,
    FindingAccumulator,
    IssuedBlock,
    RetentionSample,
)
from thinkbind.analysis.report import MAX_LISTED_BLOCKS, Finding, Severity
from thinkbind.analysis.results import Diagnosis, Replay, Validation
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.records import CompactionBinding, LookupFailure, ThinkingBinding
from thinkbind.binding.state import PREFIX_MISMATCH
from thinkbind.cache import Cache
from thinkbind.protocol.body import THINKING_TYPES

_MAX_BETAS = 100
_MAX_CANDIDATES = 8
_MAX_SETUPS = 10_000
# A bounded ledger continues a longer conversation in a new group, so that archiving one group stays quick.
_MAX_GROUP_EXCHANGES = 1000
_ACTIVE_SHARE = 8  # one part in this many of a bounded ledger is kept uncompressed
_MAX_ACTIVE_BYTES = 32 * 2**20
# Estimated sizes in bytes of the objects in memory.
_CONVERSATION_BYTES = 1200
_EXCHANGE_BYTES = 1500
_NODE_BYTES = 200
_BLOCK_BYTES = 600
_FINDING_BYTES = 1600
_REFERENCE_BYTES = 120  # a block in a set or a list


class LedgerLimits(NamedTuple):
    """The bounds of a ledger in a process that runs indefinitely."""

    max_bytes: int
    max_blocks: float = math.inf


class Ledger:
    """The conversations seen so far, with the blocks that their replies issued.

    With `limits`, idle conversations are compressed, and then forgotten whole. A forgotten block is untraced when it
    comes back. Every lookup sees only the tenant that `select_scope` chose.
    """

    def __init__(self, limits: LedgerLimits | None = None) -> None:
        self.request_count = 0
        self.coverage_counts: Counter[str] = Counter()
        self.betas: set[str] = set()
        self.forgotten_conversation_count = 0
        self.forgotten_block_count = 0
        self.has_unknown_replies = False
        self.revision = 0  # increases when `lookup_binding` changes its answer for a block
        self.scope = ""
        self._was_first_use_read = False
        self._limits = limits
        self._active: OrderedDict[int, ExchangeGroup] = OrderedDict()  # least recently used first
        self._active_sizes: dict[int, int] = {}
        self._active_bytes = 0
        self._touched: set[int] = set()  # since `enforce_limits`
        self._blocks: dict[bytes, IssuedBlock] = {}
        self._exchanges = MultiIndex[AnalyzedExchange]()
        self._first_uses = Cache[tuple[str, bytes, bytes], int](_MAX_SETUPS)
        self._packer = HistoryPacker()
        self._archive = ConversationArchive()
        self._queue = EvictionQueue()
        self._file_local_ids: frozenset[bytes] = frozenset()
        self.ambiguous_ids: frozenset[bytes] = frozenset()
        self._key_prefix = b""
        self._file_prefix = b""
        self._tenant_salt = 0

    @property
    def size_bytes(self) -> int:
        """The estimated size of a bounded ledger."""
        return self._queue.size_bytes + self._archive.shared_bytes

    @property
    def tenant_count(self) -> int:
        """The number of tenants that have a conversation in a bounded ledger."""
        return self._queue.tenant_count

    @property
    def has_global_effects(self) -> bool:
        """Whether the analysis of a conversation may have depended on others that share no key with it."""
        return self.has_unknown_replies or self._was_first_use_read or bool(self._file_local_ids)

    def set_ambiguous_ids(self, block_ids: frozenset[bytes]) -> None:
        """Make the blocks with these ids untraced from the start, since several replies will issue each of them."""
        self.ambiguous_ids = block_ids

    def set_file_local_ids(self, block_ids: frozenset[bytes]) -> None:
        """Make these ids identify a block only within its own file, as those of scrubbed signatures must."""
        self._file_local_ids = block_ids

    def select_scope(self, exchange: Exchange) -> None:
        """Restrict lookups to the tenant of `exchange`, and those of file-local ids to its file."""
        scope = exchange.tenant_id + (exchange.source if self._file_local_ids else "")
        if scope != self.scope:
            self.scope = scope
            self._key_prefix = exchange.tenant_id.encode()
            self._file_prefix = scope.encode()
            self._tenant_salt = compute_key(exchange.tenant_id) if exchange.tenant_id else 0

    # Lookups.

    def get_block(self, block_id: bytes) -> IssuedBlock | None:
        """Return the record of a block, if there is one."""
        key = self._get_block_key(block_id) if self.scope else block_id
        if self._limits and key not in self._blocks:
            self._restore_by_key(hash(key))
        return self._blocks.get(key)

    def lookup_binding(self, block: Block) -> ThinkingBinding | CompactionBinding | LookupFailure:
        """Return what `block` is bound to. This is the `BindingLookup` for traffic with the vendor's signatures."""
        issued = self.get_block(block.digest)
        return issued.binding if issued else LookupFailure.UNSEEN

    def get_conversation(self, conversation_id: int) -> ExchangeGroup | None:
        """Return a conversation, or None if it was evicted."""
        if self._limits and conversation_id in self._archive:
            self._activate(self._archive.restore(conversation_id))
        return self._active.get(conversation_id)

    def get_exchange(self, exchange_id: ExchangeId) -> AnalyzedExchange | None:
        """Return an analyzed exchange, or None if it was evicted."""
        conversation = self.get_conversation(exchange_id.conversation_id)
        return conversation.exchanges[exchange_id.request_index] if conversation else None

    def find_exchanges(self, key: int) -> list[AnalyzedExchange]:
        """Return the exchanges indexed under `key`; of very many, the oldest and the newest few."""
        key ^= self._tenant_salt
        if self._limits:
            self._restore_by_key(key)
        return self._exchanges.find(key, _MAX_CANDIDATES)

    def get_first_use(self, exchange: Exchange) -> int:
        """Return the sequence number of the first request with the system prompt and the tools of `exchange`."""
        self._was_first_use_read = True
        return self._first_uses.get((exchange.tenant_id, exchange.system.digest, exchange.tools.digest)) or 0

    def list_conversations(self) -> list[ExchangeGroup]:
        """Return the conversations that are not archived, in the order of their first requests."""
        return sorted(self._active.values(), key=lambda conversation: min(conversation.exchanges))

    # Updates.

    def add_exchange(self, analyzed: AnalyzedExchange, new_nodes: Sequence[MessageNode] = ()) -> ExchangeGroup:
        """Store an exchange in the conversation that its id names. `new_nodes` are those that only it refers to."""
        exchange = analyzed.exchange
        conversation = self.get_conversation(analyzed.id.conversation_id)
        if conversation is None or (self._limits and len(conversation.exchanges) >= _MAX_GROUP_EXCHANGES):
            analyzed.id = ExchangeId(analyzed.index, analyzed.index)
            conversation = ExchangeGroup(analyzed.index, exchange.tenant_id, size_bytes=_CONVERSATION_BYTES)
        previous = next(reversed(conversation.exchanges.values()), None) if self._limits else None
        conversation.exchanges[analyzed.index] = analyzed
        self._active[conversation.id] = conversation
        analyzed.sequence_number = self.request_count
        self.request_count += 1
        if self._first_uses.get(setup := (exchange.tenant_id, exchange.system.digest, exchange.tools.digest)) is None:
            self._first_uses.put(setup, analyzed.sequence_number)
        if exchange.is_threaded:
            self.coverage_counts["threads"] += 1
        self._add_betas(exchange.betas)
        if isinstance(exchange.stored_history, MessageNode):
            stored = self._packer.pack(exchange.stored_history)
            if isinstance(stored, PackedHistory):
                analyzed.exchange = replace(exchange, stored_history=stored)
                new_nodes = _list_unshared_nodes(new_nodes, previous)
        if self._limits:
            size_bytes = sum(_NODE_BYTES + node.message.size_bytes for node in new_nodes)
            if not previous or previous.exchange.system is not exchange.system:
                size_bytes += _BLOCK_BYTES * len(exchange.system.blocks)
            if not previous or previous.exchange.tools is not exchange.tools:
                size_bytes += TOOL_BYTES * len(exchange.tools.tools)
            self._add_size(conversation, _EXCHANGE_BYTES + size_bytes + len(exchange.error))
        return conversation

    def add_conversations(
        self, conversations: Iterable[ExchangeGroup], coverage_counts: Mapping[str, int], betas: set[str]
    ) -> None:
        """Store complete conversations from another ledger, with its totals. They are reported, but never looked up."""
        for conversation in conversations:
            self._active[conversation.id] = conversation
        for item, count in coverage_counts.items():
            self.coverage_counts[item] += count
        self._add_betas(betas)

    def replace_exchange(self, analyzed: AnalyzedExchange, exchange: Exchange) -> None:
        """Store the completed form of an exchange that was analyzed before its response arrived."""
        analyzed.exchange = replace(exchange, stored_history=analyzed.exchange.stored_history)
        self._add_size(self._get_owner(analyzed), len(exchange.error))

    def index_exchange(self, analyzed: AnalyzedExchange, keys: Iterable[int]) -> None:
        """Make `find_exchanges` return `analyzed` for each of `keys`."""
        salted_keys = tuple([key ^ self._tenant_salt for key in keys])
        for key in salted_keys:
            self._exchanges.add(key, analyzed)
        self.has_unknown_replies |= analyzed.exchange.is_reply_unknown
        if self._limits:
            analyzed.index_keys += salted_keys
            self._add_size(self._get_owner(analyzed), _REFERENCE_BYTES * len(salted_keys))

    def add_reply(self, analyzed: AnalyzedExchange, node: MessageNode, blocks: Iterable[IssuedBlock]) -> None:
        """Store the reply at `node` and the signed `blocks` in it."""
        conversation = self._get_owner(analyzed)
        is_duplicate = False
        for issued in blocks:
            earlier = self.get_block(issued.block.digest)
            if issued.block.digest in self.ambiguous_ids:
                issued.binding = LookupFailure.UNSEEN
            elif earlier and earlier.reply_message:
                if earlier.binding == issued.binding and analyzed.exchange.reply:
                    is_duplicate = True  # the log holds this exchange twice
                    continue
                if earlier.binding != issued.binding:
                    # One signature was issued with two bindings (a mock or a redacted log), so mark it untraced.
                    issued.binding = earlier.binding = LookupFailure.UNSEEN
            self.revision += earlier is not None or issued.block.kind == "compaction"
            self._put_block(conversation, issued)
            if issued.block.kind in THINKING_TYPES:
                analyzed.issued += (issued,)  # without responses, a request that was sent twice has two replies
        analyzed.reply_message = node.message
        if not is_duplicate:
            self.index_exchange(analyzed, list_reply_keys(analyzed, node))
        self._add_size(conversation, node.message.size_bytes)

    def add_unissued_blocks(self, analyzed: AnalyzedExchange, blocks: Iterable[IssuedBlock]) -> None:
        """Store blocks that `analyzed` sent and that no known reply issued."""
        for issued in blocks:
            is_new = self.get_block(issued.block.digest) is None
            self._put_block(self._get_owner(analyzed), issued)
            # A baseline from a request without a response is listed too, since `retract_baselines` may need it.
            if is_new or (issued.was_valid and analyzed.exchange.status is None):
                analyzed.first_seen += (issued,)

    def retract_baselines(self, blocks: Iterable[IssuedBlock]) -> None:
        """Forget the baselines of `blocks`, because the API did not accept the request that they came from."""
        for issued in blocks:
            issued.binding = LookupFailure.UNSEEN
            issued.was_valid = False
            self.revision += 1

    def record_validation(self, analyzed: AnalyzedExchange, validation: Validation) -> None:
        """Store what became of the thinking blocks of a request."""
        conversation = self._get_owner(analyzed)
        for block_id, was_checked, is_valid in validation.sent_blocks:
            if issued := self.get_block(block_id):
                issued.was_sent_back = True
                issued.was_checked |= was_checked
                issued.was_valid |= is_valid
        conversation.reaches_prefix_check |= analyzed.model_checks_prefix and bool(validation.sent_blocks)
        if validation.recorded is not None:
            analyzed.recorded = tuple(validation.recorded[:MAX_LISTED_BLOCKS])
        if validation.failing or validation.block_states:
            known_count = len(conversation.failed_block_ids)
            conversation.failed_block_ids.update(validation.failed_block_ids)
            analyzed.failing = tuple(validation.failing[:MAX_LISTED_BLOCKS])
            analyzed.failing_count = len(validation.failing)
            analyzed.has_prefix_mismatch = any(failing.reason == PREFIX_MISMATCH for failing in validation.failing)
            analyzed.block_states = validation.block_states
            reference_count = len(conversation.failed_block_ids) - known_count + len(analyzed.failing)
            self._add_size(conversation, _REFERENCE_BYTES * (reference_count + len(analyzed.block_states)))

    def record_binding_error(self, analyzed: AnalyzedExchange) -> None:
        """Note that the API refused a request for a thinking block, after which a client may remove thinking."""
        self._get_owner(analyzed).last_binding_error = analyzed.sequence_number

    def record_diagnosis(self, analyzed: AnalyzedExchange, diagnosis: Diagnosis) -> list[Finding]:
        """Add a request's occurrences to its conversation's findings, and return the findings that are new."""
        conversation = self._get_owner(analyzed)
        new_findings = []
        for occurrence in diagnosis.occurrences:
            if occurrence.finding:
                conversation.accumulators[occurrence.cause] = FindingAccumulator(
                    occurrence.finding, occurrence.is_latent, quote=occurrence.quote
                )
            accumulator = conversation.accumulators[occurrence.cause]
            known_count = len(accumulator.block_ids)
            accumulator.block_ids.update(occurrence.block_ids)
            accumulator.request_count += 1
            if occurrence.parent_index is not None:
                counts = (accumulator.cache_rewritten, occurrence.cache_rewritten)
                accumulator.cache_rewritten = add_token_counts(counts)
                accumulator.cache_rewrites.append((occurrence.parent_index, analyzed.index))
                self._add_size(conversation, _REFERENCE_BYTES)
            accumulator.last_request_index = analyzed.index
            self._add_size(conversation, _REFERENCE_BYTES * (len(accumulator.block_ids) - known_count))
            if occurrence.finding:
                new_findings.append(accumulator.build_finding())
                self._add_size(conversation, _FINDING_BYTES)
        for block_id, failure in diagnosis.failures:
            if issued := self.get_block(block_id):
                issued.failure = failure
        return new_findings

    def record_replay(self, analyzed: AnalyzedExchange, replay: Replay, retention: RetentionSample) -> None:
        """Note which replies a request sent back, and how much of their thinking."""
        for resent in replay.new_replies:
            if resent.origin and (origin := self.get_exchange(resent.origin)) and not origin.is_reply_resent:
                self._mark_reply_resent(origin)
                if resent is replay.new_replies[-1]:
                    for outcome in replay.tool_outcomes:
                        self.coverage_counts[outcome] += 1
                    self._get_owner(analyzed).turn_count += replay.starts_turn
        if retention.is_turn:
            self._count_retention(analyzed, retention)
        elif retention.expected_count:
            analyzed.pending_retention = replace(retention, omissions=retention.omissions[-MAX_LISTED_BLOCKS:])
            self._add_size(self._get_owner(analyzed), _REFERENCE_BYTES * len(analyzed.pending_retention.omissions))

    def record_reported_loss(self, conversation: ExchangeGroup, severity: Severity) -> None:
        """Note that a conversation's lost thinking has been reported with `severity`."""
        conversation.reported_loss = severity

    def enforce_limits(self) -> None:
        """Archive and evict conversations until the ledger is within its limits."""
        if not self._limits:
            return
        for conversation in map(self._active.__getitem__, self._touched):
            self._active.move_to_end(conversation.id)
            self._active_bytes += conversation.size_bytes - self._active_sizes.get(conversation.id, 0)
            self._active_sizes[conversation.id] = conversation.size_bytes
            self._queue.record_use(
                conversation.tenant_id, conversation.id, conversation.size_bytes, len(conversation.blocks)
            )
        max_bytes, max_blocks = self._limits
        while self._active_bytes > min(max_bytes // _ACTIVE_SHARE, _MAX_ACTIVE_BYTES) and len(self._active) > len(
            self._touched
        ):
            self._move_to_archive(next(iter(self._active.values())))
        self._touched.clear()
        while self.size_bytes > max_bytes or self._queue.block_count > max_blocks:
            conversation_id, block_count = self._queue.pop()
            if conversation_id in self._archive:
                self._archive.discard(conversation_id)
            else:
                self._deactivate(self._active[conversation_id])
            self.forgotten_conversation_count += 1
            self.forgotten_block_count += block_count

    def _add_betas(self, betas: Set[str]) -> None:
        if betas and len(self.betas) < _MAX_BETAS:
            self.betas |= betas

    def _get_block_key(self, block_id: bytes) -> bytes:
        return (self._file_prefix if block_id in self._file_local_ids else self._key_prefix) + block_id

    def _get_owner(self, analyzed: AnalyzedExchange) -> ExchangeGroup:
        return self._active[analyzed.id.conversation_id]

    def _put_block(self, conversation: ExchangeGroup, issued: IssuedBlock) -> None:
        key = self._get_block_key(issued.block.digest)
        if (earlier := self._blocks.get(key)) and (owner := self._active.get(earlier.origin.conversation_id)):
            del owner.blocks[key]
        self._blocks[key] = conversation.blocks[key] = issued
        self._add_size(conversation, _BLOCK_BYTES)

    def _add_size(self, conversation: ExchangeGroup, size_bytes: int) -> None:
        if self._limits:
            conversation.size_bytes += size_bytes
            self._touched.add(conversation.id)

    def _mark_reply_resent(self, origin: AnalyzedExchange) -> None:
        origin.is_reply_resent = True
        self._get_owner(origin).reaches_prefix_check |= origin.model_checks_prefix
        self._exchanges.move_to_end(origin.position.content_hash ^ self._tenant_salt, origin)
        if origin.exchange.reply and origin.exchange.reply.shapes:
            self.coverage_counts.update(origin.exchange.reply.shapes)
        if origin.pending_retention:
            self._count_retention(origin, origin.pending_retention)
            origin.pending_retention = None

    def _count_retention(self, analyzed: AnalyzedExchange, retention: RetentionSample) -> None:
        conversation = self._get_owner(analyzed)
        conversation.expected_count += retention.expected_count
        conversation.sent_count += retention.sent_count
        conversation.omitting_request_count += bool(retention.omissions)
        for omission in retention.omissions:
            if omission.block.digest not in conversation.omissions:
                conversation.omissions[omission.block.digest] = omission, analyzed.index
                self._add_size(conversation, 2 * _REFERENCE_BYTES)

    def _restore_by_key(self, key: int) -> None:
        if (conversation_id := self._archive.find(key)) is not None:
            self.get_conversation(conversation_id)

    def _activate(self, conversation: ExchangeGroup) -> None:
        """Add a restored conversation, its blocks and its keys to the in-memory indexes."""
        self._active[conversation.id] = conversation
        self._touched.add(conversation.id)
        self._blocks.update(conversation.blocks)
        for analyzed in conversation.exchanges.values():
            for key in analyzed.index_keys:
                self._exchanges.add(key, analyzed)

    def _deactivate(self, conversation: ExchangeGroup) -> None:
        """Remove a conversation, its blocks and its keys from the in-memory indexes."""
        del self._active[conversation.id]
        self._active_bytes -= self._active_sizes.pop(conversation.id)
        for block_key in conversation.blocks:
            self._blocks.pop(block_key, None)
        for analyzed in conversation.exchanges.values():
            for key in analyzed.index_keys:
                self._exchanges.remove(key, analyzed)

    def _move_to_archive(self, conversation: ExchangeGroup) -> None:
        """Archive a conversation under its blocks, and under the keys of the replies that were not sent back yet."""
        self._deactivate(conversation)
        keys = [hash(block_key) for block_key in conversation.blocks]
        for analyzed in conversation.exchanges.values():
            keys += () if analyzed.is_reply_resent else analyzed.index_keys
        size_bytes = self._archive.store(conversation, keys)
        self._queue.resize(conversation.tenant_id, conversation.id, size_bytes, len(conversation.blocks))


def _list_unshared_nodes(nodes: Sequence[MessageNode], previous: AnalyzedExchange | None) -> Sequence[MessageNode]:
    """Return the `nodes` whose messages the history of `previous` does not keep alive already."""
    shared = {node.message for node in previous.exchange.history.iter_backward()} if previous else set()
    return [node for node in nodes if node.message not in shared]

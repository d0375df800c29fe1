"""The records that the ledger keeps. Only `Ledger` assigns their fields.

A record refers to another by index and not by reference. So there are no reference cycles, and each conversation can
be archived or evicted on its own.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.excerpts import Excerpt
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.report import Failing, Finding, Severity, TokenCount
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import Block, Message, MessageNode, TextSpan
from thinkbind.binding.records import CompactionBinding, LookupFailure, ThinkingBinding

SpanPair = tuple[TextSpan | None, TextSpan | None]


class Quote(Struct, frozen=True, gc=False):
    """What a finding can quote of the user's text. It is picklable, and holds only tool names and spans."""

    build_excerpt: Callable[[TextReader], Excerpt] | None
    label: str | None
    spans: SpanPair | None  # of the whole messages before and after the edit


class ExchangeId(Struct, frozen=True, gc=False):
    """Identifies an analyzed exchange in the ledger."""

    conversation_id: int
    request_index: int


class HistoryPosition(Struct, frozen=True, gc=False):
    """Two hashes of a history that do not depend on how its blocks are grouped into messages."""

    content_hash: int = 0  # of the blocks other than thinking
    exact_hash: int = 0  # of all blocks


EMPTY_POSITION = HistoryPosition()


class BlockFailure(NamedTuple):
    """The explanation of a block's last failure. It is reused while `conditions` stay the same."""

    conditions: object
    causes: tuple[Cause, ...]


class IssuedBlock(Struct, eq=False, gc=False):
    """A thinking block or a signed compaction block."""

    binding: ThinkingBinding | CompactionBinding | LookupFailure
    block: Block
    origin: ExchangeId  # the exchange whose reply held it; if that was not seen, the first that sent it
    message_index: int  # in that exchange's history
    reply_message: Message | None = None  # None if the reply was not seen
    was_sent_back: bool = False
    was_checked: bool = False  # False while it stands behind a compaction block whose origin was not seen
    was_valid: bool = False  # in at least one request
    failure: BlockFailure | None = None

    @property
    def is_traced(self) -> bool:
        """Whether the binding is known, and not taken from a baseline."""
        return isinstance(self.binding, ThinkingBinding) and self.binding.model is not None

    @property
    def has_reliable_origin(self) -> bool:
        """Whether `origin` shows a prefix that the block is valid with."""
        return self.reply_message is not None or self.was_valid

    def get_node(self, origin: Exchange) -> MessageNode:
        """Return the node of the message that held the block in `origin`."""
        if self.reply_message:
            return MessageNode(origin.history, self.reply_message)
        return next(node for node in origin.history.iter_backward() if node.index == self.message_index)


class Omission(Struct, frozen=True, gc=False):
    """A thinking block that a request left out of a reply that it sent back."""

    block: Block
    origin_index: int  # of the request whose reply held it
    message_index: int  # of the reply, in the request that left the block out
    reply_key: int  # identifies the reply across the requests of a conversation


class RetentionSample(Struct, frozen=True, gc=False):
    """How much earlier thinking one request holds."""

    expected_count: int = 0
    sent_count: int = 0
    omissions: tuple[Omission, ...] = ()  # oldest first
    is_turn: bool = True  # False if it may be a side call, until its reply is sent back


class TrimState(Struct, frozen=True, gc=False):
    """Whether a request, or those that it continues, cut or rewrote earlier messages."""

    in_request: bool = False
    in_turn: bool = False
    in_previous_turn: bool = False
    excused_reply_keys: frozenset[int] = frozenset()  # of the replies whose thinking was removed with such a cut


class AnalyzedExchange(Struct, eq=False):
    """An exchange with the results of its analysis."""

    id: ExchangeId
    exchange: Exchange
    position: HistoryPosition
    trim_state: TrimState
    sequence_number: int = 0  # its position in the order of analysis, which follows time better than `index` does
    model_checks_prefix: bool = False
    starts_history: bool = False  # it does not extend an earlier request
    index_keys: tuple[int, ...] = ()  # under which a bounded ledger has indexed it

    failing: tuple[Failing, ...] = ()  # at most `MAX_LISTED_BLOCKS`
    failing_count: int = 0
    recorded: tuple[Failing, ...] | None = None  # the API's own verdict, limited likewise
    has_prefix_mismatch: bool = False
    block_states: tuple[tuple[str, int], ...] = ()  # run-length encoded; empty if every thinking block is kept
    first_seen: tuple[IssuedBlock, ...] = ()  # blocks that it sent and that no known reply issued
    pending_retention: RetentionSample | None = None  # while it may be a side call

    reply_message: Message | None = None  # recorded or inferred
    issued: tuple[IssuedBlock, ...] = ()
    is_reply_claimed: bool = False  # some request holds its signatures
    is_reply_resent: bool = False

    @property
    def index(self) -> int:
        """The position of the request in the log."""
        return self.id.request_index


class FindingAccumulator(Struct, eq=False):
    """A finding, and the blocks and requests that it has affected so far."""

    finding: Finding
    is_latent: bool  # so far the API rejects no block because of it
    block_ids: set[bytes] = set()
    request_count: int = 0
    last_request_index: int = -1
    quote: Quote | None = None
    cache_rewritten: TokenCount | None = None
    cache_rewrites: list[tuple[int, int]] = []  # the parent's index and the request's, for each term of that sum

    def build_finding(self) -> Finding:
        """Return a copy of the finding with the current counts."""
        return replace(
            self.finding, blocks=len(self.block_ids), requests=self.request_count, cache_rewritten=self.cache_rewritten
        )


class ExchangeGroup(Struct, eq=False):
    """One conversation: the exchanges that are connected by their replies."""

    id: int  # the index of its first request
    tenant_id: str
    exchanges: dict[int, AnalyzedExchange] = {}  # by request index
    blocks: dict[bytes, IssuedBlock] = {}  # by the ledger's key
    accumulators: dict[Cause, FindingAccumulator] = {}
    turn_count: int = 1
    reaches_prefix_check: bool = False  # a request other than a side call went to a model with the check
    last_binding_error: int = -1  # the sequence number of the last request that the API refused for its thinking
    failed_block_ids: set[bytes] = set()  # refused or dropped
    omissions: dict[bytes, tuple[Omission, int]] = {}  # by block id, each with the first request that left it out
    expected_count: int = 0  # the sums of its retention samples
    sent_count: int = 0
    omitting_request_count: int = 0
    reported_loss: Severity | None = None
    size_bytes: int = 0

    def list_exchanges(self) -> list[AnalyzedExchange]:
        """Return the exchanges in log order."""
        return [analyzed for _, analyzed in sorted(self.exchanges.items())]

"""The values that the stages of the analysis return, and that the ledger stores. All are picklable."""

from collections.abc import Sequence

from msgspec import Struct

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.records import BlockFailure, ExchangeId, HistoryPosition, Omission, Quote
from thinkbind.analysis.report import Failing, Finding, TokenCount
from thinkbind.binding.history import Block, MessageNode


class ResentReply(Struct, frozen=True):
    """An earlier reply as a request holds it."""

    nodes: tuple[MessageNode, ...]  # several if the client split the reply
    origin: ExchangeId | None  # None if the reply was not recognized
    issued_blocks: tuple[Block, ...] = ()  # the thinking that a client must send back with it
    has_changed_prefix: bool = False  # the messages before it differ from those of its request
    is_matched_by_content: bool = False  # or by position, and not by a signature
    is_ambiguous: bool = False  # several conversations have an equal reply at this position

    def list_sent_blocks(self) -> list[tuple[MessageNode, Block]]:
        """Return the blocks of the reply as they were sent, each with its node."""
        return [(node, block) for node in self.nodes for block in node.message.blocks]


class Replay(Struct, frozen=True):
    """What a request sends back of earlier replies."""

    position: HistoryPosition
    new_nodes: Sequence[MessageNode]  # those that no recent request had
    new_replies: Sequence[ResentReply]  # likewise, and always the last reply
    last_origin: ExchangeId | None  # of the last reply that was recognized
    position_before_last_reply: HistoryPosition
    expected_count: int  # thinking blocks in all recognized replies, as they were issued
    omissions: Sequence[Omission]
    tool_outcomes: tuple[str, ...]  # a coverage item for each tool result after the last reply
    starts_turn: bool  # a user message without tool results follows the last reply


class Validation(Struct, frozen=True):
    """What became of the thinking blocks of a request."""

    sent_blocks: Sequence[tuple[bytes, bool, bool]]  # in its new replies: the id, whether checked, whether valid
    failing: Sequence[Failing] = ()
    recorded: Sequence[Failing] | None = None
    failed_block_ids: Sequence[bytes] = ()
    block_states: tuple[tuple[str, int], ...] = ()


class Occurrence(Struct):
    """The appearance of one cause in one request."""

    cause: Cause
    finding: Finding | None  # None if the conversation has the finding already
    is_latent: bool
    block_ids: list[bytes] = []
    quote: Quote | None = None
    cache_rewritten: TokenCount | None = None
    parent_index: int | None = None  # of the request whose cached tokens `cache_rewritten` counts


class Diagnosis(Struct, frozen=True):
    """The causes that a request shows, and the explanation of each block that fails in a new way."""

    occurrences: list[Occurrence]
    failures: list[tuple[bytes, BlockFailure]]

"""Finds the exchanges of a log that can affect each other's analysis, so that all others can be analyzed apart.

Each exchange is reduced to 64-bit keys of three kinds, which cover every lookup that the stages make in the ledger:

- *Ids*, of thinking blocks and tool calls, connect all exchanges that have them.
- *Offers* are the keys under which the ledger may index an exchange.
- *Queries* are the keys that an exchange may look up. A query connects it with the exchanges that offer the key. It is
  ignored if its *guard*, the id of a signed block, is in a recorded reply, because the signature then identifies the
  reply. Otherwise a common text such as "Done." would connect most conversations.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby, repeat
from operator import sub

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.keys import compute_thread_key, list_text_keys, may_be_reply
from thinkbind.binding.history import Block, Message, is_merged
from thinkbind.protocol.body import THINKING_TYPES

_NO_GUARD = 0
_UNANSWERED_SALT = 1
_KEY_MASK = 2**64 - 1
_MAX_EXAMPLE_MESSAGES = 32  # unrelated conversations may start with the same few-shot examples


class LinkedMessage(Struct, eq=False, gc=False):
    """An encoded message, with what it adds to the keys of an exchange. An id is 0 if it has no such block."""

    data: bytes
    role: str
    is_reply: bool
    last_digest: bytes  # of its last block
    ids: list[int]
    content_sum: int  # of the hashes of its blocks other than thinking
    thinking_sum: int
    signed_id: int
    thinking_id: int
    blocks: tuple[Block, ...]  # only of a reply without tool calls, which is identified by its texts


class HistoryKeys(Struct, gc=False):
    """The state after some messages.

    The sums are equal if two `HistoryPosition`s are. They ignore the order of the blocks, which only connects more.
    """

    message_count: int = 0
    content_sum: int = 0
    thinking_sum: int = 0
    first_thinking_id: int = 0
    merged_index: int = -1  # as in a `MessageNode`; it stops at the first thinking block
    merged_role: str = ""
    last_digest: bytes = b""
    # Unless it is 0, an exchange that has this id needs no other key of these messages, if another has added them.
    anchor_id: int = 0


def link_message(message: Message, data: bytes) -> LinkedMessage:
    """Return the keys of `message`, which do not depend on its position, together with its encoded `data`."""
    ids = []
    content_sum = thinking_sum = signed_id = thinking_id = 0
    has_call = False
    for block in message.blocks:
        key = xxh3_64_intdigest(block.digest)
        if block.kind in THINKING_TYPES:
            ids.append(key)
            thinking_sum += key
            thinking_id = thinking_id or key
        else:
            content_sum += key
            if block.kind == "tool_use":
                ids.append(xxh3_64_intdigest(block.call_id.encode()))
                has_call = True
            elif block.status == "signed":
                ids.append(key)
        if not signed_id and block.status == "signed":
            signed_id = key
    is_reply = may_be_reply(message, True)
    return LinkedMessage(
        data,
        message.role,
        is_reply,
        message.blocks[-1].digest if message.blocks else b"",
        ids,
        content_sum,
        thinking_sum,
        signed_id,
        thinking_id,
        message.blocks if is_reply and not has_call else (),
    )


class LinkTable:
    """The keys of consecutive exchanges, in flat arrays. An *owner* is the index of an exchange in this table.

    For each exchange, call `add_messages` for the parts of its history, and then `add_exchange`.
    """

    def __init__(self) -> None:
        self.ids = array("Q")
        self.id_ends = array("Q")  # for each exchange, the length of `ids` after it
        self.offers = array("Q")  # key, owner, key, owner, ...
        self.queries = array("Q")  # key, owner, guard, ...
        self.issued_ids = array("Q")

    def add_messages(self, history: HistoryKeys, messages: Sequence[LinkedMessage]) -> HistoryKeys:
        """Add the anchor of `history` and the keys of the `messages` after it. Return the state after those."""
        owner = len(self.id_ends)
        content_sum = history.content_sum
        thinking_sum = history.thinking_sum
        first_thinking_id = history.first_thinking_id
        merged_index = history.merged_index
        merged_role = history.merged_role
        last_digest = history.last_digest
        if anchor_id := history.anchor_id:
            self.ids.append(anchor_id)
        for message in messages:
            if not first_thinking_id:
                first_thinking_id = message.thinking_id
                if merged_index < 0 or not is_merged(message.role, merged_role):
                    merged_index += 1
                    merged_role = message.role
            if message.ids:
                self.ids.fromlist(message.ids)
                anchor_id = message.ids[0]
                thinking_sum += message.thinking_sum
            if message.is_reply:
                self.queries.fromlist([content_sum & _KEY_MASK, owner, message.signed_id])
                if message.blocks:
                    for key in list_text_keys(message.blocks, last_digest):
                        self.queries.fromlist([key, owner, message.signed_id])
            content_sum += message.content_sum
            last_digest = message.last_digest
        message_count = history.message_count + len(messages)
        return HistoryKeys(
            message_count,
            content_sum,
            thinking_sum,
            first_thinking_id,
            merged_index,
            merged_role,
            last_digest,
            anchor_id,
        )

    def add_chunk(self, history: HistoryKeys, messages: Sequence[LinkedMessage]) -> HistoryKeys:
        """Do what `add_messages` does for `messages` that later exchanges may skip. A long history gets an anchor."""
        history = self.add_messages(history, messages)
        if not history.anchor_id and history.message_count > _MAX_EXAMPLE_MESSAGES:
            history.anchor_id = history.content_sum & _KEY_MASK or 1
            self.ids.append(history.anchor_id)
        return history

    def add_exchange(
        self, exchange: Exchange, history: HistoryKeys, reply: LinkedMessage | None, reply_id: str
    ) -> None:
        """Add the remaining keys of an exchange with `history` and `reply`. `exchange` gives everything else."""
        owner = len(self.id_ends)
        unanswered_key = (history.content_sum + history.thinking_sum + _UNANSWERED_SALT) & _KEY_MASK
        self.offers.fromlist([history.content_sum & _KEY_MASK, owner])
        self.queries.fromlist([unanswered_key, owner, _NO_GUARD])
        if history.first_thinking_id:  # the loosest key in `origins`
            key = xxh3_64_intdigest(exchange.system.digest, history.merged_index)
            self.queries.fromlist([key, owner, history.first_thinking_id])
        if exchange.previous_message_id:
            self.queries.fromlist([compute_thread_key(exchange.previous_message_id), owner, _NO_GUARD])
        if reply:
            self.ids.fromlist(reply.ids)
            if reply.signed_id:
                self.issued_ids.append(reply.signed_id)
            keys = list_text_keys(reply.blocks, history.last_digest) if reply.blocks else []
            if exchange.is_threaded:
                keys.append(compute_thread_key(reply_id))
        else:
            keys = [unanswered_key]
            if exchange.is_reply_unknown and not history.first_thinking_id:
                merged_index = history.merged_index + (history.merged_role != "assistant")
                keys.append(xxh3_64_intdigest(exchange.system.digest, merged_index))
        for key in keys:
            self.offers.fromlist([key, owner])
        self.id_ends.append(len(self.ids))


def find_components(tables: Sequence[LinkTable]) -> list[int]:
    """Return, for each exchange of the concatenated `tables`, the index of the first exchange connected to it."""
    parents = list(range(sum(len(table.id_ends) for table in tables)))
    for first, second in _iter_connections(tables):
        while (parent := parents[first]) != first:
            parents[first] = first = parents[parent]
        while (parent := parents[second]) != second:
            parents[second] = second = parents[parent]
        if first < second:
            parents[second] = first
        else:
            parents[first] = second
    for index, parent in enumerate(parents):  # a parent precedes its children, so it points to its root already
        parents[index] = parents[parent]
    return parents


def _iter_connections(tables: Sequence[LinkTable]) -> Iterator[tuple[int, int]]:
    """Yield pairs of exchange indexes that must be analyzed together."""
    starts = [0]
    for table in tables:
        starts.append(starts[-1] + len(table.id_ends))
    numbered_tables = list(zip(starts, tables, strict=False))
    issued_ids = set(chain.from_iterable(table.issued_ids for table in tables))
    queries = array("Q")  # key, exchange index, ...
    for start, table in numbered_tables:
        for key, owner, guard in zip(*[iter(table.queries)] * 3, strict=True):
            if guard not in issued_ids:
                queries.fromlist([key, start + owner])
    del issued_ids
    query_keys = set(queries[::2])
    first_offers: dict[int, int] = {}
    for start, table in numbered_tables:
        for key, owner in zip(*[iter(table.offers)] * 2, strict=True):
            if key in query_keys:
                yield first_offers.setdefault(key, start + owner), start + owner
    for key, index in zip(*[iter(queries)] * 2, strict=True):
        if key in first_offers:
            yield first_offers[key], index
    del query_keys, first_offers, queries
    first_owners: dict[int, int] = {}
    for start, table in numbered_tables:
        id_counts = map(sub, table.id_ends, chain([0], table.id_ends))
        owners = list(chain.from_iterable(map(repeat, count(start), id_counts)))
        pairs = zip(map(first_owners.setdefault, table.ids, owners), owners, strict=True)
        yield from (pair for pair, _ in groupby(pairs) if pair[0] != pair[1])

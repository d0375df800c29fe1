"""Analyzes a whole log in an order in which each reply is known before it comes back, whatever the log's own order."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from thinkbind.analysis.analyzer import AnalysisResult, TrafficAnalyzer
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.keys import advance_position, list_content_keys
from thinkbind.analysis.origins import OriginMatching, find_reply_slot
from thinkbind.analysis.recorded import is_thinking_error
from thinkbind.analysis.records import HistoryPosition
from thinkbind.binding.history import MessageNode
from thinkbind.cache import Cache

_MAX_CACHED_POSITIONS = 100_000
_get_digest = attrgetter("digest")


def analyze_in_dependency_order(
    analyzer: TrafficAnalyzer, exchanges: list[Exchange], request_indexes: Sequence[int] | None = None
) -> Iterator[AnalysisResult]:
    """Analyze each exchange after those that it depends on, and otherwise by time or, without times, as given.

    `request_indexes` has the position of each exchange in the log, if `exchanges` are only a part of it.
    """
    exchanges, request_indexes = sort_by_time(exchanges, request_indexes or range(len(exchanges)))
    graph = _DependencyGraph(exchanges)
    analyzer.ledger.set_ambiguous_ids(graph.remove_ambiguous_ids())
    analyzer.ledger.set_file_local_ids(graph.find_file_local_ids())
    is_visited = bytearray(len(exchanges))
    for first_index in range(len(exchanges)):
        if is_visited[first_index]:
            continue
        is_visited[first_index] = True
        stack = [(first_index, graph.iter_dependencies(first_index))]
        while stack:
            index, dependencies = stack[-1]
            for dependency in dependencies:
                if not is_visited[dependency]:
                    is_visited[dependency] = True
                    stack.append((dependency, graph.iter_dependencies(dependency)))
                    break
            else:
                stack.pop()
                is_claimed, matching = graph.claim_reply(index)
                yield analyzer.analyze(
                    exchanges[index], request_indexes[index], is_reply_claimed=is_claimed, origin_matching=matching
                )


def sort_by_time(exchanges: list[Exchange], request_indexes: Sequence[int]) -> tuple[list[Exchange], Sequence[int]]:
    """Return `exchanges` and their `request_indexes` in time order, or as they are if some have no timestamp."""
    timestamps = [exchange.timestamp for exchange in exchanges if exchange.timestamp is not None]
    if len(timestamps) < len(exchanges):
        return exchanges, request_indexes
    order = sorted(range(len(exchanges)), key=timestamps.__getitem__)
    return list(map(exchanges.__getitem__, order)), list(map(request_indexes.__getitem__, order))


class _DependencyGraph:
    """Finds the exchanges that must be analyzed before another. The indexes for rare cases are built on first use."""

    def __init__(self, exchanges: list[Exchange]) -> None:
        self._exchanges = exchanges
        self._positions = Cache[MessageNode, HistoryPosition](_MAX_CACHED_POSITIONS)
        self._issuers: defaultdict[bytes | str, list[int]] = defaultdict(list)  # by block id or thread's reply id
        # By block id and file: the issuer with the shortest history, and the issuers that were not yielded yet.
        self._repeated_issuers: dict[bytes, dict[str, tuple[int, deque[int]]]] = {}
        self._claimed_ids: set[bytes] = set()
        self._by_reply_key: dict[int, list[int]] | None = None
        self._by_last_thinking: dict[Hashable, list[int]] | None = None
        self._baselines: dict[bytes, int] = {}
        self._continuations: dict[Hashable, set[bytes]] | None = None
        self._failed_openings: dict[HistoryPosition, list[int]] = {}  # first requests that got an error
        self._refusals: dict[Hashable, list[int]] = {}  # requests refused for their thinking, by `_get_retry_key`
        for index, exchange in enumerate(exchanges):
            if exchange.error and exchange.timestamp is None and is_thinking_error(exchange.error):
                self._refusals.setdefault(self._get_retry_key(exchange), []).insert(0, index)
            if node := _find_last_signed_node(exchange.history):
                self._claimed_ids.update(map(_get_digest, node.message.blocks))
            if exchange.error and not _find_last_reply_node(exchange.history):
                self._failed_openings.setdefault(self._get_position(exchange.history), []).insert(0, index)
            if reply := exchange.reply:
                for block in reply.message.blocks:
                    if block.status == "signed":
                        self._issuers[block.digest].append(index)
                if exchange.is_threaded:
                    self._issuers[reply.id].append(index)

    def remove_ambiguous_ids(self) -> frozenset[bytes]:
        """Forget and return the ids of the stand-in signatures that replies with different prefixes share.

        A reader derives a stand-in from the reply's content, so such an id identifies no reply, in any file.
        """
        block_ids = set()
        for block_id, indexes in self._issuers.items():
            if len(indexes) > 1 and isinstance(block_id, bytes):
                issuers = [self._exchanges[index] for index in indexes]
                is_stand_in = any(issuer.limitations or issuer.has_assumed_thinking for issuer in issuers)
                if is_stand_in and len({(issuer.model, self._get_prefix_key(issuer)) for issuer in issuers}) > 1:
                    block_ids.add(block_id)
        for block_id in block_ids:
            del self._issuers[block_id]
        return frozenset(block_ids)

    def find_file_local_ids(self) -> frozenset[bytes]:
        """Return the ids of the blocks that replies with different prefixes issued in different files."""
        return frozenset(
            block_id
            for block_id, indexes in self._issuers.items()
            if len(indexes) > 1
            and isinstance(block_id, bytes)
            and len({self._exchanges[index].source for index in indexes}) > 1
            and len({self._get_prefix_key(self._exchanges[index]) for index in indexes}) > 1
        )

    def claim_reply(self, index: int) -> tuple[bool, OriginMatching]:
        """Return whether some request continues an exchange exactly, and how loosely another may be matched with it."""
        exchange = self._exchanges[index]
        if not exchange.is_reply_unknown:
            for block in exchange.reply.message.blocks if exchange.reply else ():
                if block.status == "signed" and block.digest in self._claimed_ids:
                    return True, OriginMatching.EXACT
            return False, OriginMatching.EXACT
        # A request that was sent several times is claimed once for each distinct reply to it.
        replies = self._get_continuations().get(self._get_prefix_key(exchange))
        if replies:
            replies.pop()
            return True, OriginMatching.EXACT
        return False, OriginMatching.APPROXIMATE if replies is None else OriginMatching.SAME_MESSAGES

    def iter_dependencies(self, index: int) -> Iterator[int]:
        """Yield the exchanges behind the last reply of a request. They depend on the earlier ones in turn."""
        exchange = self._exchanges[index]
        if exchange.previous_message_id:
            yield from self._issuers.get(exchange.previous_message_id, ())
            return
        signed_node = _find_last_signed_node(exchange.history)
        is_traced = False
        if signed_node:
            for block in (*signed_node.message.blocks, *signed_node.first_message.blocks[:1]):
                if issuers := self._issuers.get(block.digest):
                    is_traced |= block.kind != "compaction" or block in signed_node.message.blocks
                    yield from issuers if len(issuers) == 1 else self._iter_earlier_issuers(block.digest, exchange)
            if not is_traced:
                yield from self._iter_possible_origins(exchange, signed_node)
        reply_node = _find_last_reply_node(exchange.history)
        if reply_node is None and self._failed_openings and not exchange.error:  # it may be their retry
            yield from _drain(self._failed_openings.get(self._get_position(exchange.history), []))
        if reply_node and not (is_traced and reply_node is signed_node):
            for key in (self._get_position(reply_node.parent).content_hash, *list_content_keys(reply_node)):
                yield from _drain(self._get_reply_key_index().get(key, []))
        if self._refusals and not exchange.error and (refusals := self._refusals.get(self._get_retry_key(exchange))):
            refused_history = self._exchanges[refusals[-1]].history
            # A request with fewer thinking blocks than a refused one is its retry.
            if len(exchange.history.list_thinking_blocks()) < len(refused_history.list_thinking_blocks()):
                yield from _drain(refusals)

    def _iter_earlier_issuers(self, block_id: bytes, exchange: Exchange) -> Iterator[int]:
        """Yield the issuers of a repeated signature that are in the file of `exchange` and have shorter histories.

        The ledger then knows that the signature is repeated before it validates `exchange` against the wrong issuer.
        If that file has no such issuer, its shortest is yielded, or else the first in the log.
        """
        issuers = self._issuers[block_id]
        if (by_source := self._repeated_issuers.get(block_id)) is None:
            by_source = self._repeated_issuers[block_id] = {}
            for index in sorted(issuers, key=lambda index: self._exchanges[index].history.index):
                by_source.setdefault(self._exchanges[index].source, (index, deque()))[1].append(index)
        if (entry := by_source.get(exchange.source)) is None:
            yield issuers[0]
            return
        shortest_index, pending = entry
        yield shortest_index
        while pending and self._exchanges[pending[0]].history.index < exchange.history.index:
            yield pending.popleft()

    def _iter_possible_origins(self, exchange: Exchange, node: MessageNode) -> Iterator[int]:
        """Yield the requests that may have issued the untraced blocks at `node`, and then their baseline."""
        if self._by_last_thinking is None:
            self._by_last_thinking = {}
            order = [(other.is_accepted, -other.history.index, -index) for index, other in enumerate(self._exchanges)]
            for index in sorted(range(len(order)), key=order.__getitem__):  # the best baseline is last
                slot = find_reply_slot(self._exchanges[index].history)
                for key in (slot, slot[1]):
                    self._by_last_thinking.setdefault(key, []).append(index)
                self._baselines[slot[1]] = index
        _, block_id = find_reply_slot(exchange.history)
        slot = find_reply_slot(node.parent)
        # The previous block also finds the origin of a trimmed request, unless there is none or a mock repeats it.
        yield from _drain(self._by_last_thinking.get(slot if slot[1] in (b"", block_id) else slot[1], []))
        if block_id:
            yield self._baselines[block_id]

    def _get_reply_key_index(self) -> dict[int, list[int]]:
        if self._by_reply_key is None:
            self._by_reply_key = {}
            for index, exchange in reversed(list(enumerate(self._exchanges))):
                keys = [self._get_position(exchange.history).content_hash]
                if exchange.reply:
                    keys += list_content_keys(MessageNode(exchange.history, exchange.reply.message))
                for key in keys:
                    self._by_reply_key.setdefault(key, []).append(index)
        return self._by_reply_key

    def _get_continuations(self) -> dict[Hashable, set[bytes]]:
        if self._continuations is None:
            self._continuations = {}
            for exchange in self._exchanges:
                if (node := _find_last_reply_node(exchange.history)) and node.message.blocks:
                    key = self._get_prefix_key(exchange, node.parent)
                    self._continuations.setdefault(key, set()).add(node.message.blocks[0].digest)
        return self._continuations

    def _get_prefix_key(self, exchange: Exchange, history: MessageNode | None = None) -> Hashable:
        return exchange.system.digest, exchange.tools.digest, self._get_position(history or exchange.history)

    def _get_retry_key(self, exchange: Exchange) -> Hashable:
        """Return a key that is equal for requests that differ only in their thinking."""
        return exchange.system.digest, exchange.tools.digest, self._get_position(exchange.history).content_hash

    def _get_position(self, history: MessageNode) -> HistoryPosition:
        new_nodes = []
        while (position := self._positions.get(history)) is None and history.index >= 0:
            new_nodes.append(history)
            history = history.parent
        position = position or HistoryPosition()
        for node in reversed(new_nodes):
            position = self._positions.put(node, advance_position(position, node.message))
        return position


def _drain(indexes: list[int]) -> Iterator[int]:
    """Yield and remove `indexes` from the end, so that a large group is traversed only once."""
    while indexes:
        yield indexes.pop()


def _find_last_signed_node(node: MessageNode) -> MessageNode | None:
    while node.index >= 0:
        for block in node.message.blocks:
            if block.status == "signed":
                return node
        node = node.parent
    return None


def _find_last_reply_node(node: MessageNode) -> MessageNode | None:
    """Return the first message of the last run of assistant messages up to `node`."""
    while node.index >= 0 and (node.message.role != "assistant" or node.parent.message.role == "assistant"):
        node = node.parent
    return node if node.index >= 0 else None

"""`StructureCache`: analyzes a short conversation once for all conversations that have its `structure`.

An agent with fixed steps repeats a few short conversations with other texts, and the analysis of such a request takes
as long as reading it. The cache holds no rule: it copies the analyzer's records, and points them at other
exchanges. A report reads the locations, times, owners and token counts from those.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.bugs import add_token_counts
from thinkbind.analysis.causes.finding import locate_finding
from thinkbind.analysis.components import Component
from thinkbind.analysis.cost import count_rewritten_cache
from thinkbind.analysis.excerpts import Excerpt
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.ordering import analyze_in_dependency_order
from thinkbind.analysis.records import ExchangeGroup, ExchangeId, FindingAccumulator, Quote
from thinkbind.analysis.structure import Structure, compute_structure, depends_on_more_than_structure
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import TextSpan
from thinkbind.binding.models import Rules
from thinkbind.cache import Cache

_MAX_CACHED_REQUESTS = 8000
_get_text_span = attrgetter("text_span")


class _Analysis(NamedTuple):
    """The records of the exchanges at `request_indexes`, whose structure has its parts at `text_spans`."""

    conversations: list[ExchangeGroup] | None  # None if they are not valid for other exchanges
    coverage_counts: Counter[str]
    betas: set[str]
    request_indexes: Sequence[int]
    text_spans: list[TextSpan]


class _TrackingReader(Struct):
    """A `TextReader` that records whether it was used."""

    reader: TextReader
    was_used: bool = False

    def read_bytes(self, text_span: TextSpan) -> bytes:
        self.was_used = True
        return self.reader.read_bytes(text_span)


class _SpanMap(Struct, gc=False):
    """Maps each of `old_spans` to the item of `new_spans` at its index. Few are ever looked up."""

    old_spans: list[TextSpan]
    new_spans: list[TextSpan]

    def __getitem__(self, span: TextSpan) -> TextSpan:
        return self.new_spans[self.old_spans.index(span)]


class _RedirectedReader(Struct):
    """A `TextReader` that reads `span_map[span]` instead of each span."""

    reader: TextReader
    span_map: _SpanMap

    def read_bytes(self, text_span: TextSpan) -> bytes:
        return self.reader.read_bytes(self.span_map[text_span])


class StructureCache:
    """Analyzes components by their structure. Threads may share it.

    All calls must have equal rules, and either all or none a text reader.
    """

    def __init__(self) -> None:
        self._analyses = Cache[bytes, _Analysis](_MAX_CACHED_REQUESTS, lambda entry: len(entry.request_indexes))

    def add_repeated_components(self, analyzer: TrafficAnalyzer, components: Sequence[Component]) -> list[Component]:
        """Add the `components` whose structure repeats to the ledger of `analyzer`, for its report. Return the others.

        A new entry costs more than the analysis itself. Which are added does not depend on the state of the cache.
        """
        structures = [compute_structure(component.exchanges) for component in components]
        counts = Counter(structure.key for structure in structures if structure)
        return [
            component
            for component, structure in zip(components, structures, strict=True)
            if not (structure and counts[structure.key] > 1 and self._try_add_component(analyzer, component, structure))
        ]

    def _try_add_component(self, analyzer: TrafficAnalyzer, component: Component, structure: Structure) -> bool:
        """Add the conversations of `component`, or return False if their analysis depends on more than `structure`."""
        analysis = self._analyses.get(structure.key) or self._analyses.put(
            structure.key, _analyze_in_isolation(analyzer.rules, analyzer.text_reader, component, structure)
        )
        if analysis.conversations is None:
            return False
        conversations = _copy_conversations(analysis, component, structure)
        analyzer.ledger.add_conversations(conversations, analysis.coverage_counts, analysis.betas)
        return True


def _analyze_in_isolation(
    rules: Rules, text_reader: TextReader | None, component: Component, structure: Structure
) -> _Analysis:
    """Analyze `component`, which has `structure`, in a new ledger."""
    reader = _TrackingReader(text_reader) if text_reader else None
    analyzer = TrafficAnalyzer(rules, text_reader=reader)
    for _ in analyze_in_dependency_order(analyzer, *component):
        pass
    ledger = analyzer.ledger
    has_read_text = reader is not None and reader.was_used
    is_reusable = not (
        has_read_text or ledger.has_global_effects or depends_on_more_than_structure(component.exchanges)
    )
    conversations = ledger.list_conversations() if is_reusable else None
    text_spans = list(map(_get_text_span, structure.parts))
    return _Analysis(conversations, ledger.coverage_counts, ledger.betas, component.request_indexes, text_spans)


def _copy_conversations(analysis: _Analysis, component: Component, structure: Structure) -> list[ExchangeGroup]:
    """Return the conversations of `analysis` for another `component`. They keep the block ids of `analysis`."""
    new_indexes = dict(zip(analysis.request_indexes, component.request_indexes, strict=True))
    new_exchanges = dict(zip(analysis.request_indexes, component.exchanges, strict=True))
    copies = []
    for conversation in analysis.conversations or ():
        conversation_id = new_indexes[conversation.id]
        copy = replace(conversation, id=conversation_id, exchanges={})
        for old_index, analyzed in conversation.exchanges.items():
            index = new_indexes[old_index]
            exchange_id = ExchangeId(conversation_id, index)
            copy.exchanges[index] = replace(analyzed, id=exchange_id, exchange=new_exchanges[old_index])
        if conversation.omissions:
            copy.omissions = {
                block_id: (replace(omission, origin_index=new_indexes[omission.origin_index]), new_indexes[index])
                for block_id, (omission, index) in conversation.omissions.items()
            }
        if conversation.accumulators:
            new_spans = _SpanMap(analysis.text_spans, list(map(_get_text_span, structure.parts)))
            copy.accumulators = {
                cause: _copy_accumulator(accumulator, new_indexes, new_exchanges, new_spans)
                for cause, accumulator in conversation.accumulators.items()
            }
        copies.append(copy)
    return copies


def _copy_accumulator(
    accumulator: FindingAccumulator,
    new_indexes: dict[int, int],
    new_exchanges: dict[int, Exchange],
    new_spans: _SpanMap,
) -> FindingAccumulator:
    """Return `accumulator` for other exchanges. Each mapping is keyed by the old request index or span."""
    finding = replace(accumulator.finding)
    origin_index = None if finding.origin is None else new_indexes[finding.origin]
    locate_finding(finding, new_exchanges[finding.request], new_indexes[finding.request], origin_index)
    rewrites = accumulator.cache_rewrites
    return replace(
        accumulator,
        finding=finding,
        last_request_index=new_indexes[accumulator.last_request_index],
        quote=accumulator.quote and _redirect_quote(accumulator.quote, new_spans),
        cache_rewrites=[(new_indexes[parent], new_indexes[index]) for parent, index in rewrites],
        cache_rewritten=add_token_counts(
            [count_rewritten_cache(new_exchanges[parent], new_exchanges[index]) for parent, index in rewrites]
        ),
    )


def _redirect_quote(quote: Quote, new_spans: _SpanMap) -> Quote:
    spans = quote.spans and (quote.spans[0] and new_spans[quote.spans[0]], quote.spans[1] and new_spans[quote.spans[1]])
    return Quote(quote.build_excerpt and partial(_build_excerpt, quote.build_excerpt, new_spans), quote.label, spans)


def _build_excerpt(
    build_excerpt: Callable[[TextReader], Excerpt], new_spans: _SpanMap, text_reader: TextReader
) -> Excerpt:
    return build_excerpt(_RedirectedReader(text_reader, new_spans))

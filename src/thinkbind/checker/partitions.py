"""The second phase of a check: analyzes the spooled exchanges in partitions that hold whole conversations."""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, repeat
from typing import NamedTuple

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.components import Component, list_components, merge_components
from thinkbind.analysis.links import find_components
from thinkbind.analysis.merging import merge_reports
from thinkbind.analysis.ordering import analyze_in_dependency_order
from thinkbind.analysis.outcome import ReportFacts
from thinkbind.analysis.quotes import Quotes, add_excerpt, add_whole_messages, collect_quotes, select_quotes
from thinkbind.analysis.records import ExchangeGroup, Quote
from thinkbind.analysis.report import Report
from thinkbind.analysis.structure_cache import StructureCache
from thinkbind.analysis.summary import build_report
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import TextSpan
from thinkbind.binding.models import Rules
from thinkbind.checker.executors import Executor
from thinkbind.checker.reading import ShardIndex
from thinkbind.checker.spool.loader import ExchangeLoader

# It must not depend on the number of jobs: equal partitions are what makes the reports equal.
PARTITION_REQUEST_COUNT = 1000


class Partition(NamedTuple):
    """The exchanges of some conversations, in log order. Each array has one item for each exchange."""

    request_indexes: "array[int]"
    roots: "array[int]"  # equal for the exchanges that can affect each other's analysis
    offsets: "array[int]"
    sizes: "array[int]"
    line_offsets: "array[int]"

    def iter_spans(self) -> Iterator[TextSpan]:
        """Yield the span of each record."""
        return zip(self.offsets, self.sizes, repeat(b""))


class AnalysisOptions(NamedTuple):
    """The settings of the analysis."""

    rules: Rules
    allowed_causes: Collection[str]
    include_content: bool
    check_id: bytes  # the tasks of one check share a cache in each process


def build_partitions(indexes: Sequence[ShardIndex]) -> list[Partition]:
    """Return the partitions of the exchanges in `indexes`, in the order of their first requests."""
    roots = find_components([index.records.links for index in indexes])
    members: list[list[int]] = []
    members_by_root = {}
    request_count = PARTITION_REQUEST_COUNT
    for root, component_size in Counter(roots).items():
        if request_count >= PARTITION_REQUEST_COUNT:
            members.append([])
            request_count = 0
        members_by_root[root] = members[-1]
        request_count += component_size
    for request_index, root in enumerate(roots):
        members_by_root[root].append(request_index)
    columns = (
        roots,
        array("Q", chain.from_iterable(index.records.offsets for index in indexes)),
        array("Q", chain.from_iterable(index.records.sizes for index in indexes)),
        array("Q", chain.from_iterable(repeat(index.line_offset, len(index.records.offsets)) for index in indexes)),
    )
    return [
        Partition(array("Q", requests), *(array("Q", map(column.__getitem__, requests)) for column in columns))
        for requests in members
    ]


def analyze_partitions(
    partitions: Sequence[Partition],
    executor: Executor,
    options: AnalysisOptions,
    facts: ReportFacts,
    on_progress: Callable[[int], object],
) -> Report:
    """Return the report on all `partitions`. Text is read only for the findings that the report quotes."""
    reports = []
    quotes: dict[tuple[int, str], Quote] = {}
    for part, part_quotes in executor.run_readers(partial(_build_partial_report, options=options), partitions):
        on_progress(part.requests)
        reports.append(part)
        quotes.update(part_quotes)
    _get_structure_cache.cache_clear()
    report = merge_reports(reports, facts, [partition.request_indexes for partition in partitions], in_place=True)
    if selected := select_quotes(report.findings, quotes):
        reader = executor.open_reader(
            text_spans=[span for quote in selected.values() for span in quote.spans or () if span]
        )
        for finding in report.findings:
            if quote := selected.get((finding.request, finding.cause)):
                add_excerpt(finding, quote, reader)
        add_whole_messages(report.findings, selected, reader)
    return report


def load_conversations(
    report: Report,
    numbers: Collection[int],
    partitions: Sequence[Partition],
    executor: Executor,
    options: AnalysisOptions,
) -> list[ExchangeGroup]:
    """Return the conversations of `report`, by analyzing their partitions again. Those not in `numbers` are empty."""
    conversations = [ExchangeGroup(0, "")] * report.conversations if numbers else []
    numbers_by_request = {report.by_conversation[number].first_request: number for number in numbers}
    for partition in partitions if numbers else ():
        if not numbers_by_request.keys().isdisjoint(partition.request_indexes):
            reader = executor.open_reader(record_spans=partition.iter_spans())
            analyzer = _analyze_partition(reader, partition, options, None)  # a timeline needs the real block ids
            for conversation in analyzer.ledger.list_conversations():
                if (number := numbers_by_request.get(min(conversation.exchanges))) is not None:
                    conversations[number] = conversation
    return conversations


@lru_cache(maxsize=1)
def _get_structure_cache(check_id: bytes) -> StructureCache:
    """Return this process's cache for the check `check_id`. Another check may have other rules, and gets a new one."""
    return StructureCache()


def _analyze_partition(
    reader: TextReader, partition: Partition, options: AnalysisOptions, cache: StructureCache | None
) -> TrafficAnalyzer:
    """Return an analyzer with the conversations of `partition`. Those from `cache` have another's block ids."""
    loader = ExchangeLoader(reader, len(partition.offsets))
    exchanges = loader.load_exchanges(partition.iter_spans(), partition.line_offsets)
    components = list_components(exchanges, partition.request_indexes, partition.roots)
    create_analyzer = partial(TrafficAnalyzer, options.rules, text_reader=reader if options.include_content else None)
    if cache and not any(exchange.is_reply_unknown for exchange in exchanges):  # those have global effects
        analyzer = create_analyzer()
        uncached = cache.add_repeated_components(analyzer, components)
        _analyze_components(analyzer, uncached)
        if len(uncached) == len(components) or not analyzer.ledger.has_global_effects:
            return analyzer
    analyzer = create_analyzer()
    _analyze_components(analyzer, components)
    return analyzer


def _analyze_components(analyzer: TrafficAnalyzer, components: Sequence[Component]) -> None:
    for _ in analyze_in_dependency_order(analyzer, *merge_components(components)):
        pass


def _build_partial_report(reader: TextReader, partition: Partition, options: AnalysisOptions) -> tuple[Report, Quotes]:
    analyzer = _analyze_partition(reader, partition, options, _get_structure_cache(options.check_id))
    conversations = analyzer.ledger.list_conversations()
    report = build_report(analyzer, conversations, options.allowed_causes)
    return report, collect_quotes(report.findings, conversations)

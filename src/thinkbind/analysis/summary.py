"""Builds the `Report` from the ledger."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timezone

from thinkbind.analysis.analyzer import TrafficAnalyzer
from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.thinking.classifier import find_lost_thinking
from thinkbind.analysis.client_summaries import count_client_summaries
from thinkbind.analysis.completion import complete_report
from thinkbind.analysis.cost import count_lost_thinking
from thinkbind.analysis.outcome import NO_FACTS, ReportFacts
from thinkbind.analysis.quotes import add_whole_messages, collect_quotes
from thinkbind.analysis.records import AnalyzedExchange, ExchangeGroup
from thinkbind.analysis.report import (
    Blocks,
    ConversationSummary,
    Coverage,
    ExchangeSummary,
    Finding,
    Report,
    TokenCount,
    TrafficCounts,
)
from thinkbind.analysis.retention import compute_retention
from thinkbind.binding.records import LookupFailure

_MAX_TIMESTAMP = 2**34  # within the range of `datetime` on every platform
_EFFECTS_THAT_LOSE_THINKING = ("refused", "dropped")


def build_report(
    analyzer: TrafficAnalyzer,
    conversations: Sequence[ExchangeGroup],
    allowed_causes: Collection[str] = (),
    facts: ReportFacts = NO_FACTS,
) -> Report:
    """Return the report on `conversations`, numbered in that order. `allowed_causes` count as warnings."""
    blocks = Blocks()
    counts = TrafficCounts()
    findings = []
    summaries = []
    exchanges: dict[int, AnalyzedExchange] = {}
    exchange_summaries: dict[int, ExchangeSummary] = {}
    for number, conversation in enumerate(conversations):
        members = conversation.list_exchanges()
        for analyzed in members:
            index = analyzed.id.request_index
            exchanges[index] = analyzed
            exchange_summaries[index] = _summarize_exchange(analyzed, number)
        summaries.append(_summarize_conversation(conversation, members, blocks))
        _count_traffic(conversation, members, counts)
        for finding in _iter_findings(conversation, members):
            finding.conversation = number
            finding.owner = summaries[-1].owner
            if finding.cause in allowed_causes:
                finding.severity = "warning"
            findings.append(finding)
    findings.sort(key=lambda finding: (finding.request, finding.severity))
    if analyzer.text_store:
        add_whole_messages(findings, collect_quotes(findings, conversations), analyzer.text_store)
    request_indexes = sorted(exchanges)
    report = Report(
        outcome="nothing_checked",
        limitations=sorted(set[str]().union(*{analyzed.exchange.limitations for analyzed in exchanges.values()})),
        requests=len(exchanges),
        conversations=len(conversations),
        blocks=blocks,
        counts=counts,
        coverage=_build_coverage(analyzer, conversations, list(map(exchanges.__getitem__, request_indexes))),
        findings=findings,
        by_conversation=summaries,
        exchanges=list(map(exchange_summaries.__getitem__, request_indexes)),
    )
    return complete_report(report, facts)


def _count_traffic(conversation: ExchangeGroup, members: list[AnalyzedExchange], counts: TrafficCounts) -> None:
    """Add the requests of a conversation to `counts`."""
    counts.expected_blocks += conversation.expected_count
    counts.retained_blocks += conversation.sent_count
    for analyzed in members:
        exchange = analyzed.exchange
        if analyzed.issued and analyzed.is_reply_resent:
            counts.resent_replies += 1
        if exchange.has_assumed_thinking:
            counts.assumed_replies += 1
        if exchange.error:
            counts.refused_requests += 1
        elif exchange.is_reply_unknown:
            counts.unknown_replies += 1
    if not conversation.blocks:
        history = members[-1].exchange.history
        has_reply = any(node.message.role == "assistant" for node in history.iter_backward())
        counts.conversations_without_thinking += has_reply and not history.list_thinking_blocks()


def _summarize_exchange(analyzed: AnalyzedExchange, conversation_number: int) -> ExchangeSummary:
    exchange = analyzed.exchange
    return ExchangeSummary(
        exchange.source,
        exchange.line,
        conversation_number,
        exchange.model,
        exchange.status,
        list(analyzed.failing),
        None if analyzed.recorded is None else list(analyzed.recorded),
        exchange.unchecked_reason,
        analyzed.failing_count - len(analyzed.failing),
        exchange.has_unchecked_thinking,
    )


def _summarize_conversation(
    conversation: ExchangeGroup, members: list[AnalyzedExchange], totals: Blocks
) -> ConversationSummary:
    """Return the summary of a conversation, and add its blocks to `totals`."""
    issued_count = 0
    checked_count = 0
    mismatch_count = 0
    unchecked_count = 0
    owner = ""
    for analyzed in members:
        mismatch_count += analyzed.has_prefix_mismatch
        unchecked_count += analyzed.exchange.has_unchecked_thinking
        owner = owner or analyzed.exchange.owner
        for issued in analyzed.issued + analyzed.first_seen:
            if issued.is_traced and issued.was_checked == issued.was_sent_back:
                issued_count += 1
                checked_count += issued.was_checked
            elif issued.binding is not LookupFailure.INVALID:
                totals.untraced += 1
    lost_count = _count_lost_blocks(conversation, members)
    totals.issued += issued_count
    totals.sent_back += checked_count
    totals.lost += lost_count
    return ConversationSummary(
        members[0].index,
        members[0].exchange.model,
        len(members),
        mismatch_count,
        issued_count,
        lost_count,
        compute_retention(conversation.sent_count, conversation.expected_count),
        checked_count,
        unchecked_count,
        owner or None,
    )


def _count_lost_blocks(conversation: ExchangeGroup, members: list[AnalyzedExchange]) -> int:
    lost_ids = conversation.failed_block_ids.union(conversation.omissions)
    if not lost_ids:
        return 0
    blocks = conversation.blocks.values()
    invalid_ids = lost_ids & {issued.block.digest for issued in blocks if issued.binding is LookupFailure.INVALID}
    # A block with an invalid signature is a loss only if it stands for a block that was issued.
    resent = (issued for analyzed in members if analyzed.is_reply_resent for issued in analyzed.issued)
    replaced_count = sum(not issued.was_sent_back and issued.block.digest not in lost_ids for issued in resent)
    return len(lost_ids - invalid_ids) + min(len(invalid_ids), replaced_count)


def _iter_findings(conversation: ExchangeGroup, members: list[AnalyzedExchange]) -> Iterator[Finding]:
    """Yield a copy of each finding of a conversation."""
    for accumulator in list(conversation.accumulators.values()):
        finding = accumulator.build_finding()
        if accumulator.is_latent and conversation.reaches_prefix_check:
            finding.severity = "warning"
        if finding.severity == "error" and conversation.exchanges[finding.request].exchange.status == 400:
            finding.recovered = _has_later_reply(conversation, finding.request)
        is_lost = finding.effect in _EFFECTS_THAT_LOSE_THINKING
        if (is_lost or finding.severity == "error") and (count := count_lost_thinking(accumulator.block_ids, members)):
            # If the API let the blocks through, this is what they will cost once it enforces their binding.
            finding.thinking_lost = count if is_lost else TokenCount(count.tokens, is_estimate=True)
        _set_time_range(finding, conversation, accumulator.last_request_index)
        yield finding
    lost_thinking = find_lost_thinking(conversation)
    if lost_thinking and not _repeats_split_run(lost_thinking, conversation):
        lost_thinking.thinking_lost = count_lost_thinking(conversation.omissions, members)
        omitting = (conversation.exchanges[index] for _, index in conversation.omissions.values())
        _set_time_range(lost_thinking, conversation, max(omitting, key=lambda member: member.sequence_number).index)
        yield lost_thinking


def _repeats_split_run(lost_thinking: Finding, conversation: ExchangeGroup) -> bool:
    """Return whether `lost_thinking` is only a warning about the blocks whose omission splits a run."""
    split_run = conversation.accumulators.get(Cause.THINKING_RUN_SPLIT)
    has_same_pattern = bool(split_run and lost_thinking.pattern and lost_thinking.pattern == split_run.finding.pattern)
    return has_same_pattern and lost_thinking.severity == "warning"


def _has_later_reply(conversation: ExchangeGroup, request_index: int) -> bool:
    """Return whether a request after `request_index` got a reply: by time, or else in the order of analysis."""
    timestamp = conversation.exchanges[request_index].exchange.timestamp
    is_later = False
    for index, analyzed in conversation.exchanges.items():
        exchange = analyzed.exchange
        if timestamp is None or exchange.timestamp is None or exchange.timestamp == timestamp:
            if exchange.reply and is_later:
                return True
        elif exchange.reply and exchange.timestamp > timestamp:
            return True
        is_later |= index == request_index
    return False


def _set_time_range(finding: Finding, conversation: ExchangeGroup, last_request_index: int) -> None:
    """Set the times of the first and the last request that show `finding`, if the log has valid timestamps."""
    timestamps = (conversation.exchanges[index].exchange.timestamp for index in (finding.request, last_request_index))
    times = [
        datetime.fromtimestamp(timestamp, timezone.utc)
        for timestamp in timestamps
        if timestamp is not None and 0 <= timestamp < _MAX_TIMESTAMP
    ]
    finding.first_seen = min(times, default=None)
    finding.last_seen = max(times, default=None)


def _build_coverage(
    analyzer: TrafficAnalyzer, conversations: Sequence[ExchangeGroup], exchanges: list[AnalyzedExchange]
) -> Coverage:
    counts = analyzer.ledger.coverage_counts.copy()
    counts["user_turns"] = max((conversation.turn_count for conversation in conversations), default=0)
    if analyzer.text_reader:
        counts["compaction"] += count_client_summaries(exchanges, analyzer.text_reader)
    return Coverage(**counts, betas=sorted(analyzer.ledger.betas))

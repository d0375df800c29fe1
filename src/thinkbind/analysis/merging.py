"""Merges reports on disjoint traffic into one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

from thinkbind.analysis.bugs import MAX_SAMPLES, group_findings
from thinkbind.analysis.causes import Cause
from thinkbind.analysis.completion import complete_report, list_typed_notes
from thinkbind.analysis.outcome import NO_FACTS, ReportFacts
from thinkbind.analysis.report import Blocks, Coverage, Finding, Report, TrafficCounts

Counts = TypeVar("Counts", bound=Struct)


def merge_reports(
    reports: Sequence[Report],
    facts: ReportFacts = NO_FACTS,
    request_indexes: Sequence[Sequence[int]] | None = None,
    *,
    in_place: bool = False,
) -> Report:
    """Return one report on the traffic of `reports`.

    `facts` apply to the whole, in addition to the notes and problems of the parts. By default each report numbers its
    requests from 0, and they are concatenated. Otherwise `request_indexes` has, for each report, the ascending indexes
    that its requests were analyzed with. The findings of a report with exactly one scenario get that scenario. The
    title of a finding with a scenario keeps its request numbers. With `in_place`, the items of `reports` are changed
    and not copied, which saves memory and leaves `reports` unusable.
    """
    offsets = [0] * len(reports)
    if request_indexes is None:
        offsets = [*accumulate((report.requests for report in reports), initial=0)][:-1]
        request_indexes = [range(offset, offset + part.requests) for part, offset in zip(reports, offsets, strict=True)]
    parts = list(zip(reports, offsets, request_indexes, strict=True))
    first_requests = sorted(
        offset + summary.first_request for report, offset, _ in parts for summary in report.by_conversation
    )
    numbers_by_first_request = {request: number for number, request in enumerate(first_requests)}
    findings = []
    conversations = []
    exchanges: list[Any] = [None] * sum(report.requests for report in reports)
    for report, offset, indexes in parts:
        scenario = report.scenarios[0].name if len(report.scenarios) == 1 else None
        numbers = [numbers_by_first_request[offset + summary.first_request] for summary in report.by_conversation]
        for finding in report.findings if in_place else map(replace, report.findings):
            _renumber_finding(finding, numbers, offset, scenario)
            findings.append(finding)
        for summary in report.by_conversation if in_place else map(replace, report.by_conversation):
            summary.first_request += offset
            summary.scenario = summary.scenario or scenario
            conversations.append(summary)
        for index, exchange in zip(
            indexes, report.exchanges if in_place else map(replace, report.exchanges), strict=True
        ):
            exchange.conversation = numbers[exchange.conversation]
            exchanges[index] = exchange
    findings.sort(key=lambda finding: (finding.request, finding.severity))
    for group in group_findings(findings):
        for index in group[MAX_SAMPLES:]:
            findings[index].messages = None
    notes = [note for report in reports for note in list_typed_notes(report)]
    merged = Report(
        outcome="nothing_checked",
        preface=list(dict.fromkeys(line for report in reports for line in report.preface)),
        scenarios=[scenario for report in reports for scenario in report.scenarios],
        limitations=sorted({limitation for report in reports for limitation in report.limitations}),
        requests=len(exchanges),
        conversations=len(conversations),
        blocks=_add_counts(Blocks, [report.blocks for report in reports]),
        counts=_add_counts(TrafficCounts, [report.counts for report in reports]),
        coverage=_merge_coverage([report.coverage for report in reports]),
        findings=findings,
        notes=[note.text for note in notes],
        note_kinds=[note.kind for note in notes],
        problems=[problem for report in reports for problem in report.problems],
        skipped=sum(report.skipped for report in reports),
        skipped_files=[name for report in reports for name in report.skipped_files],
        command_status=next((report.command_status for report in reports if report.command_status), None),
        by_conversation=sorted(conversations, key=lambda summary: summary.first_request),
        exchanges=exchanges,
    )
    return complete_report(merged, facts)


def _renumber_finding(finding: Finding, conversation_numbers: list[int], offset: int, scenario: str | None) -> None:
    """Change `finding` to the merged numbering, and give it `scenario` if it has none."""
    finding.conversation = conversation_numbers[finding.conversation]
    finding.scenario = finding.scenario or scenario
    if offset:
        finding.request += offset
        finding.origin = None if finding.origin is None else offset + finding.origin
        if finding.scenario is None:
            finding.title = Cause(finding.cause).format_title(finding.request, finding.origin)


def _add_counts(counts_type: type[Counts], parts: list[Counts]) -> Counts:
    return counts_type(*map(sum, zip(*map(astuple, parts), strict=True)))


def _merge_coverage(parts: list[Coverage]) -> Coverage:
    counts = {
        name: sum(getattr(part, name) for part in parts) for name in Coverage.__struct_fields__ if name != "betas"
    }
    counts["user_turns"] = max((part.user_turns for part in parts), default=0)
    return Coverage(**counts, betas=sorted({beta for part in parts for beta in part.betas}))

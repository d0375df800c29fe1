"""Selects the conversations that the HTML report shows."""

from collections.abc import Collection, Container
from heapq import nsmallest

from thinkbind.analysis.report import Report
from thinkbind.reports.side_calls import MAX_SEARCHED_CONVERSATIONS
from thinkbind.reports.tables import has_repeated_bugs

_MAX_CARDS = 40


def select_cards(report: Report, side_calls: Container[int]) -> list[int]:
    """Return the indexes to show: one sample of each bug, then other errors, warnings, and the longest others.

    If bugs repeat, the table stands for the rest, and only their samples are shown.
    """
    with_findings = {finding.conversation for finding in report.findings}
    with_errors = {finding.conversation for finding in report.findings if finding.severity == "error"}
    sample_ranks: dict[int, int] = {}
    for bug in report.bugs:
        sample_ranks.setdefault(report.findings[bug.samples[0]].conversation, len(sample_ranks))

    def compute_sort_key(index: int) -> tuple[int, bool, bool, int]:
        rank = sample_ranks.get(index, len(sample_ranks))
        return rank, index not in with_errors, index not in with_findings, -report.by_conversation[index].requests

    indexes = [index for index in range(report.conversations) if index not in side_calls]
    if len(indexes) > _MAX_CARDS and sample_ranks and has_repeated_bugs(report):
        indexes = list(sample_ranks)
    return nsmallest(_MAX_CARDS, indexes, key=compute_sort_key)


def list_drawn_conversations(report: Report) -> Collection[int]:
    """Return the indexes of the conversations whose exchanges the HTML page of `report` needs."""
    if report.conversations <= MAX_SEARCHED_CONVERSATIONS:
        return range(report.conversations)
    return select_cards(report, ())

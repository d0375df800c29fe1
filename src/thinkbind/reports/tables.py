"""The tables of a report, as cells of text: one row for each scenario, and one row for each bug."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from thinkbind.analysis.report import Bug, Report, TokenCount
from thinkbind.reports.wording import format_count

NO_OWNER = "(none)"
SHORT_FINGERPRINT_LENGTH = 8
_MAX_LISTED_OWNERS = 50
_OWNER_RESULTS = {"clean": "clean", "not_checked": "not checked"}


class Table(NamedTuple):
    """The headings and the rows of a table."""

    headings: list[str]
    rows: list[list[str]]


def has_repeated_bugs(report: Report) -> bool:
    """Return whether `report` is better read by bug than by finding: it has owners, or a bug occurs several times."""
    return not report.scenarios and bool(report.owners or any(bug.conversations > 1 for bug in report.bugs))


def build_scenario_table(report: Report) -> Table:
    """Return a row for each scenario, with its reason, or else with the causes of its errors."""
    rows = []
    for scenario in report.scenarios:
        causes = dict.fromkeys(
            finding.cause
            for finding in report.findings
            if finding.scenario == scenario.name and finding.severity == "error"
        )
        rows.append([scenario.name, scenario.result, f"{scenario.requests:,}", scenario.reason or ", ".join(causes)])
    return Table(["scenario", "result", "requests", "details"], rows)


def build_bug_table(report: Report, bugs: Sequence[Bug], time_format: str) -> Table:
    """Return a row for each of `bugs`. A column that is empty in every row is omitted."""

    def format_time(time: datetime | None) -> str:
        return time.strftime(time_format) if time else ""

    columns: dict[str, Callable[[Bug], str]] = {
        "bug": lambda bug: bug.fingerprint[:SHORT_FINGERPRINT_LENGTH],
        "owner": lambda bug: bug.owner or (NO_OWNER if report.owners else ""),
        "cause": lambda bug: bug.cause + (" (known)" if bug.known else " (warning)" * (bug.severity == "warning")),
        "affected": lambda bug: f"{bug.conversations:,} ({_format_share(bug.share)})",
        "first seen": lambda bug: format_time(bug.first_seen),
        "last seen": lambda bug: format_time(bug.last_seen),
        "lost": lambda bug: _format_tokens(bug.thinking_lost),
        "cache": lambda bug: _format_tokens(bug.cache_rewritten),
        "cost": _format_cost,
        "sample": lambda bug: "".join(bug.request_ids[:1]),
    }
    cells = {heading: list(map(format_cell, bugs)) for heading, format_cell in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(column)}
    return Table(list(cells), [list(row) for row in zip(*cells.values(), strict=True)])


def format_bug_legend(table: Table) -> str:
    """Return the meanings of the columns of the bug table that are not obvious."""
    meanings = {
        "affected": "conversations",
        "lost": "thinking tokens at stake",
        "cache": "cached tokens rewritten",
    }
    parts = [f"{heading}: {meaning}" for heading, meaning in meanings.items() if heading in table.headings]
    parts += ["~: estimate"] * ("lost" in table.headings or "cache" in table.headings)
    parts += ["times are UTC"] * ("first seen" in table.headings)
    return "; ".join(parts)


def list_owner_lines(report: Report) -> list[str]:
    """Return a line that names the clean owners, and one for those whose traffic was not checked."""
    lines = []
    for result, label in _OWNER_RESULTS.items():
        if names := [owner.name or NO_OWNER for owner in report.owners if owner.result == result]:
            omitted_count = len(names) - _MAX_LISTED_OWNERS
            lines.append(
                f"{label}, {len(names):,} of {format_count(len(report.owners), 'owner')}: "
                + ", ".join(names[:_MAX_LISTED_OWNERS])
                + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
            )
    return lines


def _format_share(share: float) -> str:
    percentage = math.floor(round(100 * share, 6))
    return f"{percentage}%" if percentage else "<1%"


def _format_tokens(count: TokenCount | None) -> str:
    if count is None:
        return ""
    prefix = "~" if count.is_estimate else ""
    for unit, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count.tokens >= 10 * unit:
            return f"{prefix}{round(count.tokens / unit):,}{suffix}"
    return f"{prefix}{count.tokens:,}"


def _format_cost(bug: Bug) -> str:
    if bug.cost is None:
        return ""
    is_estimate = any(count and count.is_estimate for count in (bug.thinking_lost, bug.cache_rewritten))
    return f"{'~' * is_estimate}{bug.cost:,.2f}"

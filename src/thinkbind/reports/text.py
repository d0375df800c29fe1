"""Renders a report as text for a terminal."""

from collections import Counter
from textwrap import wrap

from thinkbind.analysis.bugs import group_findings
from thinkbind.analysis.report import Finding, Report
from thinkbind.reports.masking import mask_report
from thinkbind.reports.tables import (
    Table,
    build_bug_table,
    build_scenario_table,
    format_bug_legend,
    has_repeated_bugs,
    list_owner_lines,
)
from thinkbind.reports.wording import (
    escape_control_characters,
    format_count,
    format_location,
    format_loss_summary,
    format_summary_line,
    list_coverage_items,
    list_finding_details,
    list_notes,
)

MAX_PROBLEMS = 20
_MAX_FINDINGS_PER_CAUSE = 5
_MAX_LOSS_SUMMARIES = 5
_MAX_BUGS = 30
_MAX_TABLE_SAMPLES = 2
_MAX_COLUMN_WIDTH = 40  # a longer cell shifts only its own row
_LINE_WIDTH = 120
# ANSI codes by line prefix. Text from a log cannot start a line, since its line breaks are escaped.
_COLORS = {
    "error": "1;31",
    "warning": "1;33",
    "  -->": "36",
    "   -": "31",
    "   +": "32",
    "  help": "1",
    "coverage": "2",
    "for the fixed": "2",
    "no edit": "1;32",
    "no new": "1;32",
    "no visible": "1;33",
    "clean,": "32",
    "nothing checked": "1;33",
    "not fully checked": "1;33",
}


def render_report(report: Report, conversations: object = ()) -> str:
    """Return `report` as plain text, ending with its summary line."""
    report = mask_report(report)
    findings, omission_lines = select_findings(report, _MAX_TABLE_SAMPLES)
    has_table = has_repeated_bugs(report)
    paragraphs = [
        report.preface,
        format_table(build_scenario_table(report)),
        _format_bugs(report),
        *([*format_finding(finding), *[f"  bug: {finding.fingerprint}"] * has_table] for finding in findings),
        omission_lines,
        _format_problems(report),
        [
            *([] if report.scenarios or has_table else _format_loss_summaries(report)),
            *(f"note: {note}" for note in list_notes(report)),
            *_format_coverage(report),
            *_format_manual_hint(findings),
        ],
    ]
    paragraphs[-1].append(format_summary_line(report))
    return "\n\n".join("\n".join(map(escape_control_characters, lines)) for lines in paragraphs if lines) + "\n"


def select_findings(report: Report, max_table_samples: int | None = None) -> tuple[list[Finding], list[str]]:
    """Return one finding for each bug, errors first, and a line that counts the bugs without one.

    Of a log with many bugs, only the first few of each cause are returned, and at most `max_table_samples`.
    """
    samples = [report.findings[indexes[0]] for indexes in group_findings(report.findings)]
    if report.scenarios:
        return samples, []
    has_table = has_repeated_bugs(report)
    if has_table:
        samples = [report.findings[bug.samples[0]] for bug in report.bugs]
    has_many_bugs = has_table and len(samples) > _MAX_FINDINGS_PER_CAUSE
    max_per_cause = 1 if has_many_bugs else _MAX_FINDINGS_PER_CAUSE
    findings = []
    counts = Counter[str]()
    for finding in samples:
        counts[finding.cause] += 1
        if counts[finding.cause] <= max_per_cause:
            findings.append(finding)
    if has_many_bugs:
        findings = findings[:max_table_samples]
    if len(findings) == len(report.findings):
        return findings, []
    return findings, [
        f"and {format_count(len(report.findings) - len(findings), 'more finding')}; --format json lists them all"
    ]


def format_finding(finding: Finding) -> list[str]:
    """Return the lines that describe `finding`: its title, location, difference and details."""
    location_parts = [
        finding.path,
        finding.label and f"({finding.label})",
        finding.line and f"[{format_location(finding.source, finding.line)}]",
    ]
    difference = {
        "  --> ": "  ".join(str(part) for part in location_parts if part),
        "   - ": finding.before,
        "   + ": finding.after,
    }
    lines = [
        f"{finding.severity}[{finding.cause}]: {finding.title}",
        *(prefix + text for prefix, text in difference.items() if text),
        *(f"  {label}: {text}" if label else f"  {text}" for label, text in list_finding_details(finding)),
    ]
    return [escape_control_characters(line) for line in lines]


def add_colors(text: str) -> str:
    """Return a text report with ANSI colors."""

    def add_color(line: str) -> str:
        color = next((color for prefix, color in _COLORS.items() if line.startswith(prefix)), None)
        return f"\x1b[{color}m{line}\x1b[0m" if color else line

    return "\n".join(map(add_color, text.split("\n")))


def format_table(table: Table) -> list[str]:
    """Return the lines of `table` with aligned columns, or none if it has no rows."""
    if not table.rows:
        return []
    rows = [list(map(escape_control_characters, row)) for row in (table.headings, *table.rows)]
    widths = [min(_MAX_COLUMN_WIDTH, max(map(len, column))) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_bugs(report: Report) -> list[str]:
    """Return the bug table and the clean owners, if the report has owners or repeated bugs."""
    if not has_repeated_bugs(report):
        return []
    table = build_bug_table(report, report.bugs[:_MAX_BUGS], "%m-%d %H:%M")
    lines = format_table(table)
    if len(report.bugs) > _MAX_BUGS:
        lines.append(f"and {format_count(len(report.bugs) - _MAX_BUGS, 'more bug')}; --format json lists them all")
    if table.rows:
        lines.append(format_bug_legend(table))
    for line in list_owner_lines(report):
        lines += wrap(
            escape_control_characters(line),
            _LINE_WIDTH,
            subsequent_indent="  | ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def _format_problems(report: Report) -> list[str]:
    problems = report.problems[:MAX_PROBLEMS]
    lines = [
        f"{problem.severity}: {format_location(problem.source, problem.line)}: {problem.message}"
        for problem in problems
    ]
    if omitted_count := len(report.problems) - len(problems):
        lines.append(f"and {format_count(omitted_count, 'more unreadable record')}")
    return lines


def _format_loss_summaries(report: Report) -> list[str]:
    """Return a line for each of the conversations that lost the most thinking blocks."""
    affected = [
        pair for pair in enumerate(report.by_conversation, 1) if pair[1].mismatched_requests or pair[1].blocks_lost
    ]
    affected.sort(key=lambda pair: -pair[1].blocks_lost)
    lines = [
        f"conversation {number}: {format_loss_summary(conversation, report)}"
        for number, conversation in affected[:_MAX_LOSS_SUMMARIES]
    ]
    if len(affected) > _MAX_LOSS_SUMMARIES:
        lost = format_count(report.blocks.lost, "thinking block")
        omitted = format_count(len(affected) - _MAX_LOSS_SUMMARIES, "more conversation")
        lines.append(f"and {omitted}; {lost} lost in all")
    return lines


def _format_manual_hint(findings: list[Finding]) -> list[str]:
    """Return a line with the `thinkbind explain` command for the first finding, if that is an error."""
    return [
        f"for the fixed code: thinkbind explain {finding.cause}"
        for finding in findings[:1]
        if finding.severity == "error"
    ]


def _format_coverage(report: Report) -> list[str]:
    """Return the coverage lines, which only a clean report has."""
    if report.outcome != "clean":
        return []
    parts = {
        "coverage": list_coverage_items(report.coverage),
        "coverage lacks": list_coverage_items(report.coverage, seen=False),
    }
    parts["coverage of betas"] = report.coverage.betas
    return [f"{title}: {', '.join(items)}" for title, items in parts.items() if items]

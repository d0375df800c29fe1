"""Renders a report as GitHub Actions workflow commands, which become annotations."""

from thinkbind.analysis.report import Report
from thinkbind.reports.masking import mask_report
from thinkbind.reports.tables import build_scenario_table, list_owner_lines
from thinkbind.reports.text import MAX_PROBLEMS, format_finding, format_table, select_findings
from thinkbind.reports.wording import escape_control_characters, format_summary_line, get_relative_path, list_notes

_MESSAGE_ESCAPES = str.maketrans({"%": "%25"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render_report(report: Report, conversations: object = ()) -> str:
    """Return one workflow command for the verdict, and one for each finding and problem of the text report."""
    report = mask_report(report)
    findings, omission_lines = select_findings(report)
    # The verdict precedes the findings, since GitHub shows only the first ten annotations of a level.
    level = "error" if report.exit_status else "notice"
    commands = [_format_command("warning", "thinkbind", report.preface)] if report.preface else []
    lines = [format_summary_line(report), *format_table(build_scenario_table(report)), *list_owner_lines(report)]
    commands.append(_format_command(level, "thinkbind", [*lines, *omission_lines, *list_notes(report)]))
    for finding in findings:
        lines = [finding.title, *format_finding(finding)[1:]]
        source = finding.source if finding.line else None
        line = finding.line
        if finding.locations:
            source = get_relative_path(finding.locations[0].file)
            line = finding.locations[0].line
        commands.append(_format_command(finding.severity, f"thinkbind: {finding.cause}", lines, source, line))
    for problem in report.problems[:MAX_PROBLEMS]:
        title = "thinkbind: unreadable record"
        commands.append(_format_command(problem.severity, title, [problem.message], problem.source, problem.line))
    return "".join(commands)


def _format_command(level: str, title: str, lines: list[str], file: str | None = None, line: int | None = None) -> str:
    """Return one `::LEVEL properties::message` line, with its values escaped."""
    values = {"file": file, "line": line, "title": title}
    properties = (
        f"{name}={escape_control_characters(str(value)).translate(_PROPERTY_ESCAPES)}"
        for name, value in values.items()
        if value
    )
    message = "%0A".join(escape_control_characters(text).translate(_MESSAGE_ESCAPES) for text in lines)
    return f"::{level} {','.join(properties)}::{message}\n"

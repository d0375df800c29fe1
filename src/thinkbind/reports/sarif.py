"""Renders a report as a SARIF 2.1.0 log, for code scanning services."""

from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.report import Bug, CodeLocation, Report
from thinkbind.protocol.body import Json
from thinkbind.reports.json import format_json
from thinkbind.reports.masking import mask_report
from thinkbind.reports.text import format_finding
from thinkbind.reports.wording import (
    escape_control_characters,
    format_count,
    format_summary_line,
    get_relative_path,
    list_notes,
)

_SCHEMA_URI = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# In a SARIF message, braces enclose a placeholder.
_BRACE_ESCAPES = str.maketrans({"{": "{{", "}": "}}"})


def render_report(report: Report, conversations: object = ()) -> str:
    """Return a log with one run, which has a result for each bug and a notification for each note and problem."""
    report = mask_report(report)
    causes = sorted({bug.cause for bug in report.bugs})
    notifications: list[Json] = [
        {"level": "note", "message": _build_message([text])}
        for text in (*report.preface, format_summary_line(report), *list_notes(report))
    ]
    notifications += [
        {
            "level": problem.severity,
            "message": _build_message([problem.message]),
            "locations": [_build_location(problem.source, problem.line)],
        }
        for problem in report.problems
    ]
    invocation = {
        "executionSuccessful": report.exit_status in (0, 1),
        "exitCode": report.exit_status,
        "toolExecutionNotifications": notifications,
    }
    run = {
        "tool": {
            "driver": {"name": "thinkbind", "version": version("thinkbind"), "rules": list(map(_build_rule, causes))}
        },
        "invocations": [invocation],
        "results": [_build_result(report, bug, causes.index(bug.cause)) for bug in report.bugs],
        "properties": {
            "outcome": report.outcome,
            "fidelity": report.fidelity,
            "retention": report.retention,
            "scenarios": report.scenarios,
            "owners": report.owners,
        },
    }
    return format_json({"$schema": _SCHEMA_URI, "version": "2.1.0", "runs": [run]})


def _build_rule(cause: str) -> Json:
    page = Cause(cause).page
    return {
        "id": cause,
        "shortDescription": _build_message([page.title.format(request="A request", origin="an earlier request")]),
        "help": {**_build_message([page.help]), "markdown": page.text},
    }


def _build_result(report: Report, bug: Bug, rule_index: int) -> Json:
    finding = report.findings[bug.samples[0]]
    lines = [finding.title, *format_finding(finding)[1:]]
    if bug.conversations > 1:
        lines.append(f"  seen in {format_count(bug.conversations, 'conversation')}")
    locations = list(map(_build_code_location, finding.locations))
    if finding.line:
        locations.append(_build_location(finding.source, finding.line))
    result: dict[str, Any] = {
        "ruleId": bug.cause,
        "ruleIndex": rule_index,
        "level": bug.severity,
        "message": _build_message(lines),
        "locations": locations[:1],
        "relatedLocations": [{"id": index, **location} for index, location in enumerate(locations[1:])],
        "partialFingerprints": {"thinkbind/v1": bug.fingerprint},
        "occurrenceCount": bug.conversations,
        "properties": msgspec.to_builtins(bug),
    }
    return result | {"baselineState": "unchanged"} if bug.known else result


def _build_message(lines: list[str]) -> Json:
    """Return a plain-text message in which no text from a log can form a placeholder or a `[link](target)`."""
    text = "\n".join(map(escape_control_characters, lines))
    return {"text": text.translate(_BRACE_ESCAPES).replace("](", "] (")}


def _build_code_location(location: CodeLocation) -> Json:
    logical_locations = [{"name": location.function, "kind": "function"}] if location.function else []
    return {**_build_location(location.file, location.line), "logicalLocations": logical_locations}


def _build_location(file: str, line: int | None) -> Json:
    """Return a location whose URI is relative if `file` is in the working directory."""
    path = Path(get_relative_path(file))
    uri = quote(path.as_posix(), errors="replace")
    physical_location: Json = {"artifactLocation": {"uri": f"file://{uri}" if path.is_absolute() else uri}}
    if line and line > 0:
        physical_location["region"] = {"startLine": line}
    return {"physicalLocation": physical_location}

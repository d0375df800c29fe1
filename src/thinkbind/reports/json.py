"""Renders a report as JSON."""

import json

import msgspec

from thinkbind.analysis.report import Report
from thinkbind.reports.masking import mask_report
from thinkbind.reports.wording import escape_control_characters


def render_report(report: Report, conversations: object = ()) -> str:
    """Return `report` as indented JSON."""
    return format_json(mask_report(report))


def format_json(value: object) -> str:
    """Return `value` as indented JSON, with control characters escaped."""
    # Unlike msgspec, the standard encoder accepts the surrogates of a command-line argument that was not UTF-8.
    # The `\uXXXX` sequences of `escape_control_characters` are valid JSON escapes.
    compact = json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace").decode()
    return msgspec.json.format(escape_control_characters(compact)) + "\n"

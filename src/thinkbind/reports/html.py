"""Renders a report as one self-contained HTML file, with no scripts and no external resources."""

import hashlib
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from thinkbind.analysis.records import ExchangeGroup
from thinkbind.analysis.report import ConversationSummary, Finding, Report
from thinkbind.reports import tables, wording
from thinkbind.reports.drawing import Drawing, build_drawing
from thinkbind.reports.masking import mask_report
from thinkbind.reports.selection import select_cards
from thinkbind.reports.side_calls import assign_side_calls
from thinkbind.reports.text import MAX_PROBLEMS

_MAX_BUGS = 200
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


class _ConversationCard(NamedTuple):
    """The data of one conversation's section. `number` is 1-based."""

    number: int
    summary: ConversationSummary
    findings: list[Finding]
    drawing: Drawing | None
    request_offset: int  # from the request indexes of the drawing to those of a merged report
    side_call_count: int


def render_report(report: Report, conversations: Sequence[ExchangeGroup] = ()) -> str:
    """Return the HTML page of `report`. Without `conversations`, it has no grids."""
    report = mask_report(report)
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_format_template_value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = (_TEMPLATE_DIRECTORY / "report.css").read_text("utf-8")
    side_calls = assign_side_calls(report, conversations)
    cards = _build_cards(report, conversations, side_calls)
    bugs = report.bugs[:_MAX_BUGS]
    return environment.get_template("report.html").render(
        report=report,
        cards=cards,
        card_numbers={card.number for card in cards},
        omitted_conversation_count=report.conversations - len(cards) - sum(card.side_call_count for card in cards),
        bugs=bugs,
        bug_table=tables.build_bug_table(report, bugs, "%Y-%m-%d %H:%M"),
        scenario_table=tables.build_scenario_table(report),
        tables=tables,
        causes=sorted(Counter((finding.severity, finding.cause) for finding in report.findings).items()),
        problems=report.problems[:MAX_PROBLEMS],
        notes=wording.list_notes(report),
        wording=wording,
        split_at_change=_split_at_change,
        style=Markup(style),
        style_hash=Markup(b64encode(hashlib.sha256(style.encode()).digest()).decode()),
    )


def _format_template_value(value: object) -> object:
    """Return a template expression's value for output: floats are rounded, and control characters are escaped."""
    if isinstance(value, float):
        return round(value, 2)
    return wording.escape_control_characters(value) if type(value) is str else value


def _build_cards(
    report: Report, conversations: Sequence[ExchangeGroup], side_calls: dict[int, int]
) -> list[_ConversationCard]:
    """Return the cards to show."""
    findings = defaultdict(list)
    for finding in sorted(report.findings, key=lambda finding: finding.severity):
        findings[finding.conversation].append(finding)
    side_call_indexes = defaultdict[int, list[int]](list)
    for index, parent_index in side_calls.items():
        side_call_indexes[parent_index] += conversations[index].exchanges
    return [
        _ConversationCard(
            index + 1,
            report.by_conversation[index],
            findings[index],
            build_drawing(conversations[index], side_call_indexes[index]) if conversations else None,
            report.by_conversation[index].first_request - min(conversations[index].exchanges) if conversations else 0,
            len(side_call_indexes[index]),
        )
        for index in select_cards(report, side_calls)
    ]


def _split_at_change(text: str, other: str | None) -> tuple[str, str, str]:
    """Split `text` into the prefix that it shares with `other`, the differing part, and the shared suffix."""
    other = other or ""
    start = len(commonprefix([text, other]))  # noqa: RUF071 (these are not paths)
    end = len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
    return text[:start], text[start:end], text[end:]

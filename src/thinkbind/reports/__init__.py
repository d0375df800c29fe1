"""Renders a `Report` in each of the report formats."""

from collections.abc import Sequence
from enum import Enum
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thinkbind.analysis.records import ExchangeGroup
    from thinkbind.analysis.report import Report


class ReportFormat(str, Enum):
    """A report format. Each value names a module of this package that has a function `render_report`."""

    text = "text"
    json = "json"
    junit = "junit"
    github = "github"
    sarif = "sarif"
    html = "html"


def render_report(report: "Report", report_format: ReportFormat, conversations: Sequence["ExchangeGroup"] = ()) -> str:
    """Return `report` in `report_format`. The HTML format draws `conversations`, which are in the report's order."""
    rendered: str = import_module(f"{__name__}.{report_format.value}").render_report(report, conversations)
    return rendered

"""Classifies a change of the tools."""

from functools import partial

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit, Section
from thinkbind.analysis.comparison import PartDifference, PartReference, RequestComparison
from thinkbind.analysis.excerpts import Excerpt, build_excerpt, quote_value
from thinkbind.analysis.records import SpanPair
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.history import Tool

_MAX_QUOTED_NAMES = 4


def classify_tool_changes(comparison: RequestComparison) -> list[Edit]:
    """Return the edits for added or removed tools, and for the first redefined tool. Deferred tools are ignored."""
    before = {name: tool for name, tool in comparison.before.tools.tools.items() if not tool.deferred}
    after = {name: tool for name, tool in comparison.after.tools.tools.items() if not tool.deferred}
    added = [name for name in after if name not in before]
    removed = sorted(before.keys() - after.keys())
    redefined = [tool for name, tool in before.items() if name in after and after[name].digest != tool.digest]
    edits = []
    if added or removed or not redefined:
        pattern = "a tool list that grows" if not removed else "a tool list that shrinks" if not added else None
        excerpt = partial(_quote_name_lists, removed, added)
        path = f"tools.{after[added[0]].index}" if added else "tools"
        spans = _get_spans(comparison)
        edits.append(
            Edit(Cause.TOOL_SET_CHANGED, path, "tools", excerpt, pattern=pattern, variant=pattern or "", spans=spans)
        )
    if redefined:
        edits.append(classify_redefinition(comparison, redefined[0], "tools"))
    return edits


def classify_redefinition(comparison: RequestComparison, old: Tool, section: Section) -> Edit:
    """Return the edit for a tool whose definition in the later request differs from `old`."""
    new = comparison.after.tools.tools.get(old.name)
    path = f"tools.{(new or old).index}"
    spans = _get_spans(comparison)
    excerpt = PartDifference(build_excerpt, PartReference(spans[0], old), PartReference(spans[1], new)).build_excerpt
    return Edit(Cause.TOOL_SCHEMA_CHANGED, path, section, excerpt, old.name, variant=old.name, spans=spans)


def _get_spans(comparison: RequestComparison) -> SpanPair:
    return comparison.before.tools.text_span, comparison.after.tools.text_span


def _quote_name_lists(removed: list[str], added: list[str], _: TextReader) -> Excerpt:
    return Excerpt("", _quote_names(removed), _quote_names(added))


def _quote_names(names: list[str]) -> str | None:
    quoted = ", ".join(quote_value(name) for name in names[:_MAX_QUOTED_NAMES])
    return quoted + ", …" * (len(names) > _MAX_QUOTED_NAMES) if names else None

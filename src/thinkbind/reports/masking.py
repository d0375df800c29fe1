"""Masks credentials in the parts of a report that may quote its input. Excerpts are masked when they are built."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.report import Report
from thinkbind.credentials import mask_credentials

Item = TypeVar("Item", bound=Struct)

# The lists of a report, each with the text fields of its items.
_ITEM_FIELDS = {
    "problems": ("message",),
    "exchanges": ("unchecked",),
    "scenarios": ("reason",),
    "findings": ("command", "owner", "api_said"),
    "bugs": ("owner",),
    "owners": ("name",),
    "by_conversation": ("owner",),
}


def mask_report(report: Report) -> Report:
    """Return `report` with credentials masked in its preface, notes, problems, errors, commands and owners."""
    changes: dict[str, Any] = {"notes": mask_credentials(report.notes), "preface": mask_credentials(report.preface)}
    for name, fields in _ITEM_FIELDS.items():
        changes[name] = getattr(report, name)
        for field in fields:
            changes[name] = _mask_field(changes[name], field)
    return replace(report, **changes)


def _mask_field(items: list[Item], field: str) -> list[Item]:
    texts = [text for text in {getattr(item, field) for item in items} if text]
    changed = {text: masked for text, masked in zip(texts, mask_credentials(texts), strict=True) if masked != text}
    if not changed:
        return items
    return [replace(item, **{field: changed.get(text := getattr(item, field), text)}) for item in items]

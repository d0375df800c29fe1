"""`Edit`: what a classifier returns."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.excerpts import Excerpt
from thinkbind.analysis.records import SpanPair
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding.state import Mismatch, MismatchKind

Section: TypeAlias = Literal["system", "tools", "content", "thinking"]

# Each of these causes accounts for every difference in its section.
_WHOLE_SECTION_CAUSES = (
    (Cause.SYSTEM_MESSAGE_HOISTED, "system"),
    (Cause.RESERIALIZED, "content"),
    (Cause.REPLY_SPLIT, "content"),
)


class Edit(Struct, frozen=True):
    """One difference between a request and the request that a thinking block came from."""

    cause: Cause
    path: str
    section: Section
    build_excerpt: Callable[[TextReader], Excerpt] | None = None  # must be picklable
    label: str | None = None  # the name of the tool concerned
    position: tuple[int, int] = (0, 0)  # the message and the block from which on it affects thinking
    note: str | None = None
    pattern: str | None = None  # if the digests show it
    variant: str = ""  # separates bugs with one cause; it must not depend on stored text, indexes or ids
    role: str = ""  # of the edited message
    is_user_text: bool = False  # the edit concerns only text blocks of user messages
    spans: SpanPair | None = None  # of the whole message, system prompt or tool list, before and after

    def affects(self, mismatch: Mismatch) -> bool:
        """Return whether this edit is a reason for `mismatch`."""
        is_before = self.position <= (mismatch.node.index, mismatch.block.index)
        if mismatch.binding is None or mismatch.kind is not MismatchKind.PREFIX:
            return self.section == "thinking" and is_before
        system, tools, content = mismatch.binding.prefix.compare_sections(mismatch.prefix)
        return {"system": system, "tools": tools, "content": content and is_before, "thinking": False}[self.section]


def deduplicate_edits(edits: list[Edit]) -> list[Edit]:
    """Return one edit for each mistake, from the edits that several blocks have shown."""
    covering = {edit.section: edit.cause for edit in edits if (edit.cause, edit.section) in _WHOLE_SECTION_CAUSES}
    distinct: dict[tuple[Cause, Section], Edit] = {}
    for edit in edits:
        if covering.get(edit.section, edit.cause) is edit.cause:
            distinct.setdefault((edit.cause, edit.section), edit)
    return list(distinct.values())

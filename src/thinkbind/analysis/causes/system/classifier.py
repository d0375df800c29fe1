"""Classifies a change of the system prompt."""

from itertools import zip_longest

from thinkbind.analysis.alignment import Hunk
from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit
from thinkbind.analysis.comparison import PartDifference, PartReference, RequestComparison
from thinkbind.analysis.excerpts import build_excerpt


def classify_system_change(comparison: RequestComparison) -> Edit:
    """Return the edit at the first block in which the two system prompts differ."""
    before, after = comparison.before.system, comparison.after.system
    pairs = zip_longest(before.blocks, after.blocks)
    old, new = next((old, new) for old, new in pairs if (old and old.digest) != (new and new.digest))
    difference = PartDifference(
        build_excerpt, PartReference(before.text_span, old), PartReference(after.text_span, new)
    )
    has_several_blocks = max(len(before.blocks), len(after.blocks)) > 1
    path = f"system.{(new or old).index}" if has_several_blocks else "system"
    has_same_template = comparison.before.prompt_key.template_hash == comparison.after.prompt_key.template_hash
    variant = "values" if has_same_template else "text"
    spans = (before.text_span, after.text_span)
    return Edit(Cause.SYSTEM_RERENDERED, path, "system", difference.build_excerpt, variant=variant, spans=spans)


def was_hoisted(comparison: RequestComparison, hunk: Hunk) -> bool:
    """Return whether the system message that `hunk` removes has moved into the system prompt."""
    system = comparison.after.system
    if not comparison.text_reader:
        return system.token_count > comparison.before.system.token_count
    text = (hunk.old[0].reference.read_value(comparison.text_reader) or {}).get("text")
    blocks = (
        PartReference(system.text_span, block).read_value(comparison.text_reader) or {} for block in system.blocks
    )
    return isinstance(text, str) and any(text in str(block.get("text")) for block in blocks)

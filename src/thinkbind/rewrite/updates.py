"""The wording of the updates that repair appends. docs/repair.md quotes it.

The vendor advises to state what changed as a fact, and never to write "ignore". A text is compared as *lines*, each
with its line break. A very long line counts as one line for each sentence, so that a clock in it costs one sentence.
"""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import compress, count
from operator import ne
from typing import NamedTuple

# Without this opening, Opus 5.6 may overlook a system message that follows tool results.
TOOL_RESULT_OPENING = "This app received the following while you were working."
SYSTEM_SUBJECT = "The system prompt"
_USER_SUBJECT = 'The text of my earlier message that begins "{start}"'
_CHANGED_LINES = (
    '{subject} has changed. Lines marked "+" replace the earlier lines marked "-". '
    "Unmarked lines only show the position, and everything else still applies."
)
_WHOLE_TEXT = "{subject} has changed. This version replaces the earlier one in full:"
_EMPTY_TEXT = "{subject} has been withdrawn, and no longer applies."
_ADDED_USER_TEXT = "I have added this to an earlier message:"
_HUNK_SEPARATOR = "@@"

_MAX_LINE_LENGTH = 400
_SENTENCE = re.compile(r".+?(?:[.!?;]\s+|\N{IDEOGRAPHIC FULL STOP}\n?|\Z)", re.DOTALL)
_QUOTED_START_LENGTH = 60
_MAX_CONTEXT_LINES = 20
_MAX_HUNKS_BY_POSITION = 20  # with more, the lines have probably shifted
_MAX_SEARCHED_LINES = 500_000
_MAX_COMPARED_PAIRS = 4_000_000  # `SequenceMatcher` can take quadratic time


class Hunk(NamedTuple):
    """The lines `old_start:old_end` of one text became the lines `new_start:new_end` of another."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def split_lines(text: str) -> list[str]:
    """Return the lines of `text`, with very long ones split into sentences. Joining them gives `text`."""
    lines = text.splitlines(keepends=True)
    if max(map(len, lines), default=0) <= _MAX_LINE_LENGTH:
        return lines
    return [part for line in lines for part in (_SENTENCE.findall(line) if len(line) > _MAX_LINE_LENGTH else [line])]


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading items that are equal, without a Python loop."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def find_hunks(old: Sequence[str], new: Sequence[str]) -> list[Hunk]:
    """Return the differences between the lines `old` and `new`, in order."""
    if len(old) == len(new):  # fast path for values that were rendered into a template
        indexes = list(compress(count(), map(ne, old, new)))
        if len(indexes) <= _MAX_HUNKS_BY_POSITION:
            return _merge_hunks([Hunk(index, index + 1, index, index + 1) for index in indexes])
    start = count_common_prefix(old, new)
    suffix_length = count_common_prefix(old[start:][::-1], new[start:][::-1])
    old_end = len(old) - suffix_length
    new_end = len(new) - suffix_length
    if (old_end - start) * (new_end - start) > _MAX_COMPARED_PAIRS:
        return [Hunk(start, old_end, start, new_end)]
    opcodes = SequenceMatcher(None, old[start:old_end], new[start:new_end]).get_opcodes()
    return [Hunk(*(start + index for index in indexes)) for tag, *indexes in opcodes if tag != "equal"]


def format_update(subject: str, old: Sequence[str], new: Sequence[str], hunks: Sequence[Hunk]) -> str:
    """Return the text that states the `hunks` from `old` to `new`, or all of `new` if that is shorter."""
    replacement = format_replacement(subject, new)
    changed_lines = _format_hunks(old, new, hunks)
    if changed_lines is None:
        return replacement
    return min(replacement, f"{_CHANGED_LINES.format(subject=subject)}\n\n{changed_lines}", key=len)


def format_replacement(subject: str, lines: Sequence[str]) -> str:
    """Return the text that states that `subject` now consists of `lines`."""
    text = "".join(lines).strip()
    return f"{_WHOLE_TEXT.format(subject=subject)}\n\n{text}" if text else _EMPTY_TEXT.format(subject=subject)


def format_user_update(old_text: str, new_text: str) -> str:
    """Return the text that states that `new_text` replaces `old_text`, which may be empty, in an earlier message."""
    if not old_text:
        return f"{_ADDED_USER_TEXT}\n\n{new_text}"
    subject = _USER_SUBJECT.format(start=" ".join(old_text[:_QUOTED_START_LENGTH].split()))
    old = split_lines(f"{old_text}\n")
    new = split_lines(f"{new_text}\n")
    return format_update(subject, old, new, find_hunks(old, new))


def _format_hunks(old: Sequence[str], new: Sequence[str], hunks: Sequence[Hunk]) -> str | None:
    """Return `hunks` with marked lines, or None if no reasonable context identifies the position of one."""
    if len(hunks) * len(old) > _MAX_SEARCHED_LINES:
        return None
    sections = []
    for hunk in hunks:
        if (context := _find_context(old, hunk)) is None:
            return None
        marked_lines = [
            *(f"  {line}" for line in old[context.start : hunk.old_start]),
            *(f"- {line}" for line in old[hunk.old_start : hunk.old_end]),
            *(f"+ {line}" for line in new[hunk.new_start : hunk.new_end]),
            *(f"  {line}" for line in old[hunk.old_end : context.stop]),
        ]
        sections.append("\n".join([_HUNK_SEPARATOR, *(line.removesuffix("\n") for line in marked_lines)]))
    return "\n".join(sections)


def _find_context(old: Sequence[str], hunk: Hunk) -> range | None:
    """Return the smallest range of lines around `hunk` that is not blank and occurs once in `old`, or None."""
    for line_count in range(1, _MAX_CONTEXT_LINES + 1):
        start = max(0, hunk.old_start - line_count)
        lines = old[start : hunk.old_end + line_count]
        if not "".join(lines).strip():
            continue
        if _count_occurrences(old, lines) == 1:
            return range(start, start + len(lines))
    return None


def _count_occurrences(lines: Sequence[str], run: Sequence[str]) -> int:
    if lines.count(run[0]) == 1:
        return 1
    return sum(lines[index : index + len(run)] == run for index, line in enumerate(lines) if line == run[0])


def _merge_hunks(hunks: list[Hunk]) -> list[Hunk]:
    """Return `hunks` with the adjacent ones joined."""
    merged: list[Hunk] = []
    for hunk in hunks:
        if merged and merged[-1].old_end == hunk.old_start:
            merged[-1] = merged[-1]._replace(old_end=hunk.old_end, new_end=hunk.new_end)
        else:
            merged.append(hunk)
    return merged

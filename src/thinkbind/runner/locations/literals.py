"""Finds the literal text around a finding's change in source files."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from thinkbind.analysis.report import CodeLocation, Finding
from thinkbind.runner.locations.sources import SourceFile

# Source code holds an escape or a placeholder where the excerpt has one of these.
_PHRASE_BOUNDARY = re.compile(r'\\u[0-9a-f]{4}|\\.|[\d"{}…]+|\[masked\]')
_SIMULATED_TEXT = re.compile(r"[Ss]imulated|with your tools|context window with ordinary|Probe $|naïve")
_MIN_PHRASE_LENGTH = 8
_MAX_MATCHES = 4  # a phrase with more is too common to be a hint


def find_literal_locations(finding: Finding, files: Sequence[SourceFile]) -> list[CodeLocation]:
    """Return the lines of `files` that hold the most specific phrase at the change of `finding`."""
    for phrase in _iter_phrases(finding.before or "", finding.after or ""):
        matches = (
            CodeLocation(str(file.path), line_number, file.find_function(line_number))
            for file in files
            if phrase in file.text
            for line_number, line in enumerate(file.lines, 1)
            if phrase in line and not line.lstrip().startswith(("#", "//"))
        )
        locations = list(islice(matches, _MAX_MATCHES + 1))
        if 0 < len(locations) <= _MAX_MATCHES:
            return locations
    return []


def _iter_phrases(before: str, after: str) -> Iterator[str]:
    """Yield phrases of the new text, then of the text just before the change, then of the old text."""
    common_length = len(os.path.commonprefix([before, after]))  # noqa: RUF071 (these are texts, not paths)
    start = len(re.sub(r"\w*$", "", after[:common_length]))  # of the word in which the texts begin to differ
    for fragment in _split_fragments(after[start:]):
        yield from _iter_word_ranges(fragment)
    for fragment in _split_fragments(after[:start])[-1:]:
        yield from _iter_word_ranges(fragment, from_end=True)
    for fragment in _split_fragments(before[start:]):
        yield from _iter_word_ranges(fragment)


def _split_fragments(text: str) -> list[str]:
    """Split `text` at escapes, digits and placeholders, and omit short and simulated fragments."""
    fragments = _PHRASE_BOUNDARY.split(text)
    return [
        part.strip()
        for part in fragments
        if len(part.strip()) >= _MIN_PHRASE_LENGTH and not _SIMULATED_TEXT.search(part)
    ]


def _iter_word_ranges(fragment: str, from_end: bool = False) -> Iterator[str]:
    """Yield `fragment`, then shorter runs of at least three of its words, since a template may hold only a part."""
    yield fragment
    words = fragment.split(" ")
    for word_count in range(len(words) - 1, 2, -1):
        starts = range(len(words) - word_count + 1)
        for start in reversed(starts) if from_end else starts:
            if len(phrase := " ".join(words[start : start + word_count])) >= _MIN_PHRASE_LENGTH:
                yield phrase

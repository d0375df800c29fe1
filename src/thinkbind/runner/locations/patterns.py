"""Finds the statements that typically cause a finding, without the evidence of a line that first ran before it.

A window or a template runs for every request, long before it first changes one. Other languages have no trace at all.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.report import CodeLocation, Finding
from thinkbind.runner.locations.ranking import HISTORY_WORDS, is_dependency, select_name_words
from thinkbind.runner.locations.sources import SourceFile

_WINDOW = re.compile(
    r"\[\s*-[^:\n]+:\s*\]|\bdel\s.*\[.*:|\.(?:pop\(0\)|popleft\(|shift\(|splice\(|slice\(\s*-)|\bmaxlen\s*="
)
_SUFFIX_SLICE = re.compile(r"\[[^:\n\"']*[a-z][^:\n\"']*:\s*\]|\.slice\([^,\n]*[a-z][^,\n]*\)")
_TRUNCATION = re.compile(r"\[\s*:[^\]\n]+\]|\.(?:slice|substring)\(0,")
_CONTENT_ASSIGNMENT = re.compile(r"""(?:\.(?:content|text)|\[["'](?:content|text)["']\])\s*\+?=[^=]""")
_CLOCK_READ = re.compile(r"\.(?:now|utcnow|today|strftime|localtime|gmtime)\(|\bnew Date\(\)", re.IGNORECASE)
_SYSTEM_ASSIGNMENT = re.compile(r"""(?:system|instructions)\w*(?:["']\])? \+?= """, re.IGNORECASE)
_TOOLS_MUTATION = re.compile(r"""tools\w*(?:["']\])?(?: \+?= |\.(?:append|push|sort|extend)\()""", re.IGNORECASE)
# In a library, only a slice that keeps the end of a sequence of messages is specific enough.
_LIBRARY_WINDOW = re.compile(r"(?:message|history|turn|run|step|event|item)\w*\[\s*-[^\]:]+:\s*\]", re.IGNORECASE)
_CONSTRUCTOR_NAMES = ("__init__", "constructor")
_MAX_LINE_LENGTH = 500  # a longer line is minified


def find_typical_statements(
    finding: Finding, lines: Sequence[CodeLocation], read_source: Callable[[Path], SourceFile]
) -> list[CodeLocation]:
    """Return those of the project's `lines` that are typical of the cause of `finding`, best first."""
    patterns = _select_patterns(finding)
    name_pattern = re.compile(select_name_words(finding), re.IGNORECASE)
    scored = []
    for line in lines:
        if is_dependency(line.file):
            continue
        source = read_source(Path(line.file))
        text = source.get_line(line.line)
        if match_count := sum(bool(pattern.search(text)) for pattern in patterns):
            function = source.find_function(line.line)
            score = (
                match_count
                + bool(patterns[0].search(text))
                + 2 * bool(name_pattern.search(function))
                + bool(HISTORY_WORDS.search(text))
                - (function in _CONSTRUCTOR_NAMES)
            )
            scored.append((score, CodeLocation(line.file, line.line, function)))
    return [location for _, location in sorted(scored, key=lambda pair: -pair[0])]


def find_window_slices(
    finding: Finding, lines: Sequence[CodeLocation], read_source: Callable[[Path], SourceFile]
) -> list[CodeLocation]:
    """Return those of `lines`, in a library too, that could apply the sliding window of `finding`."""
    if finding.cause != Cause.ROLLING_TRUNCATION.value:
        return []
    return [line for line in lines if _LIBRARY_WINDOW.search(read_source(Path(line.file)).get_line(line.line))]


def iter_matching_lines(finding: Finding, files: Iterable[SourceFile]) -> Iterator[CodeLocation]:
    """Yield the candidates for `find_typical_statements` in `files`, without the names of their functions."""
    patterns = _select_patterns(finding)
    for file in files:
        for line_number, text in enumerate(file.lines, 1):
            if len(text) <= _MAX_LINE_LENGTH and any(pattern.search(text) for pattern in patterns):
                yield CodeLocation(str(file.path), line_number, "")


def _select_patterns(finding: Finding) -> tuple[re.Pattern[str], ...]:
    """Return the patterns of the statements that can cause `finding`, the most specific first."""
    section = (finding.path or "").partition(".")[0]
    if section in ("system", "tools"):
        assignment = _SYSTEM_ASSIGNMENT if section == "system" else _TOOLS_MUTATION
        return (_CLOCK_READ, assignment) if finding.scenario == "clock" else (assignment,)
    if finding.cause in (Cause.ROLLING_TRUNCATION.value, Cause.TURN_REMOVED.value, Cause.TAIL_KEPT.value):
        return _WINDOW, _SUFFIX_SLICE
    return (_CONTENT_ASSIGNMENT, _TRUNCATION) if finding.cause.endswith("_rewritten") else ()

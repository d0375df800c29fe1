"""Ranks the functions that first ran before an edit by how likely each is to have made it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.report import CodeLocation, Finding
from thinkbind.runner.locations.sources import SourceFile

_SHORTENING_WORDS = (
    "trim|truncat|compact|compress|condens|summar|prun|clear|reduc|shorten|shrink|window|evict|strip|remov|drop|elid"
    "|forget|mask|slic|rewrit|filter"
)
_REPLY_WORDS = "think|signature|assistant"
# A line that handles thinking, builds an assistant message, or selects the text blocks.
_REPLY_LINE = re.compile(r"""think|role\W*[=:]\W*(?:\w+\.)?assistant|==\s*["']text["']""", re.IGNORECASE)
# Code that only observes the traffic, by the name of its module or function.
_OBSERVER_NAME = re.compile(r"logg|telemetry|tracing|tracer|metric|cost|usage|token_(?:count|detail)", re.IGNORECASE)
_WORDS_BY_PATH = {"system": "system|prompt|instruction", "tools": "tool"}
HISTORY_WORDS = re.compile(r"message|history|content|block|result|(?<!re)turn|system|tools|prompt", re.IGNORECASE)
# Deletion, a destructive method, a slice, or an assignment to an element or an attribute.
_MUTATION = re.compile(
    r"^\s*del\s|\.(?:pop|popleft|remove|clear|insert)\(|\[[^\]\n]*:[^\]\n]*\]|^\s*[\w.]+(?:\[.*\]|\.\w+)\s*\+?=[^=]"
)
# A deletion, or an assignment to an element or an attribute, as opposed to a local variable.
_STATE_CHANGE = re.compile(r"(?:^|[;:])\s*(?:del\s|[\w.]+(?:\[.*\]|\.\w+)\s*\+?=[^=])")
_MIN_SCORE = 2
_MAX_SCORE_GAP = 1  # a function that scores further below the best one is not shown,
_SUFFICIENT_PROJECT_SCORE = 3  # unless it is in the project and has this score


def rank_new_lines(
    finding: Finding, new_lines: Sequence[CodeLocation], read_source: Callable[[Path], SourceFile]
) -> list[CodeLocation]:
    """Return the highest-scoring of `new_lines` in each plausible function, best first."""
    name_words = select_name_words(finding)
    name_pattern = re.compile(name_words, re.IGNORECASE)
    best_by_function: dict[tuple[str, str], tuple[int, CodeLocation]] = {}
    for location in new_lines:
        source = read_source(Path(location.file))
        # A comprehension or a lambda belongs to the function around it.
        function = source.find_function(location.line) if location.function.startswith("<") else location.function
        text = source.get_line(location.line)
        is_library = is_dependency(location.file)
        if is_library and _OBSERVER_NAME.search(f"{source.path.name} {function}"):
            continue
        is_relevant = bool(name_pattern.search(function))
        if name_words == _REPLY_WORDS:
            # Each new shape of reply runs much new code. A library's module that names thinking seldom loses it all.
            is_relevant |= bool(_REPLY_LINE.search(text))
            is_cleared = is_library and finding.retention == 0 and "thinking" in source.text
            if is_cleared or (is_library and not is_relevant):
                continue
        score = (
            3 * is_relevant
            + 2 * bool(_MUTATION.search(text) and HISTORY_WORDS.search(text))
            + bool(_MUTATION.search(text) or HISTORY_WORDS.search(text))
            + (not is_library) * (1 + 2 * bool(_STATE_CHANGE.search(text)))
            - 3 * function.startswith("__")
        )
        key = location.file, function
        if key not in best_by_function or score > best_by_function[key][0]:
            best_by_function[key] = score, CodeLocation(location.file, location.line, function)
    ranked = sorted(best_by_function.values(), key=lambda pair: -pair[0])
    return [
        location
        for score, location in ranked
        if score >= max(_MIN_SCORE, ranked[0][0] - _MAX_SCORE_GAP)
        or (score >= _SUFFICIENT_PROJECT_SCORE and not is_dependency(location.file))
    ]


def is_dependency(path: str) -> bool:
    """Return whether `path` is in an installed package, as opposed to the user's project."""
    return "-packages" in path


def select_name_words(finding: Finding) -> str:
    """Return the pattern of the words that the name of a function which causes `finding` is likely to have."""
    section = (finding.path or "").partition(".")[0]
    if section in _WORDS_BY_PATH:
        return _WORDS_BY_PATH[section]
    is_about_replies = finding.cause.startswith(("thinking", "reply", "predecessor", "signature"))
    return _REPLY_WORDS if is_about_replies or finding.cause == Cause.RESERIALIZED.value else _SHORTENING_WORDS

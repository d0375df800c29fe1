"""The one function that decides a report's outcome, and the typed facts that it takes."""

from collections.abc import Sequence
from typing import NamedTuple

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.report import Blocks, Finding, NoteKind, Outcome, Problem

__all__ = ["NO_FACTS", "Note", "NoteKind", "ReportFacts", "decide_outcome"]

_PREVENTS_PASS = frozenset(NoteKind) - {NoteKind.HINT, NoteKind.TRAFFIC_LIMIT}


class Note(NamedTuple):
    """A sentence for the report. Its kind decides whether the traffic can still be clean."""

    kind: NoteKind
    text: str


class ReportFacts(NamedTuple):
    """What the source of the traffic knows beyond the analyzed exchanges."""

    notes: Sequence[Note] = ()
    problems: Sequence[Problem] = ()
    skipped_record_count: int = 0
    skipped_files: Sequence[str] = ()
    required_coverage: Sequence[str] = ()
    command_status: int | None = None  # if the command failed


NO_FACTS = ReportFacts()


def decide_outcome(
    findings: Sequence[Finding], blocks: Blocks, notes: Sequence[Note], problems: Sequence[Problem]
) -> Outcome:
    """Return the outcome. It is clean only if some thinking came back, and everything was checked without an error."""
    error_causes = {finding.cause for finding in findings if finding.severity == "error"}
    if error_causes:
        return "thinking_lost" if error_causes == {Cause.THINKING_LOST.value} else "edit"
    is_incomplete = any(note.kind in _PREVENTS_PASS for note in notes)
    is_unreadable = any(problem.severity == "error" for problem in problems)
    # An agent that is known to send no thinking back has no block to check.
    is_checked = blocks.sent_back or any(finding.known for finding in findings)
    return "nothing_checked" if is_incomplete or is_unreadable or not is_checked else "clean"

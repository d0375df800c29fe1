"""`ReadSummary`: what a reader found besides exchanges. The summaries of several readers give one set of facts."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.outcome import Note, NoteKind, ReportFacts
from thinkbind.analysis.report import Problem


class ReadSummary(Struct):
    """The files and records that gave no flow, in the order in which they were read."""

    problems: list[Problem] = []
    skipped_files: list[str] = []
    skipped_record_count: int = 0
    omitted_locations: list[str] = []  # of requests with thinking that the recorder left out
    unmatched_locations: list[str] = []  # of batch results without a request
    has_batches: bool = False
    # These two describe a byte range of a file.
    line_count: int = 0
    needs_whole_file: bool = False  # its records depend on others in the file

    def clear_unread_input(self) -> None:
        """Forget the problems, and the files and records that were skipped or omitted."""
        self.problems = []
        self.skipped_files = []
        self.skipped_record_count = 0
        self.omitted_locations = []

    def shift_lines(self, line_offset: int) -> "ReadSummary":
        """Return a copy with `line_offset` added to the line numbers of its problems."""
        problems = [replace(problem, line=problem.line and problem.line + line_offset) for problem in self.problems]
        return replace(self, problems=problems)


def build_report_facts(summaries: Sequence[ReadSummary]) -> ReportFacts:
    """Return the facts on the input that `summaries` describe in order."""
    unmatched = [location for summary in summaries for location in summary.unmatched_locations]
    omitted = [location for summary in summaries for location in summary.omitted_locations]
    notes = []
    for locations, description in (
        (unmatched, "batch results match no recorded batch request"),
        (omitted, "requests held thinking, but were not recorded because they were invalid JSON"),
    ):
        if locations:
            text = f"{len(locations)} of the {description}, and went unchecked; the first is at {locations[0]}"
            notes.append(Note(NoteKind.UNCHECKED_THINKING, text))
    return ReportFacts(
        notes=notes,
        problems=[problem for summary in summaries for problem in summary.problems],
        skipped_record_count=sum(summary.skipped_record_count for summary in summaries),
        skipped_files=[name for summary in summaries for name in summary.skipped_files],
    )

"""Computes the parts of a `Report` that follow from its findings and counts: the outcome, the notes and the bugs."""

from msgspec.structs import replace

from thinkbind.analysis.bugs import list_bugs, list_owners
from thinkbind.analysis.notes import DERIVED_KINDS, explain_nothing_checked, iter_traffic_notes
from thinkbind.analysis.outcome import NO_FACTS, Note, ReportFacts, decide_outcome
from thinkbind.analysis.report import NoteKind, Report
from thinkbind.analysis.retention import compute_retention


def complete_report(report: Report, facts: ReportFacts = NO_FACTS) -> Report:
    """Return `report` with `facts` added, and with every derived field computed anew.

    Call it after any change of a report's findings. The notes from the source of the traffic are kept, once each.
    """
    source_notes = [note for note in list_typed_notes(report) if note.kind not in DERIVED_KINDS]
    notes = list(dict.fromkeys([*iter_traffic_notes(report), *source_notes, *facts.notes]))
    if missing := [item for item in facts.required_coverage if not report.coverage.has(item)]:
        notes.append(Note(NoteKind.MISSING_COVERAGE, f"--require: the run did not cover {', '.join(missing)}"))
    problems = [*report.problems, *facts.problems]
    outcome = decide_outcome(report.findings, report.blocks, notes, problems)
    is_explained = any(note.kind is NoteKind.NOTHING_CHECKED for note in notes)
    if outcome == "nothing_checked" and not report.blocks.sent_back and not is_explained:
        notes.insert(0, explain_nothing_checked(report))
    bugs = list_bugs(report.findings, report.by_conversation)
    return replace(
        report,
        outcome=outcome,
        fidelity="partial" if report.limitations else "exact",
        retention=compute_retention(report.counts.retained_blocks, report.counts.expected_blocks),
        bugs=bugs,
        owners=list_owners(bugs, report.by_conversation),
        notes=[note.text for note in notes],
        note_kinds=[note.kind for note in notes],
        problems=problems,
        skipped=report.skipped + facts.skipped_record_count,
        skipped_files=[*report.skipped_files, *facts.skipped_files],
        command_status=facts.command_status or report.command_status,
    )


def list_typed_notes(report: Report) -> list[Note]:
    """Return the notes of `report` with their kinds. A note that has no kind is a hint."""
    kinds = report.note_kinds + [NoteKind.HINT] * len(report.notes)
    return list(map(Note, kinds, report.notes))

"""A baseline is an earlier JSON report. The bugs in it are known, and no longer fail a command."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from thinkbind.analysis.completion import complete_report
from thinkbind.analysis.outcome import Note, ReportFacts
from thinkbind.analysis.report import NoteKind, Report, Severity
from thinkbind.errors import ThinkbindError


class Baseline(NamedTuple):
    """The known bugs."""

    fingerprints: frozenset[str]
    causes: frozenset[str]  # of the findings that have no fingerprint, as in a report of thinkbind 0.1.0


class _StoredFinding(msgspec.Struct):
    cause: str
    severity: Severity
    fingerprint: str = ""
    known: bool = False


class _StoredReport(msgspec.Struct):
    findings: list[_StoredFinding]


def load_baseline(path: Path) -> Baseline:
    """Return the errors of the JSON report at `path`. Raises `ThinkbindError` if it is unreadable or no report."""
    try:
        stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=_StoredReport)
    except OSError as error:
        problem = error.strerror
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        problem = f"not a JSON report ({error})"
    else:
        findings = [finding for finding in stored.findings if finding.severity == "error" or finding.known]
        return Baseline(
            frozenset(finding.fingerprint for finding in findings if finding.fingerprint),
            frozenset(finding.cause for finding in findings if not finding.fingerprint),
        )
    raise ThinkbindError(f"baseline {path}: {problem}; write one with --format json --output FILE")


def apply_baseline(report: Report, baseline: Baseline | None) -> Report:
    """Return `report` with each error that `baseline` has as a known warning, and with the outcome that follows."""
    if baseline is None:
        return report
    findings = [
        replace(finding, severity="warning", known=True)
        if finding.severity == "error"
        and (finding.fingerprint in baseline.fingerprints or finding.cause in baseline.causes)
        else finding
        for finding in report.findings
    ]
    texts = []
    if baseline.causes:
        texts.append("the baseline has no fingerprints, so it hides every bug with the same cause; write it again")
    if absent_count := len(baseline.fingerprints - {finding.fingerprint for finding in findings}):
        texts.append(f"{absent_count:,} of the bugs in the baseline did not occur")
    facts = ReportFacts([Note(NoteKind.HINT, text) for text in texts])
    return complete_report(replace(report, findings=findings), facts)

"""Classifies what the API's response says, and compares it with our verdict."""

from collections.abc import Iterator, Sequence

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.recorded import ACCOUNT_REASONS, RecordedVerdict
from thinkbind.analysis.report import Failing
from thinkbind.binding.state import MODEL_MISMATCH, PREFIX_MISMATCH, Mismatch

_DROP_CAUSES = ((Cause.MODEL_SWITCHED, (MODEL_MISMATCH,)), (Cause.ACCOUNT_SWITCHED, ACCOUNT_REASONS))


def iter_drops(failing: Sequence[Failing]) -> Iterator[tuple[Cause, list[str]]]:
    """Yield each cause other than an edit for which blocks are dropped, with the paths of those blocks."""
    for cause, reasons in _DROP_CAUSES:
        if paths := [entry.path for entry in failing if entry.reason in reasons]:
            yield cause, paths


def list_accepted_mismatches(stale: list[Mismatch], verdict: RecordedVerdict) -> list[Mismatch]:
    """Return the `stale` blocks that fail by our rules, but that the API is on record as accepting."""
    paths = verdict.paths
    if verdict.is_refusal:  # it says nothing about the blocks after the one that it names
        stale = stale[: next((index for index, mismatch in enumerate(stale) if mismatch.path in paths), 0)]
    return [mismatch for mismatch in stale if mismatch.reason == PREFIX_MISMATCH and mismatch.path not in paths]


def format_recorded_failures(failing: Sequence[Failing]) -> str:
    """Return a one-line summary of the API's `input_transformations`."""
    return f"{failing[0].reason} at {failing[0].path}" + f" and {len(failing) - 1} more" * (len(failing) > 1)

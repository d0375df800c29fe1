"""The notes that follow from a report's own counts."""

from collections.abc import Iterator

from thinkbind.analysis.outcome import Note
from thinkbind.analysis.report import NoteKind, Report

# Every other kind comes from the source of the traffic, and cannot be computed again from the report.
DERIVED_KINDS = frozenset({NoteKind.TRAFFIC_LIMIT, NoteKind.UNCHECKED_REQUESTS, NoteKind.NO_BLOCK_CHECKED})


def iter_traffic_notes(report: Report) -> Iterator[Note]:
    """Yield what the traffic of `report` cannot show, and why some of its requests were not checked."""
    counts = report.counts
    if counts.assumed_replies:
        yield Note(
            NoteKind.TRAFFIC_LIMIT,
            f"thinking was assumed for {counts.assumed_replies:,} of the requests (--assume-thinking): the verdict "
            "says what would happen on a model that binds its thinking, not what happened",
        )
    if report.limitations:
        yield Note(NoteKind.TRAFFIC_LIMIT, f"the log is partial; it cannot show: {'; '.join(report.limitations)}")
    if counts.unknown_replies:
        yield Note(
            NoteKind.TRAFFIC_LIMIT,
            f"{counts.unknown_replies} of the requests have no recorded response, so an edit inside a reply, lost "
            "thinking, and an edit made before the log starts cannot be seen there",
        )
    if unchecked := [(index, exchange) for index, exchange in enumerate(report.exchanges) if exchange.unchecked]:
        with_thinking = [(index, exchange) for index, exchange in unchecked if exchange.unchecked_thinking]
        index, first = (with_thinking or unchecked)[0]
        yield Note(
            NoteKind.UNCHECKED_REQUESTS if with_thinking else NoteKind.TRAFFIC_LIMIT,
            f"{len(unchecked)} of the requests went unchecked; request {index + 1} as {first.unchecked}",
        )


def explain_nothing_checked(report: Report) -> Note:
    """Return the reason why no thinking block of `report` was checked."""
    if not report.requests:
        text = "there was no Messages request"
    elif report.blocks.untraced:
        text = "no thinking block could be traced to the reply that issued it; record from the first request on"
    elif report.counts.refused_requests == report.requests:
        text = "every request was refused"
    elif report.counts.resent_replies:
        text = "the replies came back without their thinking"
    elif not report.blocks.issued:
        text = "no reply had thinking in it; use a model that thinks, or switch thinking on"
    else:
        text = "no reply with thinking came back in a later request; it takes a second turn or a tool round"
    return Note(NoteKind.NO_BLOCK_CHECKED, text)

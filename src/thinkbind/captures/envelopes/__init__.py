"""The JSON objects in which loggers store exchanges. To add one, implement `Envelope` and list it in `ENVELOPES`.

`search` finds these envelopes inside others, and finds the bodies in an unknown envelope by their content.
"""

from collections.abc import Iterator
from typing import Protocol

from thinkbind.captures.envelopes import bedrock, claude_tap, inspect_ai, langsmith, litellm, otlp
from thinkbind.captures.records import HttpRecord, Location, UnreadableRecordError
from thinkbind.protocol.body import Json


class Envelope(Protocol):
    """The functions of an envelope module."""

    def can_decode(self, value: Json) -> bool:
        """Return whether `value` is this envelope, judging by its keys."""

    def decode_records(self, value: Json, location: Location) -> Iterator[HttpRecord | UnreadableRecordError]:
        """Yield the Claude exchanges in `value`. Raises `UnreadableRecordError` or one of `SHAPE_ERRORS`."""


ENVELOPES: tuple[Envelope, ...] = (otlp, bedrock, litellm, langsmith, inspect_ai, claude_tap)

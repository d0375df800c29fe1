"""Encodes events as JSON Lines. Checksums are chained, so a changed, missing or moved line is detected."""

import re
import zlib
from typing import Any

import msgspec

from thinkbind.journal.events import Event, StartEvent
from thinkbind.protocol.body import DECODE_ERRORS, Json

VERSION = 1
_VERSION_FIELD = "thinkbind_journal"
# Matches the keys anywhere in the first line, because another program may have reordered them.
FIRST_LINE_PATTERN = re.compile(rb'\{(?=[^\n]*"%b"\s*:\s*\d)[^\n]*"event"\s*:\s*"start"' % _VERSION_FIELD.encode())

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_encode_canonical = msgspec.json.Encoder(order="sorted").encode


class JournalLineError(Exception):
    """A line of a journal is invalid. The message never quotes the line."""


def encode_line(event: Event, checksum: int) -> tuple[bytes, int]:
    """Return the line for `event` and its checksum, given the `checksum` of the previous line."""
    fields: Json = msgspec.to_builtins(event)
    if isinstance(event, StartEvent):
        fields = {_VERSION_FIELD: VERSION, **fields}
    checksum = zlib.crc32(_encode_canonical(fields), checksum)
    return msgspec.json.encode({**fields, "crc": checksum}) + b"\n", checksum


def decode_line(line: bytes, checksum: int | None) -> tuple[Event, int]:
    """Return the event in `line` and its checksum. `checksum` is that of the previous line, or None for the first."""
    try:
        fields = _decode_object(line)
    except DECODE_ERRORS:
        raise JournalLineError("the line is damaged: it is not a JSON object") from None
    if checksum is None:
        _check_version(fields.get(_VERSION_FIELD))
    stored_checksum = fields.pop("crc", None)
    if stored_checksum != zlib.crc32(_encode_canonical(fields), checksum or 0):
        raise JournalLineError("the checksum is wrong: this line was changed, or the one before it is missing")
    fields.pop(_VERSION_FIELD, None)
    try:
        return msgspec.convert(fields, Event), stored_checksum
    except msgspec.ValidationError:
        raise JournalLineError("the line is not an event that this version of thinkbind supports") from None


def _check_version(version: object) -> None:
    if not isinstance(version, int):
        raise JournalLineError("not a conversation's journal")
    if version != VERSION:
        raise JournalLineError(
            f"the journal has version {version}, and this thinkbind reads {VERSION}; upgrade thinkbind"
        )

"""claude-tap's trace records, and its `json` and `compact` exports.

It reassembles a stream without the signatures. So all thinking blocks get stand-ins, in requests and in replies.
"""

from collections.abc import Iterator
from typing import Any

from thinkbind.captures import limitations
from thinkbind.captures.fields import find_request_id
from thinkbind.captures.records import HttpRecord, Location, get_dict, get_field, get_list
from thinkbind.protocol.body import Json

_BUNDLE_MARKER = "__claude_tap_compact_trace__"
_RECORD_MARKER = "__claude_tap_compact_record__"
_BLOB_MARKER = "__claude_tap_blob_ref__"


def can_decode(value: Json) -> bool:
    """Return whether `value` is a trace record, an exported turn or a compact bundle."""
    if "turn" in value and "duration_ms" in value and isinstance(value.get("response"), dict):
        return "body" in get_dict(value.get("request")) or ("messages" in value and "usage" in value["response"])
    return _BUNDLE_MARKER in value


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord]:
    """Yield the exchanges in `value`."""
    if _BUNDLE_MARKER not in value:
        yield _decode_turn(value, location.line)
        return
    for item in value["records"]:
        yield _decode_turn(
            _resolve_blobs(item["record"] if _RECORD_MARKER in item else item, value["blobs"]), location.line
        )


def _resolve_blobs(value: Any, blobs: Json) -> Any:
    if isinstance(value, list):
        return [_resolve_blobs(item, blobs) for item in value]
    if not isinstance(value, dict):
        return value
    if _BLOB_MARKER in value:
        return blobs[value[_BLOB_MARKER]["hash"]]["payload"]
    return {name: _resolve_blobs(member, blobs) for name, member in value.items()}


def _decode_turn(turn: Json, line: int) -> HttpRecord:
    response = turn["response"]
    if request := turn.get("request"):
        record = HttpRecord(
            line,
            request.get("body"),
            response.get("body"),
            response.get("status"),
            f"{turn.get('upstream_base_url') or ''}{request.get('path')}",
            request.get("headers"),
            request.get("method"),
            find_request_id(response.get("headers")),
            limitations=frozenset({limitations.SIGNATURES}),
        )
    else:
        # The export has an empty `content` for an error and for a token count.
        reply = {"type": "message", **response} if response.get("content") else None
        body = {name: turn.get(name) for name in ("model", "system", "tools", "messages")}
        record = HttpRecord(
            line,
            body,
            reply,
            limitations=frozenset({limitations.SIGNATURES, limitations.PARAMETERS}),
            is_thread_omitted=True,
        )
    for message in get_list(get_field(record.request, "messages")):
        _remove_signatures(message, keeps_empty=True)
    _remove_signatures(record.response, keeps_empty=False)
    return record._replace(envelopes=(turn,), signature_scope="claude-tap")


def _remove_signatures(message: Any, keeps_empty: bool) -> None:
    """Remove the signature fields from `message`. In a request, an empty one is the client's fault and must stay."""
    for block in get_list(get_field(message, "content")):
        if get_field(block, "type") == "thinking" and (block.get("signature") or not keeps_empty):
            block.pop("signature", None)

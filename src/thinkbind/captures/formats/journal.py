"""The journal of a `Conversation`. It stores each message once, so each request is rebuilt by replaying it."""

from collections.abc import Iterator

import msgspec

from thinkbind.captures.formats import lines
from thinkbind.captures.records import JsonRecord, Record, UnreadableRecordError
from thinkbind.journal.adapting import build_request_fields, get_rules, list_required_betas
from thinkbind.journal.events import CompactEvent, Event, SentRequest, TurnEvent
from thinkbind.journal.lines import FIRST_LINE_PATTERN, JournalLineError
from thinkbind.journal.state import JournalReplay, JournalState
from thinkbind.protocol.betas import BINDING_CONTROLS
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PLATFORMS


def can_read(head: bytes) -> bool:
    """Return whether `head` starts with the first line of a journal."""
    return bool(FIRST_LINE_PATTERN.match(head))


def parse_records(chunks: Iterator[bytes]) -> Iterator[Record]:
    """Yield a record for each request that the journal's events describe."""
    replay = JournalReplay()
    for record in lines.parse_records(chunks):
        if not isinstance(record, JsonRecord):
            yield record
            continue
        try:
            event = replay.read(record.text)
        except JournalLineError as error:
            raise UnreadableRecordError(f"{error}; the rest was not read", record.line) from None
        if replay.state and (exchange := _rebuild_event_exchange(event, replay.state)):
            yield JsonRecord(record.line, msgspec.json.encode(exchange))
        replay.apply(event)


def _rebuild_event_exchange(event: Event, state: JournalState) -> Json | None:
    """Return the exchange that produced `event`, or None if it involved no request. `state` precedes `event`."""
    if isinstance(event, TurnEvent):
        return _build_exchange(state, state.messages + state.build_added_messages(event.turn_input), event.sent)
    if isinstance(event, CompactEvent) and event.sent:
        return _build_exchange(state, state.messages[: event.split_index], event.sent, compaction={"type": "summarize"})
    return None


def _build_exchange(state: JournalState, messages: list[Json], sent: SentRequest, **fields: Json) -> Json:
    """Return an exchange in the capture format, with `messages` and the extra request `fields`."""
    request = build_request_fields(state, messages, get_rules().get_model(sent.model, sent.platform), sent.platform)
    betas = list_required_betas(state, request["messages"], sent.platform)
    if sent.on_mismatch:
        betas.add(BINDING_CONTROLS)
        fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": sent.on_mismatch}}
    return {
        "request": {"model": sent.model, **fields, **request},
        "headers": {"anthropic-beta": ",".join(sorted(betas))},
        "status": 200,
        "response": sent.reply,
        "url": PLATFORMS[sent.platform].messages_path,
    }

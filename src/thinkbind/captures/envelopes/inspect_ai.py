"""Inspect's evaluation logs: the members of an `.eval` archive, and whole `.json` logs."""

from collections.abc import Iterator
from typing import Any

from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.captures import limitations
from thinkbind.captures.detection import serialize_value
from thinkbind.captures.messages import building
from thinkbind.captures.records import MESSAGES_PATH, HttpRecord, Location, get_dict, get_field, get_list
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol.body import Json

_ATTACHMENT_PREFIX = "attachment://"
_REMOVED_DATA = b"<base64-data-removed>"
_TRANSCRIPT_LIMITATIONS = frozenset({limitations.BLOCK_ORDER, limitations.LATER_CHANGES})


def can_decode(value: Json) -> bool:
    """Return whether `value` is a sample, a sample's summary, a log or its header."""
    return ("epoch" in value and "target" in value) or ("eval" in value and "plan" in value)


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord]:
    """Yield the exchange of each model event.

    By default, Inspect keeps only a sample's first API calls. If any is missing, the whole sample is read from
    Inspect's own messages, because the two forms of one history differ.
    """
    for sample in get_list(value.get("samples")):
        yield from decode_records(sample, location)
    events = list(_iter_model_events(value.get("events")))
    has_all_calls = all(event.get("call") for event in events)
    for event in events:
        record = (_decode_call if has_all_calls else _decode_transcript)(event, value, location.line)
        attempt = get_list(event.get("request_ids"))[-1:] or [{}]
        yield record._replace(
            url=MESSAGES_PATH,
            response=record.response or building.build_error(event.get("error")),
            status=attempt[0].get("status"),
            request_id=attempt[0].get("id") or event.get("uuid"),
            timestamp=event.get("timestamp"),
            envelopes=(event, value),
        )


def _iter_model_events(events: Any) -> Iterator[Json]:
    for event in get_list(events):
        yield from _iter_model_events(event.get("events"))
        if event.get("event") == "model" and building.is_claude_call(event["model"]) and event.get("cache") != "read":
            yield event


def _decode_call(event: Json, sample: Json, line: int) -> HttpRecord:
    call = event["call"]
    arguments = dict(call["request"])
    if call.get("call_refs"):
        arguments[call.get("call_key") or "messages"] = _expand_ranges(
            call["call_refs"], sample["events_data"]["calls"]
        )
    body, headers = building.convert_sdk_arguments(_resolve_attachments(arguments, sample))
    return HttpRecord(
        line,
        body,
        _resolve_attachments(call.get("response"), sample),
        headers=headers,
        limitations=frozenset({limitations.MEDIA} if _REMOVED_DATA in serialize_value(body) else ()),
    )


def _decode_transcript(event: Json, sample: Json, line: int) -> HttpRecord:
    ranges = event.get("input_refs")
    messages = _expand_ranges(ranges, sample["events_data"]["messages"]) if ranges else event["input"]
    messages, tools, output = _resolve_attachments([messages, event.get("tools"), event.get("output")], sample)
    model = event["model"].rpartition("/")[2]
    reply = None
    if (choices := get_field(output, "choices")) and not event.get("error"):
        content = _convert_message(choices[0]["message"])["content"]
        reply = building.build_reply(content, output.get("model"), convert_usage(output.get("usage")))
    request = building.build_request(model, map(_convert_message, messages), tools)
    return HttpRecord(line, request, reply, limitations=_TRANSCRIPT_LIMITATIONS)


def _convert_message(message: Json) -> Json:
    blocks = [*map(_convert_content, convert_to_blocks(message["content"]))]
    if message["role"] == "tool":
        error = get_field(message.get("error"), "message")
        result = building.build_tool_result(message.get("tool_call_id"), error or blocks, bool(error))
        return {"role": "user", "content": [result]}
    for call in get_list(message.get("tool_calls")):
        blocks.append(building.build_tool_use(call["id"], call["function"], call["arguments"]))
    return {"role": message["role"], "content": blocks}


def _convert_content(content: Json) -> Json:
    if content["type"] == "text":
        return {"type": "text", "text": content["text"]}
    if content["type"] != "reasoning":
        return content
    if content.get("redacted"):  # `reasoning` holds the signature, or the data of a redacted block
        return {"type": "thinking", "thinking": content.get("summary") or "", "signature": content["reasoning"]}
    if content.get("signature"):
        return {"type": "thinking", "thinking": content["reasoning"], "signature": content["signature"]}
    return content


def _expand_ranges(ranges: list[list[int]], pool: list[Any]) -> list[Any]:
    return [pool[index] for start, end in ranges for index in range(start, end)]


def _resolve_attachments(value: Any, sample: Json) -> Any:
    """Return `value` with each `attachment://` reference replaced by its text."""
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIX):
        return get_dict(sample.get("attachments")).get(value.removeprefix(_ATTACHMENT_PREFIX), value)
    if isinstance(value, list):
        return [_resolve_attachments(item, sample) for item in value]
    if isinstance(value, dict):
        return {name: _resolve_attachments(member, sample) for name, member in value.items()}
    return value

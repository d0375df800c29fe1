"""Prepares an exchange so that its replies can be linked, if its log lacks signatures or thinking."""

from contextlib import suppress
from functools import cache
from typing import Any

from thinkbind.binding.models import Rules, load_rules
from thinkbind.captures import stand_ins
from thinkbind.captures.bodies import decode_response
from thinkbind.captures.records import HttpRecord, UnreadableRecordError, get_field, get_list
from thinkbind.protocol.body import Json
from thinkbind.protocol.routes import Route


def link_replies(body: Json, route: Route, record: HttpRecord, assume_thinking: bool) -> tuple[Json, HttpRecord]:
    """Return the request `body` and its `record` with stand-in signatures. Raises `UnreadableRecordError`."""
    messages = body["messages"]
    if not (assume_thinking or record.signature_scope or record.is_reply_thinking_omitted) or not get_list(messages):
        return body, record
    reply: Json = {}
    with suppress(UnreadableRecordError):  # it is reported when the flow is completed
        reply = decode_response(record.response) or {}
    if has_reply := isinstance(reply.get("content"), list):
        messages = [*messages, {"role": "assistant", "content": reply["content"]}]
    try:
        if assume_thinking and not _has_bound_thinking(messages, route.model or str(body.get("model"))):
            messages = stand_ins.assume_thinking(messages, record.signature_scope)
            reply.pop("input_transformations", None)  # the API's verdict is about the real blocks
            record = record._replace(has_assumed_thinking=True)
        elif record.is_reply_thinking_omitted:  # the thinking of an unknown reply is inferred from later requests
            return body, record._replace(response={name: reply.get(name) for name in ("id", "usage")})
        elif record.signature_scope:
            messages = stand_ins.add_signatures(messages, record.signature_scope)
    except (TypeError, ValueError):
        raise UnreadableRecordError("the messages hold binary data or invalid text", is_traffic=True) from None
    if has_reply:
        return body | {"messages": messages[:-1]}, record._replace(response=reply | messages[-1])
    return body | {"messages": messages}, record


def _has_bound_thinking(messages: list[Any], model: str) -> bool:
    """Return whether `messages` hold real thinking of a model with the prefix check, so nothing need be assumed."""
    blocks = (block for message in messages for block in get_list(get_field(message, "content")))
    return any(map(stand_ins.is_thinking, blocks)) and _load_current_rules().get_model(model).prefix_check != "none"


@cache
def _load_current_rules() -> Rules:
    return load_rules()

"""LiteLLM's standard logging payload, for `completion` and for the Messages endpoint."""

import re
from collections.abc import Iterator
from typing import Any

from thinkbind.captures import limitations
from thinkbind.captures.bodies import expand_json
from thinkbind.captures.detection import has_thinking, serialize_value
from thinkbind.captures.fields import find_request_id
from thinkbind.captures.messages import openai
from thinkbind.captures.messages.building import build_error, build_reply, build_request, is_claude_call
from thinkbind.captures.records import MESSAGES_PATH, HttpRecord, Location, UnreadableRecordError, get_dict, get_field
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol.body import Json

_CALL_TYPE = re.compile(r"a?completion|a?anthropic_messages")
_CONTENT_MARKER = re.compile(rb'"redacted-by-litellm"|\.\.\. ?\(litellm_truncated|truncated by litellm')
_LIMITATIONS = frozenset({limitations.BLOCK_ORDER, limitations.LATER_CHANGES})
_LOSSY_REPLY_LIMITATIONS = _LIMITATIONS | {limitations.REPLY_THINKING}


def can_decode(value: Json) -> bool:
    """Return whether `value` is a standard logging payload."""
    return "call_type" in value and "messages" in value and "model_parameters" in value


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord]:
    """Yield the exchange in `value`, unless it is another model's or was answered from LiteLLM's cache."""
    messages = expand_json(value["messages"])
    model = value.get("model")
    if value.get("cache_hit") is True or not is_claude_call(model, value.get("custom_llm_provider")):
        return
    if not _CALL_TYPE.fullmatch(value["call_type"]) and not has_thinking(messages):
        return
    if _CONTENT_MARKER.search(serialize_value(messages)) or not isinstance(messages, list):
        raise UnreadableRecordError("LiteLLM redacted or truncated the messages", is_traffic=True)
    is_chat = value["call_type"].endswith("completion")
    parameters = get_dict(expand_json(value["model_parameters"]))
    request = build_request(
        model, map(openai.convert_message, messages) if is_chat else messages, parameters.get("tools"), parameters
    )
    error = get_dict(value.get("error_information"))
    logged_response = expand_json(value.get("response"))
    response = _convert_response(logged_response, is_chat, bool(value.get("stream")))
    yield HttpRecord(
        location.line,
        request,
        build_error(value.get("error_str")) or response,
        error.get("error_code"),
        MESSAGES_PATH,
        parameters.get("extra_headers"),
        request_id=find_request_id(get_field(value.get("hidden_params"), "additional_headers")) or value.get("id"),
        limitations=_LOSSY_REPLY_LIMITATIONS if _has_lost_thinking(logged_response, response) else _LIMITATIONS,
        is_thread_omitted=True,
    )


def _has_lost_thinking(logged_response: Any, response: Any) -> bool:
    """Return whether the converted `response` omits thinking blocks, because their position is unknown."""
    choices = get_field(logged_response, "choices")
    return bool(choices) and any(
        block not in response["content"] for block in openai.list_thinking(choices[0]["message"])
    )


def _convert_response(response: Any, is_chat: bool, is_streamed: bool) -> Any:
    """Return the response body, with its blocks in the order that the logged requests use."""
    if not get_field(response, "choices"):
        return response or None
    message = response["choices"][0]["message"]
    content = openai.convert_message(message)["content"] if is_chat else openai.restore_reply(message, is_streamed)
    usage = convert_usage(response.get("usage"), includes_cache=True)
    return build_reply(content, response.get("model"), usage, response.get("id"))

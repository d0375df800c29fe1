"""LangSmith runs, from `wrap_anthropic` and from LangChain's chat models."""

from collections.abc import Iterator
from typing import Any

from thinkbind.captures import limitations
from thinkbind.captures.bodies import expand_json
from thinkbind.captures.detection import has_thinking
from thinkbind.captures.messages import langchain, openai
from thinkbind.captures.messages.building import (
    build_error,
    build_reply,
    build_request,
    convert_sdk_arguments,
    is_claude_call,
)
from thinkbind.captures.records import MESSAGES_PATH, HttpRecord, Location, UnreadableRecordError, get_dict, get_field
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol.body import Json


def can_decode(value: Json) -> bool:
    """Return whether `value` is a run."""
    return "run_type" in value and "inputs" in value


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord]:
    """Yield the exchange of a model run, and of its child runs. Chain and tool runs only repeat the history."""
    for child in value.get("child_runs") or ():
        yield from decode_records(child, location)
    if value["run_type"] != "llm":
        return
    inputs = get_dict(expand_json(value["inputs"]))
    outputs = expand_json(value.get("outputs"))
    extra = get_dict(expand_json(value.get("extra")))
    parameters = get_dict(extra.get("invocation_params"))
    metadata = get_dict(extra.get("metadata"))
    model = inputs.get("model") or get_field(parameters, "model", "model_name") or metadata.get("ls_model_name")
    if not (is_claude_call(model, metadata.get("ls_provider")) or has_thinking(inputs)):
        return
    if not (messages := inputs.get("messages")):
        raise UnreadableRecordError("the run was recorded without its messages", is_traffic=True)
    if isinstance(messages[0], list):
        request = build_request(model, map(langchain.convert_message, messages[0]), parameters.get("tools"), parameters)
        record = HttpRecord(
            location.line,
            request,
            langchain.convert_result(outputs),
            limitations=frozenset({limitations.LATER_CHANGES}),
        )
    else:
        record = _decode_wrapped_call(inputs, get_field(outputs, "output") or outputs, location.line)
    response = record.response or build_error(value.get("error"))
    yield record._replace(url=MESSAGES_PATH, response=response, request_id=value.get("id"), envelopes=(value,))


def _decode_wrapped_call(inputs: Json, outputs: Any, line: int) -> HttpRecord:
    """Return the record of a call through `wrap_anthropic`, which removes the thinking from a reply with calls."""
    body, headers = convert_sdk_arguments(inputs)
    first_message, *other_messages = body["messages"]
    if first_message["role"] == "system":
        body |= {"system": convert_sdk_arguments(first_message)[0].get("content"), "messages": other_messages}
    has_calls = bool(get_field(outputs, "tool_calls"))
    if isinstance(outputs, dict) and "content" in outputs:
        content = openai.convert_message({**outputs, "role": "assistant"})["content"]
        usage = convert_usage(outputs.get("usage")) or convert_usage(outputs.get("usage_metadata"), includes_cache=True)
        outputs = {**outputs, **build_reply(content, outputs.get("model"), usage, outputs.get("id"))}
    return HttpRecord(
        line,
        body,
        outputs,
        headers=headers,
        limitations=frozenset({limitations.REPLY_THINKING}),
        is_reply_thinking_omitted=has_calls,
    )

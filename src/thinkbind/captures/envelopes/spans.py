"""Finds the exchange in a span's attributes, under the GenAI, OpenInference, Langfuse and Logfire conventions."""

from contextlib import suppress
from typing import Any, NamedTuple

from thinkbind.captures import limitations
from thinkbind.captures.bodies import expand_json, parse_json
from thinkbind.captures.detection import has_thinking, has_traffic
from thinkbind.captures.messages import building, genai, langchain
from thinkbind.captures.records import (
    MESSAGES_PATH,
    UNKNOWN_FORM_MESSAGE,
    HttpRecord,
    UnreadableRecordError,
    get_dict,
    get_field,
    get_list,
)
from thinkbind.captures.stand_ins import SIGNATURE_FIELDS, is_thinking
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol.body import Json

# The first of these attributes that a span has gives its kind. Agent, chain and tool spans only repeat the history.
_KIND_ATTRIBUTES = (
    "langfuse.observation.type",
    "openinference.span.kind",
    "traceloop.span.kind",
    "gen_ai.operation.name",
)
_MODEL_CALL_KINDS = (None, "generation", "LLM", "chat", "text_completion", "generate_content")
_MODEL_ATTRIBUTES = (
    "gen_ai.request.model",
    "llm.request.model_name",
    "llm.model_name",
    "langfuse.observation.model.name",
)
_PROVIDER_ATTRIBUTES = (
    "gen_ai.provider.name",
    "gen_ai.system",
    "llm.provider",
    "langfuse.observation.metadata.ls_provider",
)
_LANGFUSE_METADATA_PREFIXES = ("langfuse.observation.metadata.", "langfuse.trace.metadata.")
_OPENLLMETRY_SCOPE = "opentelemetry.instrumentation.anthropic"
_OPENLLMETRY_REPLY_TYPES = ("text", "thinking", "tool_use")


class Span(NamedTuple):
    """A span or a log record."""

    line: int
    scope_name: str  # names the instrumentation library
    attributes: Json
    error: Any  # the text of its exception, if it failed


def decode_span(span: Span) -> HttpRecord | None:
    """Return the exchange in `span`, or None if it is no Claude call or has no content.

    Raises `UnreadableRecordError` or one of `SHAPE_ERRORS`.
    """
    attributes = span.attributes
    if get_field(attributes, *_KIND_ATTRIBUTES) not in _MODEL_CALL_KINDS:
        return None
    if attributes.get("logfire.span_type") == "pending_span" or "count_tokens" in str(attributes.get("url.path")):
        return None
    model = get_field(attributes, *_MODEL_ATTRIBUTES)
    if not building.is_claude_call(model, get_field(attributes, *_PROVIDER_ATTRIBUTES)) and (
        not has_thinking(attributes) if model else not has_traffic(attributes)
    ):
        return None
    if attributes.get("anthropic.content.truncated"):
        raise UnreadableRecordError("the SDK truncated the span's messages; raise its content limit")
    if get_field(_parse_attribute(span, "request_data"), "messages"):
        record = _decode_logfire_version_1(span)
    elif "gen_ai.input.messages" in attributes and "input.value" not in attributes:
        record = _decode_genai(span, model)
    elif "input.value" in attributes:
        record = _decode_openinference(span, model)
    elif "langfuse.observation.input" in attributes:
        record = _decode_langfuse(span, model)
    elif (
        "gen_ai.prompt.0.role" in attributes
        or "llm.input_messages.0.message.role" in attributes
        or has_traffic(attributes)
    ):
        raise UnreadableRecordError(UNKNOWN_FORM_MESSAGE)
    else:
        return None
    return record._replace(
        url=MESSAGES_PATH,
        response=record.response or building.build_error(span.error),
        status=attributes.get("http.response.status_code"),
        request_id=attributes.get("anthropic.request.id"),
        is_provisional=span.scope_name.startswith("logfire") and not (record.response or span.error),
        is_span=True,
    )


def _parse_attribute(span: Span, name: str) -> Any:
    """Return the attribute `name`, which is JSON text or a structured value. Raises `UnreadableRecordError`."""
    try:
        return parse_json(span.attributes.get(name))
    except UnreadableRecordError:
        raise UnreadableRecordError(f"the span's `{name}` is truncated, redacted or not JSON") from None


def _decode_genai(span: Span, model: Any) -> HttpRecord:
    attributes = span.attributes
    messages = [*map(genai.convert_message, _parse_attribute(span, "gen_ai.input.messages"))]
    outputs = [*map(genai.convert_message, _parse_attribute(span, "gen_ai.output.messages") or ())]
    instructions = expand_json(attributes.get("gen_ai.system_instructions"))
    system = [*map(genai.convert_part, instructions)] if isinstance(instructions, list) else instructions
    tools = _parse_attribute(span, "gen_ai.tool.definitions")
    if parameters := _parse_attribute(span, "model_request_parameters"):
        system, tools = _remove_appended_parts(get_list(system), get_list(tools), parameters)
    missing = {limitations.BLOCK_FIELDS}
    if span.scope_name == _OPENLLMETRY_SCOPE:  # it records server tool blocks in requests, but not in replies
        missing.add(limitations.REDACTED_THINKING)
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = [
                    block for block in message["content"] if block["type"] in (*_OPENLLMETRY_REPLY_TYPES, "compaction")
                ]
    if span.scope_name.startswith("com.anthropic.sdk") or (tools is None and "http.route" in attributes):
        missing.add(limitations.TOOLS)
    if span.scope_name == "pydantic-ai":
        missing.add(limitations.LATER_CHANGES)
    blocks = (block for message in (*messages, *outputs) for block in message["content"])
    if any(is_thinking(block) and SIGNATURE_FIELDS[block["type"]] not in block for block in blocks):
        missing.add(limitations.SIGNATURES)
    counts = {name.removeprefix("gen_ai.usage."): value for name, value in attributes.items()}
    reply = None
    if outputs:
        usage = convert_usage(counts, includes_cache=True)
        reply = building.build_reply(
            outputs[0]["content"], attributes.get("gen_ai.response.model"), usage, attributes.get("gen_ai.response.id")
        )
    request = building.build_request(model, [{"role": "system", "content": system or []}, *messages], tools)
    return HttpRecord(
        span.line,
        request,
        reply,
        limitations=frozenset(missing),
        signature_scope=f"otel:{span.scope_name}",
        is_thread_omitted=True,
    )


def _remove_appended_parts(system: list[Json], tools: list[Json], parameters: Json) -> tuple[list[Json], list[Json]]:
    """Return `system` and `tools` without the entries that Pydantic AI logs there but sends outside the prefix."""
    parts = get_list(parameters.get("instruction_parts"))
    appended_texts = [part.get("content") for part in parts if part.get("on_change") == "append"]
    visibility = get_dict(parameters.get("tool_visibility"))
    return (
        [block for block in system if block.get("text") not in appended_texts],
        [tool for tool in tools if visibility.get(tool["name"], "visible") == "visible"],
    )


def _decode_openinference(span: Span, model: Any) -> HttpRecord:
    inputs = _parse_attribute(span, "input.value")
    outputs = _parse_attribute(span, "output.value")
    if not isinstance(inputs["messages"][0], list):
        return _decode_sdk_call(span, inputs, outputs)
    parameters = get_dict(_parse_attribute(span, "llm.invocation_parameters"))
    messages = map(langchain.convert_message, inputs["messages"][0])
    request = building.build_request(model, messages, parameters.get("tools"), parameters)
    return HttpRecord(
        span.line, request, langchain.convert_result(outputs), limitations=frozenset({limitations.LATER_CHANGES})
    )


def _decode_sdk_call(span: Span, arguments: Json, response: Any) -> HttpRecord:
    body, headers = building.convert_sdk_arguments(arguments)
    if any(get_field(message, "role") == "tool" or get_field(message, "tool_calls") for message in body["messages"]):
        raise UnreadableRecordError(UNKNOWN_FORM_MESSAGE)
    return HttpRecord(span.line, body, response, headers=headers)


def _decode_logfire_version_1(span: Span) -> HttpRecord:
    """Return the exchange in `request_data`. Its `response_data` has no thinking, so the reply is unknown."""
    return _decode_sdk_call(span, _parse_attribute(span, "request_data"), None)


def _decode_langfuse(span: Span, model: Any) -> HttpRecord:
    inputs = _parse_attribute(span, "langfuse.observation.input")
    output = expand_json(span.attributes.get("langfuse.observation.output"))
    labels = (_collect_langfuse_labels(span.attributes),)
    if isinstance(inputs, dict):
        record = _decode_sdk_call(span, {"model": model, **inputs}, output if isinstance(output, dict) else None)
        return record._replace(envelopes=labels, limitations=frozenset({limitations.LATER_CHANGES}))
    tools = [item["content"] for item in inputs if _is_tool_definition(item)]
    messages = [langchain.convert_message(item) for item in inputs if not _is_tool_definition(item)]
    reply = building.build_error(span.attributes.get("langfuse.observation.status_message"))
    if get_field(output, "role"):
        usage = convert_usage(_parse_attribute(span, "langfuse.observation.usage_details"))
        reply = {**langchain.convert_reply(output), "usage": usage}
    request = building.build_request(model, messages, tools)
    return HttpRecord(span.line, request, reply, envelopes=labels, limitations=frozenset({limitations.LATER_CHANGES}))


def _is_tool_definition(message: Json) -> bool:
    return message.get("role") == "tool" and "tool_call_id" not in message and isinstance(message["content"], dict)


def _collect_langfuse_labels(attributes: Json) -> Json:
    """Return the user's metadata and tags, which Langfuse stores as JSON text under prefixed names."""
    labels = {"tags": attributes.get("langfuse.trace.tags")}
    for name, value in attributes.items():
        if name.startswith(_LANGFUSE_METADATA_PREFIXES):
            with suppress(UnreadableRecordError):
                value = parse_json(value)
            labels[name.partition(".metadata.")[2]] = value
    return labels

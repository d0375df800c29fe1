"""Converts Converse requests and responses to the Messages format.

Unknown block types are kept, so that a change in one is still an edit. A `cachePoint` is not a block in the Messages
format: it becomes the `cache_control` of the block before it, so the block indexes in errors do not count it.
"""

import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from thinkbind.protocol.body import SHAPE_ERRORS, Json
from thinkbind.protocol.errors import ApiError

T = TypeVar("T")

DEFAULT_MAX_TOKENS = 16_384  # `maxTokens` is optional, and `max_tokens` is not

_ANTHROPIC_VERSION = "bedrock-2023-05-31"
_INFERENCE_FIELDS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}
_TOOL_CHANGE_TYPES = {"toolAddition": "tool_addition", "toolRemoval": "tool_removal"}
_TEXT_FORMATS = ("txt", "md", "csv", "html")
_BASE64_TEXT = re.compile(rb"[A-Za-z0-9+/_-]+=*")


def encode_messages_request(body: Json) -> bytes:
    """Return the JSON of the Messages request for the Converse request `body`. Raises `ApiError`."""
    request = convert_request(body)
    match request.get("context_management"):
        case {"edits": list(edits)} if any(_is_compaction_edit(edit) for edit in edits):
            raise ApiError("context_management: compaction is not supported by the Converse API")
    return _convert_field("The request body", msgspec.json.encode, request)


def is_converted_request(body: Json) -> bool:
    """Return whether `body` is a result of `convert_request`."""
    return body.get("anthropic_version") == _ANTHROPIC_VERSION and "model" in body


def convert_request(body: Json) -> Json:
    """Return the Messages request for the Converse request `body`. Raises `ApiError` with the malformed field."""
    request: Json = {
        "model": str(body.get("modelId", "")),
        "max_tokens": DEFAULT_MAX_TOKENS,
        "system": _convert_field("system", _convert_blocks, body.get("system")),
        **_convert_field("inferenceConfig", _convert_inference_config, body.get("inferenceConfig") or {}),
        **_convert_field("toolConfig", _convert_tool_config, body.get("toolConfig") or {}),
        **_convert_field("outputConfig", _convert_output_config, body.get("outputConfig") or {}),
        "messages": _convert_messages(body.get("messages")),
    }
    extra_fields = body.get("additionalModelRequestFields") or {}
    merged = _convert_field("additionalModelRequestFields", lambda fields: _merge_fields(request, fields), extra_fields)
    return merged | {"anthropic_version": _ANTHROPIC_VERSION}


def is_partly_converted_response(body: Json) -> bool:
    """Return whether `body` is a Converse reply as thinkbind 0.1 recorded it, with `redactedContent` as its `data`."""
    return "role" in body and "content" in body and body.keys().isdisjoint(("type", "id", "model", "usage"))


def convert_response(body: Json) -> Json:
    """Return the message in the Converse response `body`. Raises one of `SHAPE_ERRORS` if it is malformed."""
    if "output" not in body:
        return body | {"content": _decode_recorded_blobs(body["content"])}
    content = _convert_blocks(body["output"]["message"]["content"])
    extra_fields = body.get("additionalModelResponseFields") or {}
    return {**extra_fields, "type": "message", "role": "assistant", "content": content}


def _decode_recorded_blobs(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        block | {"data": _decode_redacted_content(block.get("data"))}
        if isinstance(block, dict) and block.get("type") == "redacted_thinking"
        else block
        for block in content
    ]


def _convert_field(path: str, convert: Callable[[Any], T], value: Any) -> T:
    """Return `convert(value)`. Raises `ApiError` with `path` if `value` does not have the shape that it expects."""
    try:
        return convert(value)
    except KeyError as error:
        raise ApiError(f"{path}: not a valid Converse request: the field `{error.args[0]}` is missing") from None
    except SHAPE_ERRORS:
        raise ApiError(f"{path}: not a valid Converse request") from None


def _is_compaction_edit(edit: Any) -> bool:
    return isinstance(edit, dict) and str(edit.get("type")).startswith("compact_")


def _merge_fields(request: Json, extra_fields: Json) -> Json:
    """Return `request` with `extra_fields`, whose tools and output settings are added to those of `request`."""
    merged = {**request, **extra_fields, "tools": [*request["tools"], *(extra_fields.get("tools") or ())]}
    if "output_config" in request:
        merged["output_config"] = request["output_config"] | (extra_fields.get("output_config") or {})
    return merged


def _convert_inference_config(config: Json) -> Json:
    return {name: config[field] for field, name in _INFERENCE_FIELDS.items() if config.get(field) is not None}


def _convert_output_config(config: Json) -> Json:
    converted = {"effort": config["effort"]} if config.get("effort") else {}
    if text_format := config.get("textFormat"):
        schema = msgspec.json.decode(text_format["structure"]["jsonSchema"]["schema"])
        converted["format"] = {"type": text_format["type"], "schema": schema}
    return {"output_config": converted} if converted else {}


def _convert_tool_config(config: Json) -> Json:
    fields: Json = {"tools": _convert_unions(config.get("tools"), _convert_tool)}
    if tool_choice := config.get("toolChoice"):
        ((kind, value),) = tool_choice.items()
        fields["tool_choice"] = {**value, "type": kind}
    return fields


def _convert_tool(kind: str, value: Json) -> Json:
    if kind != "toolSpec":
        return {**value, "type": kind}
    spec = {**value}
    return {"input_schema": spec.pop("inputSchema")["json"], **spec}


def _convert_messages(messages: Any) -> list[Json]:
    if not isinstance(messages, list):
        raise ApiError(f"messages: {'Field required' if messages is None else 'Input should be a valid list'}")
    return [_convert_field(f"messages.{index}", _convert_message, message) for index, message in enumerate(messages)]


def _convert_message(message: Json) -> Json:
    return {**message, "content": _convert_blocks(message["content"])}


def _convert_blocks(blocks: list[Json] | None) -> list[Json]:
    return _convert_unions(blocks, _convert_block)


def _convert_unions(unions: list[Json] | None, convert: Callable[[str, Any], Json]) -> list[Json]:
    """Return `convert(kind, value)` for each `{kind: value}` of `unions`, with each `cachePoint` as `cache_control`."""
    converted: list[Json] = []
    for union in unions or ():
        if "type" in union:
            raise ValueError("a block in the Messages format")
        for kind, value in union.items():
            if kind != "cachePoint":
                converted.append(convert(kind, value))
            elif converted:
                converted[-1]["cache_control"] = {"type": "ephemeral", "ttl": value.get("ttl") or "5m"}
    return converted


def _convert_block(kind: str, value: Any) -> Json:
    """Return the Messages block for the Converse block `{kind: value}`."""
    match kind:
        case "reasoningContent":
            return _convert_reasoning(value)
        case "toolUse":
            return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
        case "toolResult":
            content = _convert_blocks(value.get("content"))
            is_error = value.get("status") == "error"
            return {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content, "is_error": is_error}
        case "json":
            return {"type": "text", "text": msgspec.json.encode(value, order="sorted").decode()}
        case "image":
            return {"type": "image", "source": _convert_source(value["source"], f"image/{value['format']}")}
        case "document":
            return _convert_document(value)
        case "guardContent":  # the wrapper is for the guardrail, and the model reads only its content
            is_text = "text" in value
            return _convert_block("text", value["text"]["text"]) if is_text else _convert_block("image", value["image"])
        case "searchResult":
            return {**value, "type": "search_result", "content": _convert_blocks(value["content"])}
        case "toolAddition" | "toolRemoval":
            return {"type": _TOOL_CHANGE_TYPES[kind], "tool": {"type": "tool_reference", **value["tool"]}}
    return {"type": kind, kind: value}


def _convert_reasoning(reasoning: Json) -> Json:
    if "redactedContent" in reasoning:
        return {"type": "redacted_thinking", "data": _decode_redacted_content(reasoning["redactedContent"])}
    reasoning_text = reasoning["reasoningText"]
    return {
        "type": "thinking",
        "thinking": reasoning_text.get("text", ""),
        "signature": reasoning_text.get("signature", ""),
    }


def _decode_redacted_content(blob: Any) -> Any:
    """Return the `data` string of a redacted block. Its bytes are the `blob`, which JSON carries in base64.

    A `blob` of another form, such as one that a logger replaced, is returned unchanged.
    """
    with suppress(TypeError, ValueError):
        if _BASE64_TEXT.fullmatch(data := b64decode(blob, validate=True)):
            return data.decode()
    return blob


def _convert_document(document: Json) -> Json:
    document_format = document.get("format") or "txt"
    source = document["source"]
    converted_source = _convert_source(source, f"application/{document_format}")
    if document_format in _TEXT_FORMATS and "bytes" in source:
        with suppress(TypeError, ValueError):  # bytes that are not UTF-8 stay a base64 source
            converted_source = _convert_source({"text": b64decode(source["bytes"], validate=True).decode()}, "")
    optional_fields: Json = {field: document[field] for field in ("context", "citations") if field in document}
    return {"type": "document", "title": document.get("name"), "source": converted_source, **optional_fields}


def _convert_source(source: Json, media_type: str) -> Json:
    """Return the Messages source for the `source` of an image or a document. `media_type` describes its `bytes`."""
    ((kind, value),) = source.items()
    match kind:
        case "bytes":
            return {"type": "base64", "media_type": media_type, "data": value}
        case "text":
            return {"type": "text", "media_type": "text/plain", "data": value}
        case "content":
            return {"type": "content", "content": _convert_blocks(value)}
    return {"type": kind, kind: value}

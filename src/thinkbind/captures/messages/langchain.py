"""LangChain's messages: serialized objects, `model_dump` output, or Langfuse's dicts with a `role`."""

from typing import Any

from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.captures.messages.building import build_reply, build_tool_result, build_tool_use
from thinkbind.captures.records import get_dict, get_field, get_list
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol.body import Json

_ROLES = {"human": "user", "ai": "assistant", "developer": "system", "function": "tool"}
_STREAM_FIELDS = ("index", "partial_json")


def convert_message(message: Json) -> Json:
    """Return `message` as `ChatAnthropic` sends it."""
    fields = _get_fields(message)
    class_name = message["id"][-1] if "kwargs" in message else message.get("type")
    name = str(fields.get("role") or class_name).lower().removesuffix("chunk").removesuffix("message")
    role = _ROLES.get(name, name)
    content = fields.get("content") or []
    if role == "tool":
        if not (isinstance(content, list) and content and get_field(content[0], "type") == "tool_result"):
            content = [build_tool_result(fields.get("tool_call_id"), content, fields.get("status") == "error")]
        return {"role": "user", "content": content}
    calls = {call["id"]: call for call in get_list(fields.get("tool_calls"))}
    blocks = [_convert_block(block, calls) for block in convert_to_blocks(content)]
    sent_ids = [block.get("id") for block in blocks]
    blocks += [_convert_call(call) for call_id, call in calls.items() if call_id not in sent_ids]
    return {"role": role, "content": blocks}


def convert_reply(message: Json) -> Json:
    """Return the response body for an `AIMessage`."""
    fields = _get_fields(message)
    metadata = get_dict(fields.get("response_metadata"))
    usage = convert_usage(metadata.get("usage")) or convert_usage(fields.get("usage_metadata"), includes_cache=True)
    model = get_field(metadata, "model", "model_name")
    return build_reply(convert_message(message)["content"], model, usage, metadata.get("id"))


def convert_result(result: Any) -> Json | None:
    """Return the response body for the first generation of an `LLMResult`, or None if it has none."""
    generation = get_field(result, "generations")
    while isinstance(generation, list):
        generation = generation[0] if generation else None
    message = get_field(generation and _get_fields(generation), "message")
    return convert_reply(message) if message else None


def _get_fields(serialized: Json) -> Json:
    return get_dict(get_field(serialized, "kwargs", "data")) or serialized


def _convert_call(call: Json) -> Json:
    function = get_field(call, "function") or call
    return build_tool_use(call["id"], function["name"], get_field(function, "args", "arguments"))


def _convert_block(block: Any, calls: dict[Any, Json]) -> Json:
    """Return a block of the provider's form or of LangChain's standard form, without the fields of streaming."""
    if isinstance(block, str):
        return {"type": "text", "text": block}
    kind = block.get("type")
    if kind == "non_standard":
        return _convert_block(block["value"], calls)
    if kind == "text":
        return {"type": kind, "text": block.get("text", ""), "citations": get_field(block, "citations", "annotations")}
    if kind == "reasoning" and (signature := get_field(block.get("extras"), "signature")):
        return {"type": "thinking", "thinking": block.get("reasoning", ""), "signature": signature}
    if kind == "reasoning_content":  # from `ChatBedrockConverse`
        reasoning = block[kind]
        return {"type": "thinking", "thinking": reasoning.get("text", ""), "signature": reasoning.get("signature")}
    if kind in ("tool_call", "tool_call_chunk"):
        return _convert_call(block)
    if kind == "tool_use" and block["id"] in calls and not block.get("caller"):
        return _convert_call(calls[block["id"]])
    fields = {name: value for name, value in block.items() if name not in _STREAM_FIELDS}
    if str(kind).endswith("tool_use"):
        arguments = block.get("input") or block.get("partial_json")
        return {**fields, **build_tool_use(block["id"], block["name"], arguments), "type": kind}
    return fields

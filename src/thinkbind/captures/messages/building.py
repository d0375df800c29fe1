"""Builds the parts of a Messages request and response that all decoders need."""

import re
from collections.abc import Iterable
from typing import Any

from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.captures.bodies import expand_json
from thinkbind.captures.records import get_dict, get_field, get_list
from thinkbind.protocol.body import Json

_OMITTED_ARGUMENT = re.compile(r"NOT_GIVEN|<[\w.]*\b(Omit|NotGiven)\b.*>")


def build_request(model: Any, messages: Iterable[Json], tools: Any = None, parameters: Any = None) -> Json:
    """Return a request body. Leading system messages become `system`, and adjacent user messages are merged."""
    system: list[Any] = []
    merged: list[Json] = []
    for message in messages:
        if message["role"] == "system" and not merged:
            system += convert_to_blocks(message["content"])
        elif message["role"] == "user" and merged and merged[-1]["role"] == "user":
            merged[-1] = {
                "role": "user",
                "content": convert_to_blocks(merged[-1]["content"]) + convert_to_blocks(message["content"]),
            }
        else:
            merged.append(message)
    parameters = get_dict(parameters)
    body = {name: parameters[name] for name in ("thinking", "metadata") if isinstance(parameters.get(name), dict)}
    return {
        **body,
        "model": model or "",
        "system": system,
        "messages": merged,
        "tools": [*map(convert_tool, get_list(tools))],
    }


def build_reply(content: Any, model: Any = None, usage: Json | None = None, reply_id: Any = None) -> Json:
    """Return a response body."""
    message = {"type": "message", "role": "assistant", "content": convert_to_blocks(content), "usage": usage or {}}
    return {**message, "model": model or "", "id": reply_id or ""}


def build_error(message: Any) -> Json | None:
    """Return an error body with the text of a logged exception, or None if `message` is empty."""
    return {"type": "error", "error": {"message": str(message)}} if message else None


def build_tool_use(call_id: Any, name: Any, arguments: Any) -> Json:
    """Return a `tool_use` block. `arguments` may be JSON text, which is empty for a streamed call without input."""
    return {"type": "tool_use", "id": call_id, "name": name, "input": get_dict(expand_json(arguments))}


def build_tool_result(call_id: Any, content: Any, is_error: bool = False) -> Json:
    """Return a `tool_result` block."""
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}


def convert_tool(tool: Any) -> Any:
    """Return a tool definition in OpenAI's, OpenTelemetry's or the Messages form, in the Messages form."""
    definition = get_field(tool, "function") or tool
    if get_field(tool, "type") != "function" and get_field(definition, "parameters") is None:
        return tool
    fields = {**tool, **definition, "input_schema": definition.get("parameters")}
    return {name: value for name, value in fields.items() if name not in ("type", "function", "parameters")}


def convert_sdk_arguments(arguments: Json) -> tuple[Json, Json]:
    """Return the request body and the headers for the keyword arguments of the SDK's `messages.create`."""
    body = {
        name: value
        for name, value in {**arguments, **get_dict(arguments.get("extra_body"))}.items()
        if not (isinstance(value, str) and _OMITTED_ARGUMENT.fullmatch(value))
    }
    return body, {"anthropic-beta": body.get("betas"), **get_dict(body.get("extra_headers"))}


def is_claude_call(model: Any, provider: Any = None) -> bool:
    """Return whether a logged call went to Claude. An inference profile's ARN or a gateway's alias names no model."""
    name = str(model).lower()
    return "claude" in name or "anthropic" in f"{name} {provider}".lower() or "application-inference-profile" in name

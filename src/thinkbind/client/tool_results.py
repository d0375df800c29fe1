"""Converts what a tool returns or raises to a `tool_result` block."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from anthropic.lib.tools import ToolError

from thinkbind.client import inputs
from thinkbind.errors import ThinkbindError
from thinkbind.journal.state import build_error_result
from thinkbind.protocol.body import Json

_CONTENT_BLOCK_TYPES = ("text", "image", "document", "search_result", "tool_reference", "browser_state")
_log = logging.getLogger("thinkbind")


def build_output_result(call_id: str, output: Any) -> Json:
    """Return the result for a tool's return value. Anything but text, None or content blocks is sent as JSON text."""
    result = {"type": "tool_result", "tool_use_id": call_id}
    if isinstance(output, Iterator):
        output = list(output)
    if isinstance(output, list | tuple) and output and all(map(_has_content_block_type, output)):
        with contextlib.suppress(ThinkbindError):  # data may have such a `type` too
            [parsed] = inputs.parse_user_blocks([result | {"content": output}], "a tool's result")
            return parsed | {"content": [block for block in parsed["content"] if block.get("text") != ""]}
    if output is not None and not isinstance(output, str):
        try:
            output = json.dumps(msgspec.to_builtins(output, enc_hook=_convert_object), ensure_ascii=False)
        except TypeError:  # such as a tuple key; an error result would make the model repeat a call that succeeded
            output = repr(output)
    return result | {"content": inputs.copy_as_json(output, "a tool's result")}


def build_exception_result(call_id: str, error: Exception) -> Json:
    """Return the error result for an exception that a tool raised."""
    if isinstance(error, ToolError):
        with contextlib.suppress(Exception):  # content that cannot be converted is reported like any other error
            return build_error_result(call_id, build_output_result(call_id, error.content)["content"])
    _log.warning("a tool raised %s; the model gets it as an error result", type(error).__name__)
    return build_error_result(call_id, inputs.copy_as_json(repr(error), "a tool's error"))


def _has_content_block_type(value: Any) -> bool:
    block_type = value.get("type") if isinstance(value, Mapping) else getattr(value, "type", None)
    return isinstance(block_type, str) and block_type in _CONTENT_BLOCK_TYPES


def _convert_object(value: Any) -> Any:
    """Return a value that msgspec can convert instead of `value`, whose type it does not support."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return dict(value) if isinstance(value, Mapping) else str(value)

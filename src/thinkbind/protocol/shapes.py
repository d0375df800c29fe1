"""Schema checks for a single message, system prompt or tool, independent of the rest of the request.

Each function raises `ApiError` with a location under `path`. Unknown block types are accepted.
"""

from typing import Any

from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError, build_extra_input_error

_REQUIRED_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "thinking": {"thinking": str, "signature": str},
    "redacted_thinking": {"data": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "compaction": {},
    "tool_addition": {"tool": dict},
    "tool_removal": {"tool": dict},
}
_TYPE_NAMES: dict[type, str] = {str: "string", dict: "dictionary", list: "list"}
_EMPTY_TEXT_MESSAGE = "messages: text content blocks must be non-empty"
_SYSTEM_BLOCK_TYPES = ("text", "tool_addition", "tool_removal")


def require_fields(value: Any, fields: dict[str, type], path: str) -> None:
    """Raise `ApiError` unless `value` is a dict that has each of `fields` with the given type."""
    if not isinstance(value, dict):
        raise ApiError(f"{path}: Input should be a valid dictionary")
    for field, expected_type in fields.items():
        if field not in value:
            raise ApiError(f"{path}.{field}: Field required")
        if not isinstance(value[field], expected_type):
            raise ApiError(f"{path}.{field}: Input should be a valid {_TYPE_NAMES[expected_type]}")


def check_message(message: Json, blocks: list[Json], path: str) -> None:
    """Raise `ApiError` if the role, the fields or the content `blocks` of `message` are invalid."""
    role = message["role"]
    if role == "system":
        _check_system_message(message, blocks, path)
    elif role not in ("user", "assistant"):
        raise ApiError(f"{path}.role: Input should be 'user', 'assistant' or 'system'")
    elif message.get("clear_at") is not None:
        raise ApiError(f"{path}.clear_at: clear_at is only permitted on role 'system' messages")
    elif message.get("output_config") is not None:
        raise build_extra_input_error(f"{path}.output_config")
    elif role == "user" and message["content"] == "":
        raise ApiError(_EMPTY_TEXT_MESSAGE)
    for index, block in enumerate(blocks):
        block_type = block["type"]
        if block_type == "text" and isinstance(text := block.get("text"), str):
            if not text:
                raise ApiError(_EMPTY_TEXT_MESSAGE)
        elif block_type in _REQUIRED_FIELDS:
            _check_block(block, role, f"{path}.content.{index}")


def _check_block(block: Json, role: str, path: str) -> None:
    block_type = block["type"]
    require_fields(block, _REQUIRED_FIELDS[block_type], f"{path}.{block_type}")
    if block_type == "thinking" and not block["thinking"] and not block["signature"]:
        raise ApiError(f"{path}.thinking: each thinking block must contain thinking")
    if block_type == "tool_result":
        _check_result_content(block.get("content"), f"{path}.tool_result.content")
    elif block_type in ("tool_addition", "tool_removal"):
        if role != "system":
            raise ApiError(f"{path}: `{block_type}` blocks are only permitted in role 'system' messages")
        _check_tool_change(block, f"{path}.{block_type}")
    elif block_type == "compaction":
        non_null_fields = {field: value for field, value in block.items() if value is not None}
        require_fields(
            {"content": "", "tool_changes": [], **non_null_fields}, {"content": str, "tool_changes": list}, path
        )
        for index, change in enumerate(non_null_fields.get("tool_changes", ())):
            _check_tool_change(change, f"{path}.tool_changes.{index}")


def _check_tool_change(change: Any, path: str) -> None:
    require_fields(change, {"type": str, "tool": dict}, path)
    tool = change["tool"]
    tool_path = f"{path}.tool"
    require_fields(tool, {"type": str}, tool_path)
    if tool["type"] == "tool_reference":
        require_fields(tool, {"name": str}, tool_path)
    elif tool["type"] == "tool_definition":
        require_fields(tool, {"definition": dict}, tool_path)
        check_tool(tool["definition"], f"{tool_path}.definition")
        if str(tool["definition"].get("type")).startswith(("computer_", "browser_")):
            raise ApiError(f"{tool_path}.definition: computer and browser tools cannot be defined inline")


def _check_result_content(content: Any, path: str) -> None:
    if isinstance(content, list):
        for index, block in enumerate(content):
            require_fields(block, {"type": str}, f"{path}.{index}")
            require_fields(block, _REQUIRED_FIELDS.get(block["type"], {}), f"{path}.{index}.{block['type']}")
    elif content is not None and not isinstance(content, str):
        raise ApiError(f"{path}: Input should be a valid list")


def _check_system_message(message: Json, blocks: list[Json], path: str) -> None:
    clear_at = message.get("clear_at")
    config = message.get("output_config")
    if clear_at not in (None, "never", "next_user_message"):
        raise ApiError(f"{path}.clear_at: Input should be 'next_user_message' or 'never'")
    if config is not None:
        require_fields(config, {}, f"{path}.output_config")
    elif not blocks:
        raise ApiError(f"{path}: system content must contain at least one block")
    if any(block["type"] not in _SYSTEM_BLOCK_TYPES for block in blocks):
        raise ApiError(f"{path}: role 'system' supports text, tool_addition, and tool_removal blocks only")
    if clear_at == "next_user_message" and (config or any(block["type"] != "text" for block in blocks)):
        raise ApiError(
            f"{path}: a turn-scoped system message supports text blocks only (clear_at: 'next_user_message')"
        )
    for index, block in enumerate(blocks):
        if clear_at == "next_user_message" and block.get("cache_control") is not None:
            raise ApiError(
                f"{path}.content.{index}: cache_control is not permitted on a turn-scoped system message "
                "(clear_at: 'next_user_message')"
            )


def check_system(blocks: list[Json]) -> None:
    """Raise `ApiError` if one of the `blocks` of a system prompt lacks a required field."""
    for index, block in enumerate(blocks):
        require_fields(block, _REQUIRED_FIELDS.get(block["type"], {}), f"system.{index}")


def check_tool(tool: Json, path: str) -> None:
    """Raise `ApiError` if a custom `tool` has no `name` or no `input_schema`, or a deferred one is cached."""
    if tool.get("type") in (None, "custom"):
        require_fields(tool, {"name": str, "input_schema": dict}, f"{path}.custom")
    if tool.get("defer_loading") and tool.get("cache_control") is not None:
        raise ApiError(
            f"Tool '{tool.get('name')}' cannot have both defer_loading=true and cache_control set. "
            "Tools with defer_loading cannot use prompt caching."
        )

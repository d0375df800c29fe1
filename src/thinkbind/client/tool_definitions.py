"""Converts the user's tools, and compares those passed to `open` with the journal's."""

import inspect
import logging
from typing import Any, Literal, TypeAlias, get_args

import anthropic

from thinkbind.client import inputs
from thinkbind.errors import ThinkbindError
from thinkbind.journal.state import JournalState
from thinkbind.protocol.body import Json
from thinkbind.rewrite.directives import index_tools_by_name, is_same_tool, remove_defer_loading

ToolChangesMode: TypeAlias = Literal["append", "replace", "ignore"]

_log = logging.getLogger("thinkbind")


def wrap_function(tool: Any) -> Any:
    """Return the SDK's tool object for a plain function or method. Any other `tool` is returned unchanged."""
    if not callable(tool) or hasattr(tool, "to_dict") or is_runnable(tool):
        return tool
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)) or not tool.__name__.isidentifier():
        raise ThinkbindError(f"{tool!r} cannot be a tool: pass a named function, or use `anthropic.beta_tool`")
    try:
        return anthropic.beta_async_tool(tool) if inspect.iscoroutinefunction(tool) else anthropic.beta_tool(tool)
    except Exception as error:  # pydantic raises several unrelated types for an unsupported annotation
        raise ThinkbindError(f"cannot derive an input schema from the function {tool.__name__!r}: {error}") from None


def is_runnable(tool: Any) -> bool:
    """Return whether `tool` has an implementation, as opposed to being only a definition."""
    return hasattr(tool, "call") and hasattr(tool, "name")


def plan_tool_changes(state: JournalState, tools: list[Any], mode: ToolChangesMode) -> dict[str, Json | None]:
    """Return and log the changes that `tools` make to `state` under `mode`, by name. None withdraws a tool."""
    if mode not in get_args(ToolChangesMode):
        raise ThinkbindError(f"tool_changes must be one of: {', '.join(get_args(ToolChangesMode))}; got {mode!r}")
    if mode == "ignore":
        return {}
    definitions = [
        inputs.parse_tool_definition(tool, f"tools.{index}")
        for index, tool in enumerate(tools)
        if hasattr(tool, "to_dict") or not is_runnable(tool)
    ]
    for definition in definitions:
        if "name" not in definition and not any(is_same_tool(definition, tool) for tool in state.declared_tools):
            raise ThinkbindError(
                f"tools: a tool without a name (type {definition.get('type')!r}) cannot be added or changed after "
                '`create`; omit it, or pass tool_changes="ignore"'
            )
    requested = index_tools_by_name(definitions)
    changes: dict[str, Json | None] = {}
    for name, definition in requested.items():
        if (current := state.tools.get(name)) is None:
            if mode == "replace" or name not in state.removed_tool_names:
                changes[name] = definition
        elif not is_same_tool(current, definition):
            changes[name] = definition if current.get("defer_loading") else remove_defer_loading(definition)
    if mode == "replace":
        kept_names = requested.keys() | {tool.name for tool in tools if is_runnable(tool)}
        changes |= {name: None for name in state.tools if name not in kept_names}
    if changes:
        _log.info("`open` adds, redefines or withdraws these tools: %s", ", ".join(changes))
    return changes

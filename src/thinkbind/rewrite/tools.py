"""Computes which tools are active after a sequence of `tool_addition` and `tool_removal` blocks.

The server runs this on digested tools and the client on JSON definitions, so the type of a tool is a parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.protocol.body import Json

TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")


class NamedTool(Protocol):
    """What `ActiveTools` needs to know about a tool."""

    @property
    def name(self) -> str:
        """The name that a `tool_reference` uses."""

    @property
    def deferred(self) -> bool:
        """Whether its definition sets `defer_loading`."""


ToolT = TypeVar("ToolT", bound=NamedTool)


class ActiveTools(Struct, Generic[ToolT], frozen=True):
    """The state of a conversation's tools at one position. Each mapping is by name, and is never mutated."""

    defined: Mapping[str, ToolT]  # the latest definition of each tool that a reference may name
    offered: Mapping[str, ToolT]  # the tools that the model sees
    deferred: Mapping[str, ToolT]  # the tools that are neither loaded nor removed yet
    changes: Mapping[str, Json] = {}  # the change blocks that a compaction block repeats
    is_changed: bool = False  # if false, `offered` is the same as at the start

    @classmethod
    def create(cls, declared: Mapping[str, ToolT]) -> ActiveTools[ToolT]:
        """Return the state at the start of a conversation whose `tools` parameter is `declared`."""
        offered = {name: tool for name, tool in declared.items() if not tool.deferred}
        deferred = {name: tool for name, tool in declared.items() if tool.deferred}
        return cls(declared, offered, deferred)

    def apply_change(
        self,
        change: Json,
        parse_definition: Callable[[Json], ToolT | None],
        load_tool: Callable[[ToolT], ToolT] = lambda tool: tool,
    ) -> ActiveTools[ToolT]:
        """Return the state after `change`, a `tool_addition` or `tool_removal` block.

        `parse_definition` converts an inline definition, or returns None to ignore it. `load_tool` converts a defined
        tool when a reference adds it.
        """
        tools = self
        target = change["tool"]
        if target["type"] == "tool_reference":
            name = target["name"]
            tool = load_tool(self.defined[name]) if name in self.defined else None
        elif target["type"] == "tool_definition" and (tool := parse_definition(target["definition"])):
            name = tool.name
            changes = {**self.changes, f"{name} defined": change}
            tools = replace(self, defined={**self.defined, name: tool}, changes=changes)
            if tool.deferred:
                return replace(tools, deferred={**self.deferred, name: tool})
        else:
            return self  # an MCP server's tools run on the vendor's side
        added = tool if change["type"] == "tool_addition" else None
        changes = _remove_key(tools.changes, name) | ({} if added else {name: change})
        return replace(tools.set_offered(name, added), changes=changes)

    def set_offered(self, name: str, tool: ToolT | None) -> ActiveTools[ToolT]:
        """Return the state in which `tool` is offered last under `name`. If `tool` is None, `name` is withdrawn."""
        offered = _remove_key(self.offered, name) | ({name: tool} if tool else {})
        deferred = _remove_key(self.deferred, name) if name in self.deferred else self.deferred
        return replace(self, offered=offered, deferred=deferred, is_changed=True)


ValueT = TypeVar("ValueT")


def _remove_key(mapping: Mapping[str, ValueT], key: str) -> dict[str, ValueT]:
    remaining = dict(mapping)
    remaining.pop(key, None)
    return remaining

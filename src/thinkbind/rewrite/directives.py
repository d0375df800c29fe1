"""Directives: the system messages that change instructions, tools or effort in the middle of a conversation."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from thinkbind.binding.canonical import canonicalize_tool
from thinkbind.protocol.body import Json
from thinkbind.rewrite.messages import build_text_block, convert_summary_to_text, find_compaction_block
from thinkbind.rewrite.tools import TOOL_CHANGE_TYPES, ActiveTools


def index_tools_by_name(tools: Iterable[Json]) -> dict[str, Json]:
    """Return the definitions in `tools` by name. Those without a name, such as MCP toolsets, are omitted."""
    return {tool["name"]: tool for tool in tools if "name" in tool}


def remove_defer_loading(tool: Json) -> Json:
    """Return a copy of the definition `tool` without `defer_loading`."""
    return {field: value for field, value in tool.items() if field != "defer_loading"}


def remove_cache_control(block_or_tool: Json) -> Json:
    """Return a copy of `block_or_tool` without `cache_control`, which is not part of the prefix."""
    return {field: value for field, value in block_or_tool.items() if field != "cache_control"}


def is_same_tool(first: Json, second: Json) -> bool:
    """Return whether two definitions are equal apart from `defer_loading`, `cache_control` and spelled-out defaults."""
    return first == second or (
        canonicalize_tool(remove_defer_loading(first)) == canonicalize_tool(remove_defer_loading(second))
    )


def is_all_deferred(tools: Sequence[Json]) -> bool:
    """Return whether there are `tools` and all of them are deferred. The API refuses that without an inline tool."""
    return bool(tools) and all(tool.get("defer_loading") for tool in tools)


def build_tools_parameter(tools: dict[str, Json], declared_tools: Sequence[Json]) -> list[Json]:
    """Return the `tools` parameter that offers `tools`, and the unnamed `declared_tools`, without any tool change."""
    parameter = [*tools.values(), *(tool for tool in declared_tools if "name" not in tool)]
    return list(map(remove_defer_loading, parameter)) if is_all_deferred(parameter) else parameter


def is_reminder(message: Json) -> bool:
    """Return whether `message` is a system message that the API clears at the next user message."""
    return message.get("clear_at") == "next_user_message"


def build_reminder(texts: Sequence[str]) -> Json:
    """Return a system message with `texts` that the API clears at the next user message."""
    return {"role": "system", "content": list(map(build_text_block, texts)), "clear_at": "next_user_message"}


def iter_tool_changes(messages: Iterable[Json]) -> Iterator[Json]:
    """Yield the tool change blocks of the system messages, and those of a compaction block in the first message."""
    for index, message in enumerate(messages):
        if message["role"] == "system" or index == 0:
            for block in message["content"]:
                yield from [block] if block["type"] in TOOL_CHANGE_TYPES else block.get("tool_changes") or ()


def has_tool_changes(messages: Iterable[Json]) -> bool:
    """Return whether a system message, or a compaction block in the first message, adds or removes a tool."""
    return any(iter_tool_changes(messages))


def list_inline_definitions(messages: Iterable[Json]) -> list[Json]:
    """Return the definitions that the tool changes in `messages` carry."""
    targets = (change["tool"] for change in iter_tool_changes(messages))
    return [target["definition"] for target in targets if target["type"] == "tool_definition"]


def has_summarized_tool_changes(messages: Sequence[Json]) -> bool:
    """Return whether `messages` start with a compaction block that carries tool changes."""
    return bool(messages and (find_compaction_block(messages[0]) or {}).get("tool_changes"))


def remove_tool_changes(messages: list[Json]) -> list[Json]:
    """Return `messages` without tool changes. A compaction block that carries any is converted to plain text."""
    remaining = []
    for message in convert_summary_to_text(messages) if has_summarized_tool_changes(messages) else messages:
        content = [block for block in message["content"] if block["type"] not in TOOL_CHANGE_TYPES]
        if content or "output_config" in message:
            remaining.append({**message, "content": content})
    return remaining


class _JsonTool(NamedTuple):
    name: str
    deferred: bool
    definition: Json


class ActiveDirectives:
    """The instructions, tools and effort in effect at the end of a history."""

    def __init__(self, declared_tools: Sequence[Json], messages: Sequence[Json]) -> None:
        """`declared_tools` is the `tools` parameter. Only the first of `messages` may hold a compaction block."""
        self.instructions: list[str] = []
        self.effort: str | None = None
        self._declared = {tool.name: tool for tool in map(_parse_tool, declared_tools) if tool}
        self._tools = ActiveTools.create(self._declared)
        compaction = find_compaction_block(messages[0]) if messages else None
        for change in (compaction or {}).get("tool_changes") or ():
            self._apply_block(change)
        for message in messages:
            if message["role"] == "system" and not is_reminder(message):
                self.effort = (message.get("output_config") or {}).get("effort") or self.effort
                for block in message["content"]:
                    self._apply_block(block)

    @property
    def tools(self) -> dict[str, Json]:
        """The definitions of the offered and the deferred tools, by name, in order of first definition."""
        available = {**self._tools.offered, **self._tools.deferred}
        return {name: available[name].definition for name in self._tools.defined if name in available}

    def build_directives(self, instructions: Sequence[str], tools: dict[str, Json], effort: str | None) -> list[Json]:
        """Return the system messages to append so that `instructions`, `tools` and `effort` are in effect."""
        blocks = [
            *self.build_tool_changes(tools),
            *map(build_text_block, self._list_missing_instructions(instructions)),
        ]
        directives: list[Json] = [{"role": "system", "content": blocks}] if blocks else []
        if effort and effort != self.effort:
            directives.insert(0, {"role": "system", "content": [], "output_config": {"effort": effort}})
        return directives

    def build_tool_changes(self, tools: dict[str, Json]) -> list[Json]:
        """Return the `tool_removal` and `tool_addition` blocks to append so that `tools` are in effect."""
        current = self.tools
        return [
            *({"type": "tool_removal", "tool": build_reference(name)} for name in current if name not in tools),
            *(
                self._build_addition(name, tool)
                for name, tool in tools.items()
                if not _is_in_effect(tool, current.get(name))
            ),
        ]

    def _list_missing_instructions(self, instructions: Sequence[str]) -> Sequence[str]:
        """Return the first instruction that was not sent and all after it, since a later one may override it."""
        sent = iter(self.instructions)
        return next((instructions[index:] for index, text in enumerate(instructions) if text not in sent), ())

    def _build_addition(self, name: str, definition: Json) -> Json:
        """Return a `tool_addition`: a reference if the declared tool matches and was never redefined."""
        declared = self._declared.get(name)
        is_declared = (
            declared and declared is self._tools.defined[name] and is_same_tool(declared.definition, definition)
        )
        if is_declared:
            return {"type": "tool_addition", "tool": build_reference(name)}
        return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}

    def _apply_block(self, block: Json) -> None:
        if block["type"] == "text":
            self.instructions.append(block["text"])
        elif block["type"] in TOOL_CHANGE_TYPES:
            self._tools = self._tools.apply_change(block, _parse_tool, _load_tool)


def _is_in_effect(requested: Json, current: Json | None) -> bool:
    """Return whether `current` is the `requested` tool, and is loaded unless `requested` is deferred."""
    if current is None or (current.get("defer_loading") and not requested.get("defer_loading")):
        return False
    return is_same_tool(current, requested)


def _parse_tool(definition: Json) -> _JsonTool | None:
    if "name" not in definition:
        return None
    return _JsonTool(definition["name"], bool(definition.get("defer_loading")), definition)


def _load_tool(tool: _JsonTool) -> _JsonTool:
    return _JsonTool(tool.name, False, remove_defer_loading(tool.definition))


def build_reference(name: str) -> Json:
    """Return the `tool_reference` to the tool called `name`."""
    return {"type": "tool_reference", "name": name}

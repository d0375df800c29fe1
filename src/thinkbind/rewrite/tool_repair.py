"""Converts a change of `tools` to `tool_addition` and `tool_removal` blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from thinkbind.binding import canonical
from thinkbind.binding.digests import digest_tools
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.rewrite.client_request import ClientRequest, ClientTurn, encode_json
from thinkbind.rewrite.directives import (
    ActiveDirectives,
    build_reference,
    index_tools_by_name,
    is_all_deferred,
    is_same_tool,
    iter_tool_changes,
    remove_cache_control,
    remove_defer_loading,
)
from thinkbind.rewrite.fallback import FallbackReason, UnrepairableEditError
from thinkbind.rewrite.history_repair import HistoryAlignment
from thinkbind.rewrite.removed_credentials import check_no_credential_removed
from thinkbind.rewrite.state import RepairState

_NON_INLINE_TYPE_PREFIXES = ("computer", "browser")
_TOOL_CHANGE_BETAS = (betas.TOOL_CHANGES, betas.INLINE_TOOLS)


class ToolRepair(NamedTuple):
    """How to put the client's tools in effect. `state.tools` is the `tools` parameter to send."""

    state: RepairState
    changes: Sequence[Json] = ()  # the blocks to append
    disables_tools: bool = False  # set `tool_choice` to "none"

    @property
    def beta(self) -> str:
        """The beta that `changes` need, or an empty string."""
        if any(change["tool"]["type"] == "tool_definition" for change in self.changes):
            return betas.INLINE_TOOLS
        return betas.TOOL_CHANGES if self.changes else ""


def has_inherited_tool_changes(request: ClientRequest) -> bool:
    """Return whether the compaction block of `request` carries tool changes that repair made, not the client."""
    compaction = request.history.compaction
    if not compaction or not request.betas.isdisjoint(_TOOL_CHANGE_BETAS):
        return False
    return bool(msgspec.json.decode(compaction.raw).get("tool_changes"))


def build_tool_repair(state: RepairState, request: ClientRequest, alignment: HistoryAlignment) -> ToolRepair:
    """Return the repair of the tools of `request`. Raises `UnrepairableEditError`."""
    # A client's own tool changes may refer to a definition in `tools` that differs from the one that was sent.
    has_own_changes = not request.betas.isdisjoint(_TOOL_CHANGE_BETAS) and request.tools != state.tools
    if request.tools_digest == state.client_tools_digest and not has_own_changes:
        return ToolRepair(state)

    client_tools: list[Json] = list(map(msgspec.json.decode, request.tools))
    earlier_tools: list[Json] = list(map(msgspec.json.decode, state.tools))
    if _digest_unnamed_tools(client_tools) != _digest_unnamed_tools(earlier_tools):
        raise UnrepairableEditError(FallbackReason.UNSUPPORTED)
    summary = _list_summary_messages(request)
    client_messages = [] if has_inherited_tool_changes(request) else list(summary)
    sent_messages = list(summary)
    bound_names = _collect_referenced_names(summary)
    for index, (turn, sent) in enumerate(zip(alignment.client_turns, alignment.sent_turns, strict=True)):
        own_messages = list(_iter_tool_messages(turn))
        messages = [*own_messages, *(msgspec.json.decode(directive.message) for directive in sent.directives)]
        client_messages += own_messages
        sent_messages += messages
        if index < len(state.turns):
            bound_names |= _collect_referenced_names(messages)

    requested = ActiveDirectives(client_tools, client_messages).tools
    declared = _declare_tools(
        earlier_tools, bound_names, client_tools, _collect_referenced_names(sent_messages), request
    )
    active = ActiveDirectives(declared, sent_messages)
    for name, tool in active.tools.items():
        if name not in requested or not is_same_tool(tool, requested[name]):
            check_no_credential_removed(_format_tool(tool), _format_tool(requested.get(name, {})))
    if declared and not (requested or client_tools or request.parameters.thread):  # a thread fixes `tool_choice`
        state = replace(state, tools=_encode_tools(declared, client_tools), client_tools_digest=b"")
        return ToolRepair(state, disables_tools=True)

    changes = [_normalize_change(change, request) for change in active.build_tool_changes(requested)]
    if _have_same_definitions(declared, client_tools):
        tools = request.tools
    elif is_all_deferred(declared) and not PLATFORMS[request.platform].inline_tools:
        raise UnrepairableEditError(FallbackReason.UNSUPPORTED)
    else:
        tools = _encode_tools(declared, client_tools)
    return ToolRepair(replace(state, tools=tools, client_tools_digest=request.tools_digest), changes)


def _declare_tools(
    earlier_tools: list[Json],
    bound_names: set[str],
    client_tools: list[Json],
    referenced_names: set[str],
    request: ClientRequest,
) -> list[Json]:
    """Return the `tools` parameter: the definitions that thinking is bound to, and others as deferred tools.

    A deferred tool is not bound until something refers to it, so it can be added where inline definitions cannot.
    """
    unnamed_tools = iter([tool for tool in client_tools if "name" not in tool])  # with their current pinned lists
    declared = [
        tool if "name" in tool else next(unnamed_tools)
        for tool in earlier_tools
        if "name" not in tool or not tool.get("defer_loading") or tool["name"] in bound_names
    ]
    declared_names = index_tools_by_name(declared).keys()
    for name, tool in index_tools_by_name(client_tools).items():
        needs_declaration = tool.get("defer_loading") or name in referenced_names or not _can_inline(tool, request)
        if name not in declared_names and needs_declaration:
            declared.append({**tool, "defer_loading": True})
    return declared


def _normalize_change(change: Json, request: ClientRequest) -> Json:
    """Return `change` as it is sent. Raises `UnrepairableEditError` if the platform cannot express it."""
    target = change["tool"]
    if target["type"] == "tool_reference" and PLATFORMS[request.platform].tool_references:
        return change
    if target["type"] == "tool_definition" and _can_inline(target["definition"], request):
        definition = remove_cache_control(remove_defer_loading(target["definition"]))
        return {**change, "tool": {**target, "definition": definition}}
    raise UnrepairableEditError(FallbackReason.UNSUPPORTED)


def _can_inline(tool: Json, request: ClientRequest) -> bool:
    return PLATFORMS[request.platform].inline_tools and not str(tool.get("type")).startswith(_NON_INLINE_TYPE_PREFIXES)


def _encode_tools(declared: list[Json], client_tools: list[Json]) -> tuple[bytes, ...]:
    """Return the JSON of each of `declared`. The client's last cache breakpoint goes on the last loaded tool."""
    tools = list(map(remove_cache_control, declared))
    markers = [tool["cache_control"] for tool in client_tools if tool.get("cache_control")]
    loaded_tools = [tool for tool in tools if not tool.get("defer_loading")]
    if markers and loaded_tools:
        loaded_tools[-1]["cache_control"] = markers[-1]
    return tuple(map(encode_json, tools))


def _list_summary_messages(request: ClientRequest) -> list[Json]:
    compaction = request.history.compaction
    return [{"role": "assistant", "content": [msgspec.json.decode(compaction.raw)]}] if compaction else []


def _iter_tool_messages(turn: ClientTurn) -> Iterator[Json]:
    """Yield the system messages of `turn`, or one that has the same effect as the results of its tool searches."""
    if turn.digested.role == "system":
        for message in map(msgspec.json.decode, turn.messages):
            yield {**message, "content": canonical.convert_to_blocks(message.get("content") or [])}
    elif names := [name for block in turn.digested.iter_blocks() for kind, name in block.references if kind == "tool"]:
        additions = [{"type": "tool_addition", "tool": build_reference(name)} for name in names]
        yield {"role": "system", "content": additions}


def _collect_referenced_names(messages: list[Json]) -> set[str]:
    targets = (change["tool"] for change in iter_tool_changes(messages))
    return {target["name"] for target in targets if target["type"] == "tool_reference"}


def _digest_unnamed_tools(tools: list[Json]) -> set[bytes]:
    """Return the digests of the toolsets in `tools`. They have no name that a tool change could refer to."""
    return _digest_definitions([tool for tool in tools if "name" not in tool])


def _have_same_definitions(first: list[Json], second: list[Json]) -> bool:
    return len(first) == len(second) and _digest_definitions(first) == _digest_definitions(second)


def _digest_definitions(tools: list[Json]) -> set[bytes]:
    return {
        tool.digest
        for tool in digest_tools(canonical.decode_canonical_json(encode_json(tools)), "tools").tools.values()
    }


def _format_tool(tool: Json) -> str:
    """Return `tool` as JSON with whitespace between its values, so that each credential is in a word of its own."""
    return msgspec.json.format(encode_json(tool)).decode().replace("\\n", "\n")

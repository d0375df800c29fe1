"""Plans the permanent changes to a conversation that a platform or a model would otherwise refuse.

Each change is an event, so replaying the journal gives the requests that were really sent.
"""

import msgspec

from thinkbind.binding.models import Model
from thinkbind.journal.events import DeclareEvent, RebaseEvent
from thinkbind.journal.state import JournalState
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import Platform
from thinkbind.rewrite.directives import (
    has_summarized_tool_changes,
    has_tool_changes,
    index_tools_by_name,
    is_all_deferred,
    list_inline_definitions,
    remove_cache_control,
)
from thinkbind.rewrite.thinking import BlockPosition, find_thinking_blocks, find_trailing_thinking

_MAX_INLINE_TOOLS = 10_000
_MAX_INLINE_BYTES = 4_000_000
_NEVER_INLINE_TYPES = ("computer_", "browser_")


def plan_tool_repair(
    state: JournalState, directives: list[Json], platform: Platform
) -> DeclareEvent | RebaseEvent | None:
    """Return the event after which `platform` accepts the history and the new `directives`, or None if it does now."""
    messages = state.messages + directives
    if not platform.tool_references and has_tool_changes(messages):
        return RebaseEvent()
    sent_definitions = list_inline_definitions(state.messages)
    if not platform.inline_tools and (sent_definitions or has_summarized_tool_changes(messages)):
        return RebaseEvent()

    new_definitions = list_inline_definitions(directives)
    is_over_limit = bool(new_definitions) and _exceeds_inline_limits(sent_definitions + new_definitions)
    refused = [tool for tool in new_definitions if is_over_limit or not _can_define_inline(tool, platform)]
    if index_tools_by_name(refused).keys() & index_tools_by_name(state.declared_tools + sent_definitions).keys():
        return RebaseEvent()  # a reference cannot redefine a tool
    deferred = [remove_cache_control(tool) | {"defer_loading": True} for tool in refused]
    has_inline_tool = bool(sent_definitions) or len(new_definitions) > len(refused)
    if is_all_deferred(state.declared_tools + deferred) and not has_inline_tool:
        return RebaseEvent()
    return DeclareEvent(deferred) if deferred else None


def find_stale_thinking(state: JournalState, model: Model) -> dict[BlockPosition, str]:
    """Return the position and the signature of each block that `model` would reject because of a `RebaseEvent`."""
    return find_thinking_blocks(state.messages) if state.has_stale_thinking and model.prefix_check != "none" else {}


def find_truncated_thinking(state: JournalState) -> dict[BlockPosition, str]:
    """Return the thinking that ends a truncated reply, and all later thinking, which its removal invalidates."""
    if not (start := find_trailing_thinking(state.messages)):
        return {}
    blocks = find_thinking_blocks(state.messages, start[0])
    return {position: signature for position, signature in blocks.items() if position >= start}


def _exceeds_inline_limits(definitions: list[Json]) -> bool:
    return len(definitions) > _MAX_INLINE_TOOLS or len(msgspec.json.encode(definitions)) > _MAX_INLINE_BYTES


def _can_define_inline(tool: Json, platform: Platform) -> bool:
    return platform.inline_tools and not str(tool.get("type")).startswith(_NEVER_INLINE_TYPES)

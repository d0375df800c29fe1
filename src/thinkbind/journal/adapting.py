"""Adapts a conversation to the features of one model on one platform.

The adaptations change the prefix, which is safe because no model that lacks one of these features checks it.
Without thinking, effort messages are omitted on any model; that request omits the thinking that follows them too.
"""

from functools import cache

from thinkbind.binding.models import Model, Rules, load_rules
from thinkbind.journal.state import JournalState
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PLATFORMS, PlatformName, is_platform_listed
from thinkbind.rewrite.directives import build_tools_parameter, has_tool_changes, is_reminder
from thinkbind.rewrite.messages import (
    build_text_block,
    convert_summary_to_text,
    find_compaction_block,
    has_fallback_block,
)
from thinkbind.rewrite.thinking import find_thinking_blocks, strip_thinking


@cache
def get_rules() -> Rules:
    """Return the current model table, which is loaded once."""
    return load_rules()


def supports_on_demand_compaction(model: Model, platform: PlatformName) -> bool:
    """Return whether `model` on `platform` accepts the `compaction` parameter and its signed blocks."""
    return model.compaction and not is_platform_listed(platform, get_rules().settings.no_on_demand_compaction)


def build_request_fields(state: JournalState, messages: list[Json], model: Model, platform: PlatformName) -> Json:
    """Return the `system`, `tools` and `messages` of a request that sends `messages` to `model`."""
    system = state.system
    tools = state.declared_tools
    if messages and (compaction := find_compaction_block(messages[0])):
        is_readable = (
            supports_on_demand_compaction(model, platform) if compaction.get("signature") else model.compaction
        )
        # Its tool changes would undo the later ones that are merged into `tools`.
        if not is_readable or (compaction.get("tool_changes") and not model.system_messages):
            messages = convert_summary_to_text(messages)
    if not model.system_messages:
        system = [*system, *map(build_text_block, state.instructions), *_list_active_reminders(messages)]
        tools = build_tools_parameter(state.tools, tools)
        messages = [message for message in messages if message["role"] != "system"]
    elif not model.per_message_effort or state.omits_effort_messages:
        if model.per_message_effort and model.prefix_check != "none":
            start = next((index for index, message in enumerate(messages) if "output_config" in message), len(messages))
            messages = strip_thinking(messages, find_thinking_blocks(messages, start))
        messages = [_remove_effort(message) for message in messages if message["content"]]
    return {"messages": messages} | {name: value for name, value in (("system", system), ("tools", tools)) if value}


def list_required_betas(state: JournalState, messages: list[Json], platform: PlatformName = "anthropic") -> set[str]:
    """Return the betas that a request with `messages` needs on `platform`."""
    tool_changes_beta = betas.INLINE_TOOLS if PLATFORMS[platform].inline_tools else betas.TOOL_CHANGES
    directives = [message for message in messages if message["role"] == "system"]
    compaction = find_compaction_block(messages[0]) if messages else None
    usage_by_beta = {
        betas.CLEAR_AT: any("clear_at" in message for message in directives),
        betas.PER_MESSAGE_EFFORT: any("output_config" in message for message in directives),
        tool_changes_beta: has_tool_changes(messages[:1] + directives),
        betas.ON_DEMAND_COMPACTION: compaction and compaction.get("signature"),
        betas.THRESHOLD_COMPACTION: compaction and not compaction.get("signature"),
        betas.FALLBACK: state.has_fallback and has_fallback_block(messages),
    }
    return {beta for beta, is_used in usage_by_beta.items() if is_used}


def _list_active_reminders(messages: list[Json]) -> list[Json]:
    """Return the text blocks of the reminders after the last user message."""
    blocks: list[Json] = []
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if is_reminder(message):
            blocks[:0] = message["content"]
    return blocks


def _remove_effort(message: Json) -> Json:
    return {field: value for field, value in message.items() if field != "output_config"}

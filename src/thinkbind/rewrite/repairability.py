"""Says which repair option fixes the cause of a finding, on a given model and platform."""

from typing import Literal, TypeAlias, cast

from thinkbind.binding.models import Model
from thinkbind.protocol.platforms import PLATFORMS, PlatformName

RepairOption: TypeAlias = Literal["--repair", "--repair-user-text"]


def accepts_system_messages(model: Model, platform: PlatformName) -> bool:
    """Return whether `model` accepts system messages on `platform`. If not, repair leaves its requests unchanged."""
    return model.system_messages and PLATFORMS[platform].system_messages


def get_repair_option(
    cause: str, model: Model, platform: str, role: str = "", is_text_only: bool = False
) -> RepairOption | None:
    """Return the option with which repair keeps the thinking that an edit with `cause` breaks, or None.

    `role` is the role of the edited message. It decides `message_rewritten`, since only a user's text is restored.
    `is_text_only` says that the edit consists of user text blocks, which decides `block_inserted`.
    """
    platform_name = cast(PlatformName, platform)
    if platform not in PLATFORMS or not accepts_system_messages(model, platform_name):
        return None
    features = PLATFORMS[platform_name]
    if (
        cause in ("system_rerendered", "reply_reordered", "reply_split")
        or (cause == "tool_set_changed" and features.tool_references)
        or (cause == "tool_schema_changed" and features.inline_tools)
    ):
        return "--repair"
    if (
        cause in ("first_message_rewritten", "reminder_stripped")
        or (cause == "message_rewritten" and role == "user")
        or (cause == "block_inserted" and is_text_only)
    ):
        return "--repair-user-text"
    return None

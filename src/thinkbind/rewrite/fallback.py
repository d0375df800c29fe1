"""The kinds of repair, and the reasons why a request is not repaired. Headers, logs and metrics use their values."""

from enum import Enum


class RepairKind(str, Enum):
    """The part of a request that repair changed."""

    SYSTEM = "system"
    TOOLS = "tools"
    REPLY = "reply"
    USER_TEXT = "user_text"


class FallbackReason(str, Enum):
    """The reason why thinking in a request may fail although repair is on."""

    HISTORY_EDITED = "history_edited"
    USER_TEXT_EDITED = "user_text_edited"
    CREDENTIAL_REMOVED = "credential_removed"
    UNSUPPORTED = "unsupported"
    NO_STATE = "no_state"
    REFUSED = "refused"
    BINDING_ERROR = "binding_error"
    STALE_BLOCKS = "stale_blocks"
    INTERNAL_ERROR = "fault"

    @property
    def description(self) -> str:
        """The reason as a clause that follows "not repaired:"."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    FallbackReason.HISTORY_EDITED: "the client removed, inserted or changed a turn, a tool result or thinking",
    FallbackReason.USER_TEXT_EDITED: "the client changed the text of a user message, which needs --repair-user-text",
    FallbackReason.CREDENTIAL_REMOVED: "the client removed a credential, which must not be sent again",
    FallbackReason.UNSUPPORTED: "the platform cannot express the change as an appended message",
    FallbackReason.NO_STATE: "there is no state for the newest thinking block",
    FallbackReason.REFUSED: "the upstream refused a repaired request of this conversation",
    FallbackReason.BINDING_ERROR: "the upstream found an edit that the request does not show",
    FallbackReason.STALE_BLOCKS: "the request still holds thinking that an earlier change may have invalidated",
    FallbackReason.INTERNAL_ERROR: "the request is malformed, or repair has a bug",
}


class UnrepairableEditError(Exception):
    """A stage of the rewriter found an edit that it must not or cannot convert. It never leaves the package."""

    def __init__(self, reason: FallbackReason) -> None:
        super().__init__(reason.value)
        self.reason = reason

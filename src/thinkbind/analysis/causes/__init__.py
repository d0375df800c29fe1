"""`Cause`: the kinds of finding. Each has a manual page `NAME.md` in a subpackage, beside its classifier.

A page has a `title:` line, a `help:` line, a blank line, and the manual's text. In a title, `{request}` is the
request that made the edit, and `{origin}` is the request whose reply held the failing block.
"""

from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from thinkbind.errors import ThinkbindError


class CausePage(NamedTuple):
    """The manual page of a cause."""

    title: str
    help: str
    text: str


class Cause(str, Enum):
    """The cause of a finding. Reports, options and the fixture use its value."""

    ACCOUNT_SWITCHED = "account_switched"
    BLOCK_INSERTED = "block_inserted"
    COMPACTION_MISMATCH = "compaction_mismatch"
    FIRST_MESSAGE_REWRITTEN = "first_message_rewritten"
    HISTORY_BLOCK_STRIPPED = "history_block_stripped"
    HISTORY_EDITED = "history_edited"
    MEDIA_CHANGED = "media_changed"
    MEDIA_STRIPPED = "media_stripped"
    MESSAGE_REWRITTEN = "message_rewritten"
    MODEL_SWITCHED = "model_switched"
    PREDECESSOR_MISSING = "predecessor_missing"
    PREDECESSOR_REORDERED = "predecessor_reordered"
    REMINDER_STRIPPED = "reminder_stripped"
    REPLY_REORDERED = "reply_reordered"
    REPLY_SPLIT = "reply_split"
    REQUEST_REFUSED = "request_refused"
    RESERIALIZED = "reserialized"
    ROLLING_TRUNCATION = "rolling_truncation"
    SIDE_CALL_REPLAYED = "side_call_replayed"
    SIGNATURE_DAMAGED = "signature_damaged"
    SYSTEM_BLOCK_RERENDERED = "system_block_rerendered"
    SYSTEM_BLOCKS_STRIPPED = "system_blocks_stripped"
    SYSTEM_MESSAGE_HOISTED = "system_message_hoisted"
    SYSTEM_RERENDERED = "system_rerendered"
    TAIL_KEPT = "tail_kept"
    THINKING_LOST = "thinking_lost"
    THINKING_PUT_BACK = "thinking_put_back"
    THINKING_RUN_SPLIT = "thinking_run_split"
    THINKING_TEXT_CHANGED = "thinking_text_changed"
    TOOL_RESULTS_REWRITTEN = "tool_results_rewritten"
    TOOL_SCHEMA_CHANGED = "tool_schema_changed"
    TOOL_SET_CHANGED = "tool_set_changed"
    TOOL_USE_REWRITTEN = "tool_use_rewritten"
    TURN_REMOVED = "turn_removed"
    URL_CHANGED = "url_changed"
    USER_PROFILE_CHANGED = "user_profile_changed"
    VERDICT_DIFFERS = "verdict_differs"

    def __str__(self) -> str:
        return self.value

    @property
    def page(self) -> CausePage:
        """The manual page of this cause."""
        return _load_page(self)

    def format_title(self, request_index: int, origin_index: int | None) -> str:
        """Return the title of a finding with this cause. The text numbers requests from 1."""
        origin = "an earlier request" if origin_index is None else f"request {origin_index + 1}"
        return self.page.title.format(request=f"request {request_index + 1}", origin=origin)


@cache
def _load_page(cause: Cause) -> CausePage:
    (path,) = Path(__file__).parent.rglob(f"{cause.value}.md")
    title, help_line, text = path.read_text("utf-8").split("\n", 2)
    return CausePage(title.removeprefix("title: "), help_line.removeprefix("help: "), text.strip())


def list_cause_names() -> list[str]:
    """Return the values of all causes, sorted."""
    return sorted(cause.value for cause in Cause)


def parse_cause(name: str) -> Cause:
    """Return the cause called `name`, in any letter case and with hyphens or underscores."""
    try:
        return Cause(name.strip().lower().replace("-", "_"))
    except ValueError:
        raise ThinkbindError(f"there is no cause {name!r}; the causes are: {', '.join(list_cause_names())}") from None

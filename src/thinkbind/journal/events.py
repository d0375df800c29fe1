"""The events of a journal. Tags and field names are stored on disk, so they must not change."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from thinkbind.journal.usage import Usage
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PlatformName
from thinkbind.rewrite.thinking import BlockPosition


class _Event(Struct, tag_field="event", omit_defaults=True, forbid_unknown_fields=True):
    """Base class of the events."""


class StartEvent(_Event, tag="start"):
    """The first line of a journal. Its `system` and `tools` are the parameters of those names."""

    model: str
    system: list[Json] = []
    tools: list[Json] = []
    messages: list[Json] = []
    has_stale_thinking: bool = False  # see `RebaseEvent`


class UpdateEvent(_Event, tag="want"):
    """Changes the requested model, effort, instructions, tools or parameters. None removes a tool or a parameter."""

    model: str | None = None
    effort: str | None = None
    instructions: list[str] = []
    tools: dict[str, Json | None] = {}
    parameters: Json = {}
    on_mismatch: Literal["drop_block"] | None = None
    omits_effort_messages: bool | None = None  # the API refuses them while thinking is off


class QueueEvent(_Event, tag="queue"):
    """Queues tool results, context blocks or reminders for the next request."""

    results: list[Json] = []
    context: list[Json] = []
    reminders: list[str] = []


class TurnInput(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What one request adds to the history, in addition to the queued tool results."""

    context_count: int = field(default=0, name="context")  # how many of the queued blocks it sends
    user_blocks: list[Json] = field(default_factory=list, name="said")
    reminder_count: int = field(default=0, name="reminders")  # how many of the queued reminders it sends
    directives: list[Json] = []


class SentRequest(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The settings with which a request was sent, and its complete reply."""

    model: str
    reply: Json
    platform: PlatformName = field(default="anthropic", name="cloud")
    on_mismatch: str | None = None


class TurnEvent(_Event, tag="turn"):
    """A request and its reply. They share one line, so that both are stored or neither is."""

    turn_input: TurnInput = field(name="ask")
    sent: SentRequest
    stale_positions: list[BlockPosition] = field(default_factory=list, name="stale")  # dropped for a prefix mismatch


class StripEvent(_Event, tag="strip"):
    """Removes the thinking blocks at `positions` from the history."""

    positions: list[BlockPosition] = field(name="places")


class CompactEvent(_Event, tag="compact"):
    """Replaces the messages before the index `split_index` with `summary`."""

    split_index: int = field(name="cut")
    summary: Json
    # If False, the kept messages lose their thinking and their directives.
    is_tail_valid: bool = field(default=False, name="tail_holds")
    sent: SentRequest | None = None  # set if the summary is a signed compaction block


class RewindEvent(_Event, tag="rewind"):
    """Truncates the history to `length` messages, and discards the queued context and reminders."""

    length: int


class InterruptEvent(_Event, tag="interrupt"):
    """Adds the user message of a request whose stream ended with an exception. The partial reply is not stored."""

    turn_input: TurnInput = field(name="ask")


class DeclareEvent(_Event, tag="declare"):
    """Appends deferred `tools` to the `tools` parameter. That is not an edit, because nothing refers to them yet."""

    tools: list[Json]


class RebaseEvent(_Event, tag="rebase"):
    """Sets the `tools` parameter to the requested tools, and removes all tool changes from the history.

    This is an edit, so the existing thinking is stale. A `StripEvent` removes it before a model checks it.
    """


class UsageEvent(_Event, tag="usage"):
    """Adds the usage of requests whose replies are not in the journal."""

    usage: Usage


Event: TypeAlias = (
    StartEvent
    | UpdateEvent
    | QueueEvent
    | TurnEvent
    | StripEvent
    | CompactEvent
    | RewindEvent
    | InterruptEvent
    | DeclareEvent
    | RebaseEvent
    | UsageEvent
)

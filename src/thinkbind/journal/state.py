"""The state that a journal's events produce. Messages are replaced and never mutated, so copies may share them."""

import copy
from collections.abc import Callable
from typing import Literal

from thinkbind.journal import lines
from thinkbind.journal.events import (
    CompactEvent,
    DeclareEvent,
    Event,
    InterruptEvent,
    QueueEvent,
    RebaseEvent,
    RewindEvent,
    StartEvent,
    StripEvent,
    TurnEvent,
    TurnInput,
    UpdateEvent,
    UsageEvent,
)
from thinkbind.journal.usage import Usage, parse_usage
from thinkbind.protocol.body import Json
from thinkbind.rewrite.directives import (
    ActiveDirectives,
    build_reminder,
    build_tools_parameter,
    index_tools_by_name,
    remove_tool_changes,
)
from thinkbind.rewrite.messages import (
    build_text_block,
    filter_resendable_blocks,
    find_compaction_block,
    has_fallback_block,
    has_non_thinking_block,
    has_open_server_call,
    is_paused,
    list_tool_calls,
)
from thinkbind.rewrite.thinking import find_thinking_blocks, strip_thinking

CONTINUE_PROMPT = "Go on."
MISSING_RESULT_TEXT = "This call was interrupted and has no result. It may or may not have run."


class JournalState:
    """The history as it was sent, the settings that the user has requested, and the queue for the next request."""

    def __init__(self, start: StartEvent) -> None:
        self.system = start.system
        self.declared_tools = start.tools
        self.messages = list(start.messages)
        # Never reset. While it is False, no request has to be searched for a `fallback` block.
        self.has_fallback = has_fallback_block(self.messages)
        self.has_stale_thinking = start.has_stale_thinking
        self.omits_effort_messages = False
        self.interrupted_blocks: list[Json] = []  # the user's blocks in the last message, if its stream was interrupted
        self.usage = Usage()

        self.model = start.model
        self.parameters: Json = {}
        self.on_mismatch: Literal["drop_block"] | None = None
        self.instructions: list[str] = []
        self.tools = index_tools_by_name(start.tools)
        self.removed_tool_names: set[str] = set()
        self.effort: str | None = None

        self.results: dict[str, Json] = {}
        self.context: list[Json] = []
        self.reminders: list[str] = []

    @property
    def last_tool_calls(self) -> list[Json]:
        """The `tool_use` blocks of the last message, which the next request must answer."""
        return list_tool_calls(self.messages[-1]) if self.messages else []

    def build_turn_input(self, user_blocks: list[Json]) -> TurnInput:
        """Return what the next request adds to the history, given the user's new `user_blocks`.

        Without them, a paused reply is continued unchanged: nothing may follow it, so the queue is not sent.
        """
        if user_blocks == self.interrupted_blocks:
            user_blocks = []  # a retry: the history already ends with them
        directives = ActiveDirectives(self.declared_tools, self.messages).build_directives(
            self.instructions, self.tools, self.effort
        )
        if not user_blocks and self.messages and is_paused(last_message := self.messages[-1]):
            if not (directives and last_message["content"][-1]["type"] == "compaction"):
                return TurnInput()
            # The directives that the compaction ended are restated now, and must follow a user message.
            user_blocks = [build_text_block(CONTINUE_PROMPT)]
        context_count = 0 if has_open_server_call(self.messages) else len(self.context)
        return TurnInput(context_count, user_blocks, len(self.reminders), directives)

    def build_added_messages(self, turn_input: TurnInput) -> list[Json]:
        """Return the messages for `turn_input`. A tool call without a result gets an error result."""
        results = [
            self.results.get(call["id"]) or build_error_result(call["id"], MISSING_RESULT_TEXT)
            for call in self.last_tool_calls
        ]
        content = [*results, *self.context[: turn_input.context_count], *turn_input.user_blocks]
        return [
            *([{"role": "user", "content": content}] if content else []),
            *turn_input.directives,
            *([build_reminder(self.reminders[: turn_input.reminder_count])] if turn_input.reminder_count else []),
        ]

    def apply_event(self, event: Event) -> None:
        """Apply `event` to this state."""
        match event:
            case UpdateEvent():
                self.model = event.model or self.model
                self.effort = event.effort or self.effort
                self.on_mismatch = event.on_mismatch or self.on_mismatch
                self.instructions += event.instructions
                self.tools = _merge_changes(self.tools, event.tools)
                self.removed_tool_names = (self.removed_tool_names | event.tools.keys()) - self.tools.keys()
                self.parameters = _merge_changes(self.parameters, event.parameters, kept_nulls=("cache_control",))
                if event.omits_effort_messages is not None:
                    self.omits_effort_messages = event.omits_effort_messages
            case QueueEvent():
                self.results |= {result["tool_use_id"]: result for result in event.results}
                self.context += event.context
                self.reminders += event.reminders
            case TurnEvent():
                self._apply_turn(event)
            case StripEvent():
                self.messages = strip_thinking(self.messages, set(event.positions))
                self.has_stale_thinking = self.has_stale_thinking and bool(find_thinking_blocks(self.messages))
            case CompactEvent():
                tail = self.messages[event.split_index :]
                if not event.is_tail_valid:
                    tail = [
                        message
                        for message in strip_thinking(tail, find_thinking_blocks(tail))
                        if message["role"] != "system"
                    ]
                self.messages = [event.summary, *tail]
                if event.sent:
                    self.usage += parse_usage(event.sent.reply)
            case RewindEvent():
                if event.length < len(self.messages):
                    self.results = {}
                    self.interrupted_blocks = []
                del self.messages[event.length :]
                self.context = []
                self.reminders = []
            case InterruptEvent():
                self._append_user_message(event.turn_input)
                self.interrupted_blocks = event.turn_input.user_blocks
            case DeclareEvent():
                self.declared_tools = [*self.declared_tools, *event.tools]
            case RebaseEvent():
                self.declared_tools = build_tools_parameter(self.tools, self.declared_tools)
                self.messages = remove_tool_changes(self.messages)
                self.has_stale_thinking = bool(find_thinking_blocks(self.messages))
            case UsageEvent():
                self.usage += event.usage

    def create_rollback(self) -> Callable[[], None]:
        """Return a function that undoes the events applied after this call."""
        fields = {name: copy.copy(value) for name, value in vars(self).items()}
        return lambda: vars(self).update(fields)

    def build_snapshot(self) -> list[Event]:
        """Return the fewest events that produce this state, apart from its `usage`."""
        tools = {**dict.fromkeys(sorted(self.removed_tool_names)), **self.tools}
        return [
            StartEvent(self.model, self.system, self.declared_tools, self.messages, self.has_stale_thinking),
            UpdateEvent(
                None,
                self.effort,
                self.instructions,
                tools,
                self.parameters,
                self.on_mismatch,
                self.omits_effort_messages or None,
            ),
            QueueEvent(list(self.results.values()), self.context, self.reminders),
        ]

    def _apply_turn(self, turn: TurnEvent) -> None:
        reply = turn.sent.reply
        self.usage += parse_usage(reply)
        if turn.stale_positions:
            self.messages = strip_thinking(self.messages, set(turn.stale_positions))
        if reply.get("stop_reason") == "refusal":
            return  # if the turn stayed in the history, every later request would be refused too
        self.interrupted_blocks = []
        assistant_message: Json = {"role": "assistant", "content": filter_resendable_blocks(reply["content"])}
        if not has_non_thinking_block(assistant_message["content"]):
            self._append_user_message(turn.turn_input)  # the API accepts no empty reply
            return
        added = self._dequeue_messages(turn.turn_input)
        del self.reminders[: turn.turn_input.reminder_count]
        self.has_fallback |= has_fallback_block([assistant_message])
        if find_compaction_block(assistant_message):
            self.messages = [assistant_message]
        else:
            self.messages += [*added, assistant_message]

    def _append_user_message(self, turn_input: TurnInput) -> None:
        """Append the user message of `turn_input`. System messages need a reply, so the next request repeats them."""
        self.messages += [message for message in self._dequeue_messages(turn_input) if message["role"] == "user"]

    def _dequeue_messages(self, turn_input: TurnInput) -> list[Json]:
        """Return the messages for `turn_input`, and remove their tool results and context from the queue."""
        added = self.build_added_messages(turn_input)
        self.results = {}
        del self.context[: turn_input.context_count]
        return added


class JournalReplay:
    """Rebuilds the state of a journal, one line at a time."""

    def __init__(self) -> None:
        self.state: JournalState | None = None
        self.checksum: int | None = None

    def read(self, line: bytes) -> Event:
        """Return the event in `line` without applying it, so that the caller can inspect the state before it.

        Raises `JournalLineError` if the line is invalid.
        """
        event, self.checksum = lines.decode_line(line, self.checksum)
        if isinstance(event, StartEvent) != (self.state is None):
            raise lines.JournalLineError("a journal has one start, on its first line")
        return event

    def apply(self, event: Event) -> None:
        """Apply `event` to `state`, which a `StartEvent` creates."""
        if isinstance(event, StartEvent):
            self.state = JournalState(event)
        elif self.state:
            self.state.apply_event(event)


def build_error_result(call_id: str, content: object) -> Json:
    """Return a `tool_result` block that reports `content` as the error of the call `call_id`."""
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": True}


def _merge_changes(values: Json, changes: Json, kept_nulls: tuple[str, ...] = ()) -> Json:
    """Return `values` updated with `changes`, where None removes any key that is not in `kept_nulls`."""
    if not changes:
        return values
    return {name: value for name, value in (values | changes).items() if value is not None or name in kept_nulls}

"""The part of a conversation that does no network I/O, and so is shared by the sync and async classes."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

from anthropic.types.beta import BetaMessage

from thinkbind.client import inputs, parameters, redaction
from thinkbind.client.inputs import Content
from thinkbind.client.requests import ClientContext, SummaryRequest, TurnRequest, repair_history
from thinkbind.client.sdk import get_client_kind
from thinkbind.client.store import JournalStore
from thinkbind.client.tool_calls import ToolDispatcher
from thinkbind.client.tool_definitions import ToolChangesMode, plan_tool_changes, wrap_function
from thinkbind.client.tool_loop import ToolLoop
from thinkbind.errors import ThinkbindError
from thinkbind.journal.events import QueueEvent, RewindEvent, UpdateEvent
from thinkbind.journal.usage import Usage
from thinkbind.protocol.body import Json
from thinkbind.rewrite.directives import remove_defer_loading
from thinkbind.rewrite.messages import can_split_at, find_kept_rounds_start, is_paused, list_turn_starts
from thinkbind.rewrite.recovery import Dropped

FilePath: TypeAlias = str | os.PathLike[str]
DropCallback: TypeAlias = Callable[[list[Dropped]], object]
ConversationT = TypeVar("ConversationT", bound="BaseConversation")
FutureT = TypeVar("FutureT", bound="SummaryFuture")

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MIN_COMPACTION_TOKENS = 50_000
_log = logging.getLogger("thinkbind")


class SummaryFuture(Protocol):
    """The interface that `concurrent.futures.Future` and `asyncio.Task` share."""

    def done(self) -> bool:
        """Return whether the request has finished or was cancelled."""

    def result(self) -> BetaMessage:
        """Return the reply, or raise the request's exception."""

    def cancel(self) -> bool:
        """Request cancellation."""

    def cancelled(self) -> bool:
        """Return whether the request was cancelled."""


class BaseConversation:
    """The methods that `Conversation` and `AsyncConversation` share. Invalid use raises `ThinkbindError`."""

    _CLIENT_KIND: ClassVar[str]
    _WRONG_CLIENT_MESSAGE: ClassVar[str]

    def __init__(self, store: JournalStore, context: ClientContext, tools: Iterable[Any]) -> None:
        """Internal. Use `create` or `open`."""
        self._store = store
        self._context = context
        self._dispatcher = ToolDispatcher(store, tools)
        self._request_lock = Lock()
        self._background_summary: tuple[SummaryRequest, SummaryFuture] | None = None

    @classmethod
    def create(
        cls: type[ConversationT],
        path: FilePath | None = None,
        *,
        client: Any,
        model: str,
        system: Content | None = None,
        tools: Iterable[Any] = (),
        messages: Iterable[Any] = (),
        on_drop: DropCallback | None = None,
        **options: Any,
    ) -> ConversationT:
        """Start a conversation with a new journal at `path`, or in memory if `path` is None.

        `messages` is an existing history to import. `on_drop` is called with the thinking blocks that get dropped.
        `options` are the SDK's parameters, such as `max_tokens`.
        """
        tools = list(map(wrap_function, tools))
        stored, in_memory = parameters.split_by_persistence(options)
        conversation = cls(JournalStore(path), cls._create_context(client, in_memory, on_drop), tools)
        events = inputs.build_initial_events(model, system, tools, messages)
        conversation._store.write_events([*events, UpdateEvent(parameters=stored)] if stored else events)
        return conversation

    @classmethod
    def open(
        cls: type[ConversationT],
        path: FilePath,
        *,
        client: Any,
        tools: Iterable[Any] = (),
        tool_changes: ToolChangesMode = "append",
        on_drop: DropCallback | None = None,
        **options: Any,
    ) -> ConversationT:
        """Resume the conversation in the journal at `path`.

        `tools` supply the implementations. With `tool_changes="append"`, new and changed definitions among them are
        offered too, except those that `remove_tool` withdrew. "replace" offers exactly `tools`, and "ignore" keeps
        the journal's definitions. `options` apply until `close`.
        """
        tools = list(map(wrap_function, tools))
        conversation = cls(
            JournalStore(path),
            cls._create_context(client, parameters.validate_parameters(options), on_drop),
            tools,
        )
        store = conversation._store
        store.load_events()
        try:
            if changes := plan_tool_changes(store.state, tools, tool_changes):
                store.commit_event(UpdateEvent(tools=changes))
        except BaseException:
            store.close()
            raise
        return conversation

    @property
    def path(self) -> Path | None:
        """The journal's path, or None for a conversation in memory."""
        return self._store.path

    @property
    def model(self) -> str:
        """The id of the model that the next request uses."""
        return self._store.state.model

    @property
    def messages(self) -> tuple[Mapping[str, Any], ...]:
        """The history since the last compaction, read-only."""
        return tuple(map(inputs.make_read_only, self._store.state.messages))

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of the tools that the model may call."""
        return tuple(self._store.state.tools)

    @property
    def pending_calls(self) -> tuple[Mapping[str, Any], ...]:
        """The `tool_use` blocks that have no result yet."""
        return tuple(map(inputs.make_read_only, self._dispatcher.list_pending_calls()))

    @property
    def usage(self) -> Usage:
        """The total usage of all replies and summaries since `create` or `fork`."""
        return self._store.state.usage

    @property
    def dropped(self) -> Counter[str]:
        """The number of thinking blocks dropped since `create` or `open`, by reason."""
        return self._context.dropped.copy()

    def instruct(self, text: str) -> None:
        """Add an instruction that applies to all later replies."""
        self._store.commit_event(UpdateEvent(instructions=[inputs.validate_text(text, "an instruction")]))

    def remind(self, text: str) -> None:
        """Add an instruction that applies to the next reply only."""
        self._store.commit_event(QueueEvent(reminders=[inputs.validate_text(text, "a reminder")]))

    def update_context(self, content: Content) -> None:
        """Add facts, such as the time or a file's new state, to the next user message."""
        blocks = inputs.parse_user_blocks(content, "context")
        if any(block["type"] == "tool_result" for block in blocks):
            raise ThinkbindError("context: pass tool results to `send`")
        self._store.commit_event(QueueEvent(context=blocks))

    def attach(self, file: FilePath) -> None:
        """Add the current content of an image, a PDF or a text file to the next user message."""
        self._store.commit_event(QueueEvent(context=[inputs.read_attachment(file)]))

    def add_tool(self, tool: Any) -> None:
        """Offer `tool` to the model, or redefine the tool with the same name."""
        tool = wrap_function(tool)
        definition = remove_defer_loading(inputs.parse_tool_definition(tool, "tool"))
        self._store.commit_event(
            UpdateEvent(tools={inputs.validate_text(definition.get("name", ""), "a tool's name"): definition})
        )
        self._dispatcher.register_tools([tool])

    def remove_tool(self, name: str) -> None:
        """Withdraw the tool `name` from the model."""
        if name not in self.tools:
            raise ThinkbindError(f"there is no tool {name!r}; the tools are: {', '.join(self.tools) or 'none'}")
        self._store.commit_event(UpdateEvent(tools={name: None}))

    def set_effort(self, effort: str) -> None:
        """Set the effort of later replies: low, medium, high, xhigh or max."""
        if effort not in _EFFORTS:
            raise ThinkbindError(f"effort must be one of: {', '.join(_EFFORTS)}; got {effort!r}")
        self._store.commit_event(UpdateEvent(effort=effort))

    def switch_model(self, model: str) -> None:
        """Use `model` for later requests. Thinking that it cannot read is kept in case you switch back."""
        self._store.commit_event(UpdateEvent(model=inputs.validate_text(model, "model")))

    def configure(self, **options: Any) -> None:
        """Set the SDK's parameters for all later requests. None removes one; `cache_control=None` disables caching."""
        stored, in_memory = parameters.split_by_persistence(options)
        self._store.commit_event(UpdateEvent(parameters=stored))
        self._context.options = {
            name: value for name, value in self._context.options.items() if name not in stored
        } | in_memory

    def compact_at(self, tokens: int | None, instructions: str | None = None) -> None:
        """Make the API compact whenever a request exceeds `tokens` input tokens. None disables that."""
        if tokens is not None and inputs.validate_count(tokens, "tokens") < _MIN_COMPACTION_TOKENS:
            raise ThinkbindError(f"tokens must be at least {_MIN_COMPACTION_TOKENS:,}, the API's minimum; got {tokens}")
        management = (self._store.state.parameters | self._context.options).get("context_management")
        self.configure(context_management=parameters.set_compaction_threshold(management, tokens, instructions))

    def rewind(self, turns: int = 1) -> None:
        """Remove the last `turns` turns, and the queued context and reminders.

        Instructions, tools, effort and the model are unchanged.
        """
        with self._acquire_exclusive_access():
            messages = self._store.state.messages
            starts = [*list_turn_starts(messages), len(messages)]
            if inputs.validate_count(turns, "turns") >= len(starts):
                raise ThinkbindError(
                    f"rewind(turns={turns}) exceeds the number of turns since the last compaction ({len(starts) - 1})"
                )
            length = starts[-1 - turns]
            while length and messages[length - 1]["role"] == "system":  # imported, and needs a reply after it
                length -= 1
            self._store.commit_event(RewindEvent(length))

    def fork(self: ConversationT, path: FilePath | None = None) -> ConversationT:
        """Return an independent copy of this conversation, with a new journal at `path` or in memory.

        If tools are running, the copy does not run them again, and tells the model that the original handles them.
        """
        context = self._create_context(self._context.client, dict(self._context.options), self._context.on_drop)
        forked = type(self)(JournalStore(path), context, self._dispatcher.tools.values())
        events = self._store.state.build_snapshot()
        if results := self._dispatcher.list_fork_results():
            events.append(QueueEvent(results=results))
        forked._store.write_events(events)
        return forked

    def forget(self, secret: str) -> None:
        """Remove `secret`, its encoded copies and all later thinking from the conversation and its journal."""
        pattern = redaction.parse_secret(inputs.validate_text(secret, "a secret"))
        with self._acquire_exclusive_access():
            store = self._store
            if not (
                redaction.contains_secret(store.state.build_snapshot(), pattern) or store.has_match_on_disk(pattern)
            ):
                raise ThinkbindError("that text is not in the conversation, so nothing was removed")
            store.write_events(redaction.redact_secret(store.state, pattern))
            store.remove_leftovers()
            self._cancel_background_summary()

    def close(self) -> None:
        """Release the journal's lock. A background summary is stored if it is ready, and cancelled otherwise."""
        try:
            if not self._store.closed and not self._request_lock.locked():
                self._store.check_writable()
                self._dispatcher.save_results()
                self._commit_background_summary()
        except ThinkbindError as error:
            _log.warning("the journal may be incomplete: %s", error)
        finally:
            self._cancel_background_summary()
            self._store.close()

    def __enter__(self: ConversationT) -> ConversationT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    def _create_context(cls, client: Any, options: Json, on_drop: DropCallback | None) -> ClientContext:
        if get_client_kind(client) != cls._CLIENT_KIND:
            raise ThinkbindError(cls._WRONG_CLIENT_MESSAGE)
        return ClientContext(client, options, on_drop)

    @property
    def _messages_api(self) -> Any:
        return self._context.client.beta.messages

    @contextlib.contextmanager
    def _acquire_exclusive_access(self) -> Iterator[None]:
        """Hold the request lock. Raises `ThinkbindError` instead of waiting for it."""
        self._store.check_writable()
        if not self._request_lock.acquire(blocking=False):
            raise ThinkbindError("a request of this conversation is in progress; wait for it, or use `fork`")
        try:
            self._dispatcher.save_results()
            yield
        finally:
            self._request_lock.release()

    @contextlib.contextmanager
    def _begin_turn(self, content: Content | None, use_tools: bool, options: Json) -> Iterator[TurnRequest]:
        """Store the tool results in `content`, and yield the request for the next reply, with the lock held."""
        options = parameters.validate_parameters(options) | ({} if use_tools else {"tool_choice": {"type": "none"}})
        blocks = [] if content is None else inputs.parse_user_blocks(content, "content")
        user_blocks = [block for block in blocks if block["type"] != "tool_result"]
        with self._acquire_exclusive_access():
            self._dispatcher.check_idle()
            if results := [block for block in blocks if block["type"] == "tool_result"]:
                self._dispatcher.store_results(results)
            self._commit_background_summary()
            if not (user_blocks or self._store.state.context or self._is_awaiting_reply):
                raise ThinkbindError("there is nothing to send: no `content`, queued context or unanswered message")
            yield TurnRequest(self._store, self._context, user_blocks, options)

    @contextlib.contextmanager
    def _begin_streamed_turn(self, content: Content | None, use_tools: bool, options: Json) -> Iterator[TurnRequest]:
        """Like `_begin_turn`, but keep the user's message on an interrupt, or on any exception once streaming began."""
        with self._begin_turn(content, use_tools, options) as pending:
            try:
                yield pending
            except BaseException as error:
                if pending.is_streaming or not isinstance(error, Exception):
                    pending.commit_user_message()
                raise

    @property
    def _is_awaiting_reply(self) -> bool:
        state = self._store.state
        return any(
            state.last_tool_calls or last_message["role"] == "user" or is_paused(last_message)
            for last_message in state.messages[-1:]
        )

    def _create_loop(self, content: Content | None, max_rounds: int, compact_above: int | None) -> ToolLoop:
        return ToolLoop(content, max_rounds, compact_above, lambda: self._is_awaiting_reply)

    def _plan_summary(
        self, keep: int, keep_rounds: int, instructions: str | None, simple: bool
    ) -> SummaryRequest | None:
        """Return the request that summarizes all but the last `keep` turns and `keep_rounds` tool rounds.

        Returns None if that would cover no reply.
        """
        self._commit_background_summary()
        repair_history(self._store, self._context, directives=[])
        messages = self._store.state.messages
        starts = [*list_turn_starts(messages), len(messages)]
        max_index = min(
            starts[-1 - keep] if inputs.validate_count(keep, "keep") < len(starts) else 0,
            find_kept_rounds_start(messages, inputs.validate_count(keep_rounds, "keep_rounds")),
        )
        split_index = next((index for index in range(max_index, 1, -1) if can_split_at(messages, index)), 0)
        if all(message["role"] != "assistant" for message in messages[1:split_index]):
            return None
        return SummaryRequest(self._store, self._context, split_index, instructions, simple)

    def _start_background_summary(
        self,
        start_request: Callable[[Json], FutureT],
        keep: int,
        keep_rounds: int,
        instructions: str | None,
        simple: bool,
    ) -> FutureT | None:
        """Start a summary and return its future, or None if there is nothing to summarize or one is in flight."""
        with self._acquire_exclusive_access():
            pending = self._plan_summary(keep, keep_rounds, instructions, simple)
            if not pending or self._background_summary:
                return None
            future = start_request(pending.arguments)
            self._background_summary = (pending, future)
            return future

    def _commit_background_summary(self) -> None:
        """Store the background summary if it is ready. Call this only between requests."""
        if self._background_summary and self._background_summary[1].done():
            pending, future = self._background_summary
            self._background_summary = None
            try:
                if not future.cancelled():
                    pending.commit_reply(future.result())
            except Exception as error:
                _log.warning("the background compaction failed, and the history is unchanged: %s", error)

    def _cancel_background_summary(self) -> None:
        if self._background_summary:
            self._background_summary[1].cancel()
        self._background_summary = None

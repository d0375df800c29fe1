"""`Conversation` and `AsyncConversation`: the network I/O. `base` and `requests` decide what is sent and stored."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeAlias, TypeVar, cast

from anthropic import BadRequestError
from anthropic.lib.streaming import BetaAsyncMessageStream, BetaMessageStream
from anthropic.types.beta import BetaMessage

from thinkbind.client import inputs
from thinkbind.client.base import BaseConversation
from thinkbind.client.inputs import Content
from thinkbind.client.replies import decode_response_body, tee_response_body
from thinkbind.client.requests import PendingRequest
from thinkbind.client.tool_calls import ToolCall
from thinkbind.errors import ThinkbindError
from thinkbind.protocol.body import Json

T = TypeVar("T")
ApprovalHook: TypeAlias = Callable[[Mapping[str, Any]], bool | str | Awaitable[bool | str]]

MAX_ROUNDS = 100
KEEP_ROUNDS = 2
_MAX_UNSTREAMED_TOKENS = 20_000  # above this, an idle connection may be closed before the reply arrives


class Conversation(BaseConversation):
    """A conversation with Claude that only ever appends, so that its thinking stays valid."""

    _CLIENT_KIND = "sync"
    _WRONG_CLIENT_MESSAGE = "`client` must be a sync SDK client, such as `Anthropic()`; or use `AsyncConversation`"

    def send(self, content: Content | None = None, *, use_tools: bool = True, **options: Any) -> BetaMessage:
        """Send one request and return its reply, which is stored by then. If this raises, `content` was not added."""
        with self._begin_turn(content, use_tools, options) as pending:
            reply = _send_with_recovery(pending, self._fetch_reply)
            pending.commit_reply(reply)
            return reply

    @contextmanager
    def stream(
        self, content: Content | None = None, *, use_tools: bool = True, **options: Any
    ) -> Iterator[BetaMessageStream[Any]]:
        """Send one request and yield the SDK's stream.

        The reply is stored if the block exits without an exception. Otherwise only `content` is stored.
        """
        with self._begin_streamed_turn(content, use_tools, options) as pending, ExitStack() as stack:
            stream = _send_with_recovery(
                pending, lambda arguments: stack.enter_context(self._messages_api.stream(**arguments))
            )
            pending.is_streaming = True
            get_reply = _capture_reply(stream.response)
            yield stream
            stream.until_done()
            pending.commit_reply(get_reply())

    def run(
        self,
        content: Content | None = None,
        *,
        max_rounds: int = MAX_ROUNDS,
        approve: ApprovalHook | None = None,
        on_text: Callable[[str], object] | None = None,
        on_event: Callable[[Any], object] | None = None,
        compact_above: int | None = None,
        keep_rounds: int = KEEP_ROUNDS,
        **options: Any,
    ) -> BetaMessage:
        """Send `content`, then run tool calls until the model stops or `max_rounds` more requests were sent.

        Returns the last reply. `approve` is passed to `run_tools`. If `on_text` or `on_event` is given, replies are
        streamed to it. When the conversation exceeds `compact_above` tokens, all but the last `keep_rounds` tool
        rounds are summarized.
        """
        inputs.validate_count(keep_rounds, "keep_rounds")
        loop = self._create_loop(content, max_rounds, compact_above)
        for step in loop:
            if step.runs_tools:
                self.run_tools(approve=approve)
            if step.compacts:
                self.compact(keep_rounds=keep_rounds)
            if on_text or on_event:
                with self.stream(step.content, **options) as stream:
                    for event in stream:
                        for callback, argument in _list_notifications(event, on_text, on_event):
                            _reject_awaitable(callback(argument))
                    loop.reply = stream.get_final_message()
            else:
                loop.reply = self.send(step.content, **options)
        return loop.reply

    def run_tools(self, *, approve: ApprovalHook | None = None) -> None:
        """Run the pending tool calls, each at most once, and store their results for the next request.

        `approve` gets each `tool_use` block first. It returns True to run the call, and False or a reason to deny it.
        """
        with self._dispatcher.begin_round() as calls:
            for call in calls:
                if call.is_async:
                    raise ThinkbindError(f"the tool {call.tool.name!r} is async; use `AsyncConversation`")
                if not approve or self._dispatcher.apply_decision(call, _reject_awaitable(approve(call.block))):
                    with self._dispatcher.record_execution(call):
                        call.output = _reject_awaitable(call.invoke_tool())

    def compact(
        self, keep: int = 0, *, keep_rounds: int = 0, instructions: str | None = None, simple: bool = False
    ) -> bool:
        """Replace all but the last `keep` turns with a summary. Return False if there was nothing to summarize.

        At least the last `keep_rounds` tool rounds are kept too, so a single long turn can be compacted.
        `instructions` replaces the default summary prompt. `simple` asks for plain text instead of a compaction block.
        """
        with self._acquire_exclusive_access():
            pending = self._plan_summary(keep, keep_rounds, instructions, simple)
            return pending is not None and pending.commit_reply(_send_with_recovery(pending, self._fetch_reply))

    def compact_in_background(
        self, keep: int = 0, *, keep_rounds: int = 0, instructions: str | None = None, simple: bool = False
    ) -> Future[BetaMessage] | None:
        """Run `compact` in a thread. The first request after the summary is ready uses it.

        Returns the future, or None if there is nothing to summarize or a summary is already in flight.
        """

        def start_request(arguments: Json) -> Future[BetaMessage]:
            executor = ThreadPoolExecutor(1, "thinkbind-compaction")
            future = executor.submit(self._fetch_reply, arguments)
            executor.shutdown(wait=False)
            return future

        return self._start_background_summary(start_request, keep, keep_rounds, instructions, simple)

    def _fetch_reply(self, arguments: Json) -> BetaMessage:
        if arguments["max_tokens"] <= _MAX_UNSTREAMED_TOKENS:
            return cast(BetaMessage, self._messages_api.create(**arguments))
        with self._messages_api.stream(**arguments) as stream:
            get_reply = _capture_reply(stream.response)
            stream.until_done()
            return get_reply()


class AsyncConversation(BaseConversation):
    """`Conversation` for the SDK's async clients. Only the methods that send requests or run tools are awaited."""

    _CLIENT_KIND = "async"
    _WRONG_CLIENT_MESSAGE = "`client` must be an async SDK client, such as `AsyncAnthropic()`; or use `Conversation`"

    async def send(self, content: Content | None = None, *, use_tools: bool = True, **options: Any) -> BetaMessage:
        """Send one request and return its reply, which is stored by then. If this raises, `content` was not added."""
        with self._begin_turn(content, use_tools, options) as pending:
            reply = await _send_with_recovery_async(pending, self._fetch_reply)
            pending.commit_reply(reply)
            return reply

    @asynccontextmanager
    async def stream(
        self, content: Content | None = None, *, use_tools: bool = True, **options: Any
    ) -> AsyncIterator[BetaAsyncMessageStream[Any]]:
        """Send one request and yield the SDK's stream.

        The reply is stored if the block exits without an exception. Otherwise only `content` is stored.
        """
        with self._begin_streamed_turn(content, use_tools, options) as pending:
            async with AsyncExitStack() as stack:
                stream = await _send_with_recovery_async(
                    pending, lambda arguments: stack.enter_async_context(self._messages_api.stream(**arguments))
                )
                pending.is_streaming = True
                get_reply = _capture_reply(stream.response)
                yield stream
                await stream.until_done()
                pending.commit_reply(get_reply())

    async def run(
        self,
        content: Content | None = None,
        *,
        max_rounds: int = MAX_ROUNDS,
        approve: ApprovalHook | None = None,
        on_text: Callable[[str], object] | None = None,
        on_event: Callable[[Any], object] | None = None,
        compact_above: int | None = None,
        keep_rounds: int = KEEP_ROUNDS,
        concurrent: bool = True,
        **options: Any,
    ) -> BetaMessage:
        """Send `content`, then run tool calls until the model stops or `max_rounds` more requests were sent.

        Returns the last reply. `approve` is passed to `run_tools`. If `on_text` or `on_event` is given, replies are
        streamed to it. When the conversation exceeds `compact_above` tokens, all but the last `keep_rounds` tool
        rounds are summarized.
        """
        inputs.validate_count(keep_rounds, "keep_rounds")
        loop = self._create_loop(content, max_rounds, compact_above)
        for step in loop:
            if step.runs_tools:
                await self.run_tools(approve=approve, concurrent=concurrent)
            if step.compacts:
                await self.compact(keep_rounds=keep_rounds)
            if on_text or on_event:
                async with self.stream(step.content, **options) as stream:
                    async for event in stream:
                        for callback, argument in _list_notifications(event, on_text, on_event):
                            await _resolve_awaitable(callback(argument))
                    loop.reply = await stream.get_final_message()
            else:
                loop.reply = await self.send(step.content, **options)
        return loop.reply

    async def run_tools(self, *, approve: ApprovalHook | None = None, concurrent: bool = True) -> None:
        """Run the pending tool calls, each at most once, and store their results for the next request.

        `approve` gets each `tool_use` block first. It returns True to run the call, and False or a reason to deny it.
        Async tools run concurrently if `concurrent` is set. Synchronous tools run in a thread, one at a time.
        """
        with self._dispatcher.begin_round() as calls:
            approved = [
                call
                for call in calls
                if not approve or self._dispatcher.apply_decision(call, await _resolve_awaitable(approve(call.block)))
            ]
            sequences = [[call] for call in approved if concurrent and call.is_async]
            sequences.append([call for call in approved if not (concurrent and call.is_async)])
            # A failed write is raised only after every tool has finished, so that no result is lost.
            for outcome in await asyncio.gather(*map(self._run_in_order, sequences), return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome

    async def compact(
        self, keep: int = 0, *, keep_rounds: int = 0, instructions: str | None = None, simple: bool = False
    ) -> bool:
        """Replace all but the last `keep` turns with a summary. Return False if there was nothing to summarize.

        At least the last `keep_rounds` tool rounds are kept too, so a single long turn can be compacted.
        `instructions` replaces the default summary prompt. `simple` asks for plain text instead of a compaction block.
        """
        with self._acquire_exclusive_access():
            pending = self._plan_summary(keep, keep_rounds, instructions, simple)
            return pending is not None and pending.commit_reply(
                await _send_with_recovery_async(pending, self._fetch_reply)
            )

    def compact_in_background(
        self, keep: int = 0, *, keep_rounds: int = 0, instructions: str | None = None, simple: bool = False
    ) -> asyncio.Task[BetaMessage] | None:
        """Run `compact` in a task. The first request after the summary is ready uses it.

        Returns the future, or None if there is nothing to summarize or a summary is already in flight.
        """
        return self._start_background_summary(
            lambda arguments: asyncio.create_task(self._fetch_reply(arguments)), keep, keep_rounds, instructions, simple
        )

    async def __aenter__(self) -> "AsyncConversation":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _run_in_order(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if not self._dispatcher.admit_call(call.block):  # an earlier tool may have withdrawn this one
                continue
            with self._dispatcher.record_execution(call):
                output = call.invoke_tool() if call.is_async else await asyncio.to_thread(call.invoke_tool)
                call.output = await _resolve_awaitable(output)

    async def _fetch_reply(self, arguments: Json) -> BetaMessage:
        if arguments["max_tokens"] <= _MAX_UNSTREAMED_TOKENS:
            return cast(BetaMessage, await self._messages_api.create(**arguments))
        async with self._messages_api.stream(**arguments) as stream:
            get_reply = _capture_reply(stream.response)
            await stream.until_done()
            return get_reply()


def _list_notifications(
    event: Any, on_text: Callable[[str], object] | None, on_event: Callable[[Any], object] | None
) -> list[tuple[Callable[[Any], object], Any]]:
    """Return each callback to call for the SDK's stream `event`, with its argument."""
    notifications = [(on_event, event)] if on_event else []
    return [*notifications, (on_text, event.text)] if on_text and event.type == "text" else notifications


def _reject_awaitable(value: object) -> object:
    """Return `value`, the return value of a tool or a callback. Raises `ThinkbindError` if it must be awaited."""
    if inspect.isawaitable(value):
        if inspect.iscoroutine(value):
            value.close()
        raise ThinkbindError("a tool or a callback is async; use `AsyncConversation`")
    return value


async def _resolve_awaitable(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


def _capture_reply(response: Any) -> Callable[[], BetaMessage]:
    """Return a function that gives the reply as the server sent it, once the stream has been read.

    The SDK's own snapshot can be mutated by the caller, and lacks the streamed input of unknown block types.
    """
    fields: Json = {}
    tee_response_body(response, lambda data: fields.update(decode_response_body(data) or {}))
    return lambda: BetaMessage.construct(**fields)


def _send_with_recovery(pending: PendingRequest, send_request: Callable[[Json], T]) -> T:
    while True:
        try:
            return send_request(pending.arguments)
        except BadRequestError as error:
            if not pending.prepare_retry(error):
                raise


async def _send_with_recovery_async(pending: PendingRequest, send_request: Callable[[Json], Awaitable[T]]) -> T:
    while True:
        try:
            return await send_request(pending.arguments)
        except BadRequestError as error:
            if not pending.prepare_retry(error):
                raise

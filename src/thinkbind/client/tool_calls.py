"""Runs each tool call at most once, and stores its result. The caller invokes the tool, with or without `await`.

Before a tool starts, the result "interrupted" is written to the journal, and the real result replaces it. So after a
kill, an interrupt or a full disk, the call has a result and is not run again.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from threading import Lock
from typing import Any

from thinkbind.client import inputs
from thinkbind.client.store import JournalStore
from thinkbind.client.tool_definitions import is_runnable
from thinkbind.client.tool_results import build_exception_result, build_output_result
from thinkbind.errors import ThinkbindError
from thinkbind.journal.events import QueueEvent
from thinkbind.journal.state import MISSING_RESULT_TEXT, build_error_result
from thinkbind.protocol.body import Json

DENIED_TEXT = "The user did not approve this call, so it was not run."
FORKED_TEXT = "The conversation was forked during this call. The original conversation handles it and gets its result."


@dataclass
class ToolCall:
    """A pending call with its tool. Set `output` inside `ToolDispatcher.record_execution`."""

    block: Mapping[str, Any]  # the read-only `tool_use` block
    tool: Any
    output: Any = None

    @property
    def is_async(self) -> bool:
        """Whether `invoke_tool` returns a coroutine."""
        return inspect.iscoroutinefunction(self.tool.call)

    def invoke_tool(self) -> Any:
        """Call the tool with a mutable copy of the input, and return its return value."""
        return self.tool.call(inputs.copy_as_json(self.block["input"], "input"))


class ToolDispatcher:
    """The tool implementations of one conversation, and the state of its current tool round."""

    def __init__(self, store: JournalStore, tools: Iterable[Any]) -> None:
        self.tools: dict[str, Any] = {}
        self._store = store
        self._round_lock = Lock()
        self._running_ids: set[str] = set()
        self._unsaved_results: dict[str, Json] = {}  # by call id; kept until a write succeeds
        self.register_tools(tools)

    def register_tools(self, tools: Iterable[Any]) -> None:
        """Use the implementations among `tools` for later calls."""
        self.tools |= {tool.name: tool for tool in tools if is_runnable(tool)}

    def check_idle(self) -> None:
        """Raise `ThinkbindError` if a tool round is in progress."""
        if self._round_lock.locked():
            raise _build_busy_error()

    def list_pending_calls(self) -> list[Json]:
        """Return the `tool_use` blocks that have not finished, including those that a fork inherited."""
        results = self._store.state.results
        return [
            call
            for call in self._store.state.last_tool_calls
            if call["id"] not in self._unsaved_results
            and (
                call["id"] in self._running_ids
                or call["id"] not in results
                or results[call["id"]].get("content") == FORKED_TEXT
            )
        ]

    def list_fork_results(self) -> list[Json]:
        """Return the results that a fork needs besides the stored ones, so that it runs no call of this round."""
        unfinished = self.list_pending_calls() if self._round_lock.locked() else []
        return [*self._list_unsaved_results(), *(build_output_result(call["id"], FORKED_TEXT) for call in unfinished)]

    @contextlib.contextmanager
    def begin_round(self) -> Iterator[Iterator[ToolCall]]:
        """Yield an iterator over the calls to run. A call of a tool that is not offered gets an error result."""
        if not self._round_lock.acquire(blocking=False):
            raise _build_busy_error()
        try:
            self.save_results()
            yield self._iter_calls()
        finally:
            self._round_lock.release()

    def admit_call(self, call: Mapping[str, Any]) -> bool:
        """Return whether the `tool_use` block `call` may start. If its tool is withdrawn, store an error result."""
        state = self._store.state
        if call["id"] in state.results or call["id"] not in self._get_call_ids():
            return False
        if call["name"] not in state.tools:
            self.store_results([build_error_result(call["id"], f"There is no tool named {call['name']}.")])
        return call["name"] in state.tools

    def apply_decision(self, call: ToolCall, decision: object) -> bool:
        """Return whether the approval hook's `decision` allows `call`. If not, store an error result for it."""
        if decision is not True:
            has_reason = isinstance(decision, str) and decision.strip()
            text = f"{DENIED_TEXT} Reason: {decision}" if has_reason else DENIED_TEXT
            self.store_results([build_error_result(call.block["id"], inputs.validate_text(text, "a reason"))])
        return decision is True

    @contextlib.contextmanager
    def record_execution(self, call: ToolCall) -> Iterator[None]:
        """Record that `call` starts, then store its `output`, or the `Exception` that the block raises."""
        call_id = call.block["id"]
        self.store_results([build_error_result(call_id, MISSING_RESULT_TEXT)])
        self._running_ids.add(call_id)
        try:
            yield
            self._unsaved_results[call_id] = build_output_result(call_id, call.output)
        except Exception as error:
            self._unsaved_results[call_id] = build_exception_result(call_id, error)
        finally:
            self._running_ids.discard(call_id)
        self.save_results()

    def store_results(self, results: list[Json]) -> None:
        """Commit `results` before the request that sends them, so that a failed request reruns no tool."""
        if unknown_ids := {result["tool_use_id"] for result in results} - self._get_call_ids():
            raise ThinkbindError(f"the last reply made no tool call with the id {min(unknown_ids)!r}")
        self._store.commit_event(QueueEvent(results=results))

    def save_results(self) -> None:
        """Commit the results of the tools that have finished, including any whose earlier write failed."""
        if results := self._list_unsaved_results():
            self.store_results(results)
        self._unsaved_results = {}

    def _list_unsaved_results(self) -> list[Json]:
        """Return the unsaved results, without those whose calls `rewind` has removed."""
        call_ids = self._get_call_ids()
        return [result for call_id, result in self._unsaved_results.items() if call_id in call_ids]

    def _get_call_ids(self) -> set[str]:
        return {call["id"] for call in self._store.state.last_tool_calls}

    def _iter_calls(self) -> Iterator[ToolCall]:
        for call in self._store.state.last_tool_calls:
            if not self.admit_call(call):
                continue
            if (name := call["name"]) not in self.tools:
                raise ThinkbindError(
                    f"the tool {name!r} has no implementation; pass it to `open`, or withdraw it with `remove_tool`"
                )
            yield ToolCall(inputs.make_read_only(call), self.tools[name])


def _build_busy_error() -> ThinkbindError:
    return ThinkbindError("the tool calls of this conversation are in progress; wait for them, or use `fork`")

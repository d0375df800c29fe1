"""One request of a conversation, without network I/O: its arguments, its retry, and the event for its reply."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anthropic
from anthropic.types.beta import BetaMessage

from thinkbind.binding.state import PREFIX_MISMATCH
from thinkbind.client import caching, inputs, parameters
from thinkbind.client.store import JournalStore
from thinkbind.errors import ThinkbindError
from thinkbind.journal import repairs
from thinkbind.journal.adapting import (
    build_request_fields,
    get_rules,
    list_required_betas,
    supports_on_demand_compaction,
)
from thinkbind.journal.events import (
    CompactEvent,
    InterruptEvent,
    RebaseEvent,
    SentRequest,
    StripEvent,
    TurnEvent,
    UpdateEvent,
    UsageEvent,
)
from thinkbind.journal.usage import parse_usage
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import RejectedBlock
from thinkbind.protocol.platforms import PLATFORMS, PlatformName, detect_platform
from thinkbind.rewrite import recovery
from thinkbind.rewrite.directives import has_tool_changes, list_inline_definitions
from thinkbind.rewrite.messages import (
    build_summary_message,
    build_text_block,
    find_compaction_block,
    has_open_server_call,
)
from thinkbind.rewrite.recovery import ControlsUsage, Dropped
from thinkbind.rewrite.thinking import BlockPosition, find_thinking_blocks

DroppedSignatures: TypeAlias = Mapping[Dropped, str | None]  # each dropped block with its signature

UNSUPPORTED_CHANGE = "unsupported_change"  # the reason for a drop that the client makes before the API would
_SUMMARY_PROMPT = (
    "Write a summary that can replace this conversation: the goal, what was decided and done, the facts that still "
    "matter, and what remains. Reply with the summary alone."
)
_log = logging.getLogger("thinkbind")


@dataclass
class ClientContext:
    """The SDK client and the other state of a conversation that is kept in memory only."""

    client: Any
    options: Json
    on_drop: Callable[[list[Dropped]], object] | None
    supports_controls: bool = True  # until the API refuses `block_binding`
    dropped: Counter[str] = field(default_factory=Counter)
    reported_signatures: set[str | None] = field(default_factory=set)

    @property
    def platform(self) -> PlatformName:
        """The platform that the client sends to."""
        return detect_platform(client=self.client)

    def report_drops(self, drops: DroppedSignatures) -> None:
        """Count, log and pass to `on_drop` each block once, although the API reports it on every request."""
        if not (new_drops := [drop for drop, signature in drops.items() if signature not in self.reported_signatures]):
            return
        self.reported_signatures.update(drops.values())
        self.dropped.update(drop.reason for drop in new_drops)
        reasons = ", ".join(sorted({drop.reason for drop in new_drops}))
        _log.warning(
            "thinking was dropped (%s): %d blocks, the first at %s", reasons, len(new_drops), new_drops[0].path
        )
        if self.on_drop:
            try:
                self.on_drop(new_drops)
            except Exception:
                _log.exception("the on_drop callback failed")


def repair_history(store: JournalStore, context: ClientContext, directives: list[Json]) -> None:
    """Commit the changes after which the platform and the model accept the history and the new `directives`."""
    state = store.state
    platform = context.platform
    if event := repairs.plan_tool_repair(state, directives, PLATFORMS[platform]):
        store.commit_event(event)
        if isinstance(event, RebaseEvent) and state.messages:
            _log.warning(
                "the platform %r cannot express this tool change as a message, so `tools` is changed; "
                "the earlier thinking is removed for models that check the prefix",
                platform,
            )
    if stale := repairs.find_stale_thinking(state, get_rules().get_model(state.model, platform)):
        store.commit_event(StripEvent(list(stale)))
        context.report_drops(
            {Dropped(*position, UNSUPPORTED_CHANGE): signature for position, signature in stale.items()}
        )
    elif state.has_stale_thinking and not find_thinking_blocks(state.messages):
        store.commit_event(StripEvent([]))  # clears the flag, so that new thinking is not taken for stale
    if truncated := repairs.find_truncated_thinking(state):
        store.commit_event(StripEvent(list(truncated)))
        _log.warning("a reply ends with thinking, which the API refuses; %d blocks are removed", len(truncated))


class PendingRequest(ABC):
    """A request that awaits its reply. `arguments` holds the keyword arguments of the SDK call."""

    arguments: Json

    def __init__(self, store: JournalStore, context: ClientContext, options: Json) -> None:
        self._store = store
        self._context = context
        self._platform = context.platform
        self._model_id = store.state.model
        self._model = get_rules().get_model(self._model_id, self._platform)
        self._options = store.state.parameters | context.options | options
        self._options["betas"] = [*store.state.parameters.get("betas", ()), *(self._options.get("betas") or ())]
        self._options = parameters.merge_header_betas(self._options, context.client.default_headers)
        self._rejected_block: RejectedBlock | None = None
        self._behavior: recovery.MismatchBehavior | None = None
        omits_effort_messages = bool(
            store.state.effort
            and self._model.per_message_effort
            and parameters.is_effort_restricted(self._options, self._model)
        )
        if omits_effort_messages != store.state.omits_effort_messages:
            store.commit_event(UpdateEvent(omits_effort_messages=omits_effort_messages))

    def prepare_retry(self, error: anthropic.BadRequestError) -> bool:
        """Rebuild `arguments` after the 400 `error` and return True, or return False if no retry can succeed."""
        controls = ControlsUsage.BY_DEFAULT if self._context.supports_controls else ControlsUsage.UNSUPPORTED
        plan = recovery.plan_recovery(error.body, self.arguments, self._model, controls, self._rejected_block)
        if plan.action == "fail":
            return False
        self._rejected_block = plan.rejected_block
        if plan.disables_controls:
            self._context.supports_controls = False
            _log.warning("the API refuses the thinking-binding controls; continuing without them")
        if plan.action == "drop_block":
            _log.warning(
                'thinking is bound to a different conversation; this conversation sends "drop_block" from now on'
            )
            self._store.commit_event(UpdateEvent(on_mismatch="drop_block"))
        elif plan.action == "strip":
            self._strip_thinking(set(plan.signatures))
        self._build_arguments()
        return True

    @abstractmethod
    def _build_arguments(self) -> None:
        """Set `arguments` from the current state of the conversation."""

    def _assemble_arguments(self, messages: list[Json], options: Json) -> Json:
        """Return the SDK's arguments for `messages`, adapted to the model, with the controls and the betas."""
        state = self._store.state
        arguments = parameters.adapt_to_model(options, self._model, self._platform, state.effort)
        arguments |= build_request_fields(state, messages, self._model, self._platform)
        required_betas = arguments["betas"] | list_required_betas(state, arguments["messages"], self._platform)
        has_cache_setting = "cache_control" in options or "cache_control" in arguments.get("extra_body", ())
        arguments = caching.set_cache_breakpoints(arguments, self._platform, use_default=not has_cache_setting)
        self._behavior = None
        if self._context.supports_controls:
            required_betas.add(betas.BINDING_CONTROLS)
            behavior: recovery.MismatchBehavior = state.on_mismatch or "error"
            if thinking := recovery.build_thinking_config(behavior, arguments.get("thinking"), self._model):
                arguments["thinking"] = thinking
                self._behavior = behavior
        # Without an explicit timeout, the SDK refuses a request whose `max_tokens` suggests that it takes too long.
        defaults = {"model": self._model_id, "timeout": self._context.client.timeout}
        return defaults | arguments | {"betas": sorted(required_betas) or anthropic.omit}

    def _strip_thinking(self, signatures: set[str]) -> None:
        drops = {
            Dropped(*position, PREFIX_MISMATCH): signature
            for position, signature in find_thinking_blocks(self.arguments["messages"]).items()
            if signature in signatures
        }
        self._store.commit_event(StripEvent(self._find_stale_positions(drops)))
        self._context.report_drops(drops)

    def _find_stale_positions(self, drops: DroppedSignatures) -> list[BlockPosition]:
        """Return the stored positions of the blocks dropped for a prefix mismatch. Those in the request may differ."""
        if not (stale := {signature for drop, signature in drops.items() if drop.reason == PREFIX_MISMATCH}):
            return []
        stored = find_thinking_blocks(self._store.state.messages)
        return [position for position, signature in stored.items() if signature in stale]

    def _parse_reply(self, message: BetaMessage) -> tuple[SentRequest, DroppedSignatures]:
        """Return the record to store for `message`, and the blocks that the API dropped."""
        if not getattr(message, "stop_reason", None):
            raise ThinkbindError("the reply ended early, so it was not stored; send the message again")
        reply = inputs.parse_reply(message)
        dropped = recovery.list_dropped_blocks(reply)
        sent_signatures = find_thinking_blocks(self.arguments["messages"]) if dropped else {}
        drops = {drop: sent_signatures[drop[:2]] for drop in dropped if drop[:2] in sent_signatures}
        if reply.get("input_transformations") and all(drop.reason != PREFIX_MISMATCH for drop in dropped):
            del reply["input_transformations"]  # each reply repeats it, so the journal would grow quadratically
        return SentRequest(self._model_id, reply, self._platform, self._behavior), drops


class TurnRequest(PendingRequest):
    """A request for the next reply."""

    def __init__(self, store: JournalStore, context: ClientContext, user_blocks: list[Json], options: Json) -> None:
        super().__init__(store, context, options)
        if user_blocks and has_open_server_call(store.state.messages):
            raise ThinkbindError(
                "a server tool call has no result yet, so the API accepts no new content; "
                "call `run()` without content to finish the turn, or `rewind()` to discard it"
            )
        self.is_streaming = False  # set by the caller once the API has accepted the request
        self._is_committed = False
        self._user_blocks = user_blocks
        repair_history(store, context, store.state.build_turn_input(user_blocks).directives)
        self._build_arguments()

    def _build_arguments(self) -> None:
        state = self._store.state
        self._turn_input = state.build_turn_input(self._user_blocks)
        self.arguments = self._assemble_arguments(
            state.messages + state.build_added_messages(self._turn_input), self._options
        )
        if not (state.declared_tools or state.tools) and self.arguments.get("tool_choice") == {"type": "none"}:
            del self.arguments["tool_choice"]

    def commit_reply(self, message: BetaMessage) -> None:
        """Store the turn with its reply `message`, and report the dropped blocks."""
        sent, drops = self._parse_reply(message)
        self._store.commit_event(TurnEvent(self._turn_input, sent, self._find_stale_positions(drops)))
        self._is_committed = True
        self._context.report_drops(drops)

    def commit_user_message(self) -> None:
        """Store the user's message without a reply, unless the turn is stored. A failure is logged and not raised."""
        if self._turn_input.user_blocks and not self._is_committed:
            try:
                self._store.commit_event(InterruptEvent(self._turn_input))
            except ThinkbindError as error:
                _log.warning("the message of the interrupted stream was not stored: %s", error)


class SummaryRequest(PendingRequest):
    """A request to summarize the messages before `split_index`. Turns may be added while it is in flight."""

    def __init__(
        self, store: JournalStore, context: ClientContext, split_index: int, instructions: str | None, simple: bool
    ) -> None:
        super().__init__(store, context, {})
        self._split_index = split_index
        self._instructions = instructions
        self._is_signed = not simple and supports_on_demand_compaction(self._model, self._platform)
        self._build_arguments()

    def _build_arguments(self) -> None:
        self._state = self._store.state
        self._loaded_tools = _list_loaded_tools(self._state.declared_tools)
        self._omits_effort_messages = self._state.omits_effort_messages
        self._head = head = self._state.messages[: self._split_index]
        options = parameters.adapt_for_summary(self._options)
        if self._is_signed:
            instructions = {"instructions": self._instructions} if self._instructions else {}
            options["compaction"] = {"type": "summarize", **instructions}
            options["betas"] = [*options["betas"], betas.ON_DEMAND_COMPACTION]
            self.arguments = self._assemble_arguments(head, options)
            return
        end = max(index for index, message in enumerate(head) if message["role"] != "system") + 1
        prompt = {"role": "user", "content": [build_text_block(self._instructions or _SUMMARY_PROMPT)]}
        self.arguments = self._assemble_arguments([*head[:end], prompt, *head[end:]], options)
        if "tools" in self.arguments or has_tool_changes(self.arguments["messages"]):
            self.arguments["tool_choice"] = {"type": "none"}

    def commit_reply(self, message: BetaMessage) -> bool:
        """Store the summary in `message`. Return False instead if the summarized messages have changed since."""
        state = self._store.state
        sent, drops = self._parse_reply(message)
        is_current = (
            state is self._state
            and state.messages[: self._split_index] == self._head
            and _list_loaded_tools(state.declared_tools) == self._loaded_tools
        )
        if not (is_current and self._is_signed and find_compaction_block(sent.reply)):
            self._store.commit_event(UsageEvent(parse_usage(sent.reply)))  # no other event will hold this reply
        if is_current:
            self._store.commit_event(
                self._build_signed_summary_event(sent)
                if self._is_signed
                else self._build_text_summary_event(sent.reply)
            )
            self._context.report_drops(drops)
        return is_current

    def _build_signed_summary_event(self, sent: SentRequest) -> CompactEvent:
        if not (block := find_compaction_block(sent.reply)):
            raise _build_no_summary_error(sent.reply)
        # A kept tool change may name a tool that only the summarized messages defined.
        kept = self._state.messages[self._split_index :]
        tools_lost = not block.get("tool_changes") and list_inline_definitions(self._head) and has_tool_changes(kept)
        summary = {"role": "assistant", "content": [block]}
        is_tail_valid = self._model.records_prefix and not (tools_lost or self._omits_effort_messages)
        return CompactEvent(self._split_index, summary, is_tail_valid, sent)

    def _build_text_summary_event(self, reply: Json) -> CompactEvent:
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text").strip()
        if not text or reply["stop_reason"] != "end_turn":
            raise _build_no_summary_error(reply)
        return CompactEvent(self._split_index, build_summary_message(text))


def _list_loaded_tools(declared_tools: list[Json]) -> list[Json]:
    return [tool for tool in declared_tools if not tool.get("defer_loading")]


def _build_no_summary_error(reply: Json) -> ThinkbindError:
    return ThinkbindError(f"the model wrote no summary (stop reason: {reply['stop_reason']}); nothing was changed")

"""The rewriter: converts a request that edits its conversation to one that only appends. It does no I/O.

Theory of operation
-------------------
A `RepairState` records the request that produced a thinking block. Given the state of the newest block in a request,
`history_repair` aligns the request's turns with the recorded ones, and `system_repair` and `tool_repair` compute the
system message that puts the client's current prompt and tools in effect. The result resends the recorded `system`,
`tools` and earlier insertions. If a stage raises `UnrepairableEditError`, the client's own request is sent, with
`"drop_block"`, and becomes the baseline for the thinking that follows.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from thinkbind.protocol import betas
from thinkbind.protocol.body import SHAPE_ERRORS, Json
from thinkbind.protocol.errors import BINDING_ERROR_TEXT, ApiError, get_error_message
from thinkbind.rewrite.client_request import (
    ClientRequest,
    ClientTurn,
    History,
    digest_raw_message,
    encode_json,
    encode_message,
    list_raw_blocks,
)
from thinkbind.rewrite.fallback import FallbackReason, RepairKind, UnrepairableEditError
from thinkbind.rewrite.history_repair import HistoryAlignment
from thinkbind.rewrite.messages import build_text_block
from thinkbind.rewrite.recovery import build_thinking_config, is_controls_refusal, parse_binding_error
from thinkbind.rewrite.repairability import accepts_system_messages
from thinkbind.rewrite.state import Directive, Refusal, RepairState, SentTurn
from thinkbind.rewrite.system_repair import build_first_system, build_system_update, set_baseline_system
from thinkbind.rewrite.tool_repair import ToolRepair, build_tool_repair, has_inherited_tool_changes
from thinkbind.rewrite.updates import TOOL_RESULT_OPENING

_OVERFLOW_ERROR = re.compile(r"(prompt|input) is too long|exceed context limit", re.IGNORECASE)
# These 400s do not depend on repair and may be transient, so a retry that succeeds would only drop valid thinking.
_UNRELATED_ERROR = re.compile(r"credit balance|usage limits|content filtering|to download the file", re.IGNORECASE)
_LEADING_PARAMETER = re.compile(r"`?(\w+)[`.:]")  # as in "messages.3: ..." and "`temperature` is not ..."
_CONTROLS_PARAMETERS = ("thinking", "anthropic_beta")
_MAX_CACHE_BREAKPOINTS = 4
# The cache looks back 20 blocks from a breakpoint, and the next reply and its results take some of them.
_MAX_BLOCKS_WITHOUT_BREAKPOINT = 8


class RewriteOptions(NamedTuple):
    """What the rewriter may do."""

    restores_user_text: bool = False
    sets_drop_block: bool = True  # on a request whose thinking may fail, unless the client chose a behaviour


class RepairPlan(Struct, frozen=True):
    """What to send for one request."""

    state: RepairState  # after the request; `add_reply` completes it
    members: dict[str, Any] = {}  # the members of the body to replace; None removes one
    kinds: frozenset[RepairKind] = frozenset()  # the repairs in the request, those that are replayed included
    fallback: FallbackReason | None = None

    @property
    def is_changed(self) -> bool:
        """Whether the body or the betas differ from the client's."""
        return bool(self.members or self.state.added_betas)

    def encode_body(self, request: ClientRequest, has_betas_in_body: bool) -> bytes:
        """Return the body to send. Unless `has_betas_in_body`, the caller sends `state.added_betas` in a header."""
        members = self.members
        if has_betas_in_body and self.state.added_betas:
            members = {**members, "anthropic_beta": sorted(request.betas.union(self.state.added_betas))}
        if not members:
            return request.raw_body
        return encode_json({name: value for name, value in (request.members | members).items() if value is not None})

    def add_reply(self, request: ClientRequest, reply: Json, content: History) -> RepairState:
        """Return the state after the message `reply`, whose parsed `content` is given."""
        state = self.state
        if state.may_fail and request.model.prefix_check != "none" and reply.get("input_transformations") == []:
            state = replace(state, may_fail=False)
        if not accepts_system_messages(request.model, request.platform):
            return state  # such a model records no prefix, so its reply inherits the state
        return state.append_history(content, stores_user_text=False)


def plan_repair(
    request: ClientRequest, states: Sequence[RepairState], has_untraced_thinking: bool, options: RewriteOptions
) -> RepairPlan:
    """Return the plan for `request`. It never raises an exception.

    `states` are those of its replies, newest first, down to the newest reply with thinking that has a state.
    `has_untraced_thinking` says that a newer thinking block has none.
    """
    try:
        return _choose_plan(request, states, has_untraced_thinking, options)
    except Exception:
        return RepairPlan(RepairState(may_fail=True), fallback=FallbackReason.INTERNAL_ERROR)


def _choose_plan(
    request: ClientRequest, states: Sequence[RepairState], has_untraced_thinking: bool, options: RewriteOptions
) -> RepairPlan:
    """Return the repair against the first of `states` that permits one, or else the client's own request."""
    newest = states[0] if states else RepairState()
    if request.previous_message_id:
        return _plan_continuation(request, newest, options) if states else RepairPlan(RepairState(may_fail=True))
    if not accepts_system_messages(request.model, request.platform):
        may_fail = newest.may_fail or has_untraced_thinking
        return RepairPlan(replace(newest, may_fail=may_fail, added_betas=(), sets_drop_block=False))
    reason = FallbackReason.NO_STATE if has_untraced_thinking else None
    for state in states:
        if not state.has_any_block(request.thinking_ids):  # inherited by a model that records no prefix
            reason = reason or (FallbackReason.STALE_BLOCKS if state.may_fail else None)
            break
        if not state.is_bound:
            reason = reason or (FallbackReason.STALE_BLOCKS if state.may_fail else None)
            return _plan_unbound(request, state, reason, options)
        try:
            plan = _Rewrite(request, state, options).build_plan()
        except UnrepairableEditError as error:
            reason = error.reason
            continue
        except (ApiError, *SHAPE_ERRORS):  # such as a tool definition that is not an object
            reason = FallbackReason.INTERNAL_ERROR
            continue
        if plan.kinds and state.refusal:
            reason = FallbackReason.REFUSED
            break
        if has_untraced_thinking or plan.state.may_fail:
            reason = FallbackReason.NO_STATE if has_untraced_thinking else FallbackReason.STALE_BLOCKS
            return _mark_fallback(plan, request, reason, options)
        return plan
    return _plan_baseline(request, newest, reason, options)


def plan_retry(
    request: ClientRequest, refused: RepairPlan, error_body: object, retry_count: int, options: RewriteOptions
) -> RepairPlan | None:
    """Return the plan that sends the client's own request after `refused` got a 400, or None if that cannot help.

    The first retry has `"drop_block"`. If the upstream refuses that field, a second one is exactly the client's.
    """
    error_message = get_error_message(error_body)
    if _UNRELATED_ERROR.search(error_message):
        return None
    is_overflow = bool(_OVERFLOW_ERROR.search(error_message))
    # With "error", the retry would get a binding error that hides the overflow, which the client may handle.
    if request.previous_message_id or (
        is_overflow and (not refused.kinds or request.parameters.mismatch_behavior == "error")
    ):
        return None
    state = refused.state
    reason = FallbackReason.REFUSED
    may_refuse_controls = not (refused.kinds or is_overflow or _names_client_parameter(error_message, request))
    if state.sets_drop_block and (may_refuse_controls or is_controls_refusal(error_body)):
        state = replace(state, refusal=Refusal.CONTROLS)
    elif retry_count:
        return None
    elif parse_binding_error(error_body):
        reason = FallbackReason.BINDING_ERROR
    elif not refused.kinds:
        return None
    elif not is_overflow:
        state = replace(state, refusal=Refusal.REPAIRS)
    plan = _plan_baseline(request, state, reason, options)
    return plan if plan.is_changed or refused.is_changed else None


def _names_client_parameter(error_message: str, request: ClientRequest) -> bool:
    """Return whether `error_message` starts with a parameter of `request` that `"drop_block"` does not change."""
    match = _LEADING_PARAMETER.match(error_message)
    if not match or match[1] in _CONTROLS_PARAMETERS or BINDING_ERROR_TEXT in error_message:
        return False
    return match[1] in request.members


def _plan_unbound(
    request: ClientRequest, state: RepairState, reason: FallbackReason | None, options: RewriteOptions
) -> RepairPlan:
    """Return the plan after a reply from a model that records no prefix, so that no edit invalidates its thinking.

    Only regrouped replies are restored, because such a model refuses two runs of thinking that were made adjacent.
    """
    if not (request.model.records_prefix or state.refusal):
        rebased = replace(_create_baseline_state(request, state), turns=state.turns, may_fail=bool(reason))
        with suppress(UnrepairableEditError, ApiError, *SHAPE_ERRORS):
            plan = _Rewrite(request, rebased, options).build_plan()
            if plan.kinds <= {RepairKind.REPLY}:
                return plan
    return _plan_baseline(request, state, reason, options)


def _create_baseline_state(request: ClientRequest, previous: RepairState) -> RepairState:
    """Return a state without turns, in which the `system` and the `tools` of `request` are those that were sent."""
    compaction = request.history.compaction
    state = RepairState(
        is_bound=request.model.records_prefix,
        tools=request.tools,
        client_tools_digest=request.tools_digest,
        compaction_digest=compaction.digested.digest if compaction else b"",
        refusal=previous.refusal,
    )
    return set_baseline_system(state, request)


def _plan_baseline(
    request: ClientRequest, previous: RepairState, reason: FallbackReason | None, options: RewriteOptions
) -> RepairPlan:
    """Return the plan that sends the client's own request. With a `reason`, its thinking may fail."""
    state = _create_baseline_state(request, previous)
    plan = None
    if has_inherited_tool_changes(request) and not state.refusal:  # the client may have withdrawn one of those tools
        try:
            plan = _Rewrite(request, replace(state, client_tools_digest=b""), options).build_plan()
        except UnrepairableEditError as error:
            reason = error.reason
    if plan is None:
        # Reusing the records of unchanged turns avoids decoding their text.
        known = {turn.digests: turn for turn in previous.turns if turn.is_unchanged}
        turns = tuple(
            known.get(turn.digested.digests) or SentTurn.from_client_turn(turn, options.restores_user_text)
            for turn in request.history.turns
        )
        plan = RepairPlan(replace(state, turns=turns))
    return _mark_fallback(plan, request, reason, options) if reason else plan


def _mark_fallback(
    plan: RepairPlan, request: ClientRequest, reason: FallbackReason, options: RewriteOptions
) -> RepairPlan:
    """Return `plan` for a request whose thinking may fail: with `"drop_block"`, if that is needed and allowed."""
    is_reported = request.model.records_prefix or reason is FallbackReason.REFUSED  # other models lose no thinking
    plan = replace(plan, state=replace(plan.state, may_fail=True), fallback=reason if is_reported else None)
    if options.sets_drop_block and request.model.prefix_check != "none" and plan.state.refusal < Refusal.CONTROLS:
        return _set_drop_block(plan, request)
    return plan


def _set_drop_block(plan: RepairPlan, request: ClientRequest) -> RepairPlan:
    """Return `plan` with `"drop_block"`, unless the client chose a behaviour or has turned thinking off."""
    thinking = build_thinking_config("drop_block", request.parameters.thinking, request.model)
    if request.parameters.mismatch_behavior or not thinking:
        return plan
    added_betas = {*plan.state.added_betas, betas.BINDING_CONTROLS} - request.betas
    state = replace(plan.state, added_betas=tuple(sorted(added_betas)), sets_drop_block=True)
    return replace(plan, state=state, members={**plan.members, "thinking": thinking})


def _plan_continuation(request: ClientRequest, state: RepairState, options: RewriteOptions) -> RepairPlan:
    """Return the plan for a thread's continuation, which must repeat the betas and `thinking` of its first request."""
    if not state.is_bound or not accepts_system_messages(request.model, request.platform):
        return RepairPlan(state)
    kinds = frozenset(kind for turn in state.turns for directive in turn.directives for kind in directive.kinds)
    plan = RepairPlan(state.append_history(request.history, options.restores_user_text), kinds=kinds)
    if state.sets_drop_block:
        return replace(_set_drop_block(plan, request), fallback=FallbackReason.STALE_BLOCKS)
    return plan


class _Rewrite:
    """One attempt to repair `request` against `state`. Both methods raise `UnrepairableEditError`."""

    def __init__(self, request: ClientRequest, state: RepairState, options: RewriteOptions) -> None:
        self._request = request
        self._state = _apply_client_compaction(state, request)
        self._alignment = HistoryAlignment(request, self._state, options.restores_user_text)
        self._kinds = self._alignment.kinds
        self._betas: set[str] = set()

    def build_plan(self) -> RepairPlan:
        """Return the plan, without `"drop_block"`."""
        request = self._request
        state, update = build_system_update(self._state, request)
        tools = build_tool_repair(state, request, self._alignment)
        state = tools.state
        if self._alignment.text_changes:
            self._add_notes()
        marker_index = self._add_directive(update, tools) if update or tools.changes else None

        members: dict[str, Any] = {}
        messages = self._build_messages(marker_index)
        if self._kinds:
            members["messages"] = messages
        if state.system_digest != request.system_digest:
            members["system"] = build_first_system(state, request) or None
            self._kinds.add(RepairKind.SYSTEM)
        if state.tools != request.tools:
            members["tools"] = list(map(Raw, state.tools)) or None
            self._kinds.add(RepairKind.TOOLS)
        if tools.disables_tools:
            members["tool_choice"] = {"type": "none"}
        if has_inherited_tool_changes(request):
            self._betas.add(betas.INLINE_TOOLS)
            self._kinds.add(RepairKind.TOOLS)
        if betas.INLINE_TOOLS in self._betas | request.betas:  # it also permits changes by reference
            self._betas.discard(betas.TOOL_CHANGES)
        added_betas = tuple(sorted(self._betas - request.betas - {""}))
        state = replace(state, turns=tuple(self._alignment.sent_turns), added_betas=added_betas, sets_drop_block=False)
        return RepairPlan(state, members, frozenset(self._kinds))

    def _find_unbound_turn(self, roles: tuple[str, ...]) -> int | None:
        """Return the index of the newest turn with one of `roles`, or None if thinking follows it."""
        turns = self._alignment.sent_turns
        for index in reversed(range(len(turns))):
            if turns[index].role in roles:
                return index
            if turns[index].thinking_ids:
                break
        return None

    def _add_notes(self) -> None:
        """Append the client's new text for earlier user turns to the newest user turn."""
        alignment = self._alignment
        index = self._find_unbound_turn(("user",))
        if index is None or (index and _has_open_server_call(alignment.client_turns[index - 1])):
            raise UnrepairableEditError(FallbackReason.UNSUPPORTED)
        sent = alignment.sent_turns[index]
        notes = alignment.list_notes(alignment.client_turns[index])
        alignment.sent_turns[index] = replace(sent, notes=(*sent.notes, *notes))

    def _add_directive(self, update: str | None, tools: ToolRepair) -> int | None:
        """Insert a system message with `update` and the tool changes. Return its turn's index if it is long."""
        alignment = self._alignment
        after_digest = b""
        index = self._find_unbound_turn(("user", "system"))
        if index is None:  # the request continues a paused reply
            index = len(alignment.sent_turns) - 1
            last_block = [*alignment.client_turns[index].digested.iter_blocks()][-1] if index >= 0 else None
            if tools.changes or not (last_block and last_block.kind.endswith("_tool_result")):
                raise UnrepairableEditError(FallbackReason.UNSUPPORTED)
            after_digest = last_block.digest
        blocks = list(tools.changes)
        kinds = [RepairKind.TOOLS] if blocks else []
        if update:
            opening = f"{TOOL_RESULT_OPENING}\n\n" if self._follows_tool_result(index) else ""
            blocks.append(build_text_block(opening + update))
            kinds.append(RepairKind.SYSTEM)
        directive = Directive(bytes(encode_message("system", blocks)), tuple(kinds), tools.beta, after_digest)
        sent = alignment.sent_turns[index]
        alignment.sent_turns[index] = replace(sent, directives=(*sent.directives, directive))
        return index if len(blocks) > _MAX_BLOCKS_WITHOUT_BREAKPOINT else None

    def _follows_tool_result(self, index: int) -> bool:
        """Return whether a directive after the turn at `index` would follow a tool result."""
        turns = self._alignment.client_turns
        turn = turns[index - 1] if index and turns[index].digested.role == "system" else turns[index]
        return any(block.kind.endswith("tool_result") for block in turn.digested.iter_blocks())

    def _build_messages(self, marker_index: int | None) -> list[Raw]:
        """Return all messages with the insertions in position, and collect the kinds and the betas of those."""
        messages = list(self._request.history.summarized)
        alignment = self._alignment
        for index, (turn, sent) in enumerate(zip(alignment.client_turns, alignment.sent_turns, strict=True)):
            messages += turn.messages
            if sent.notes:
                notes = map(build_text_block, sent.notes)
                messages[-1] = encode_message("user", [*list_raw_blocks(messages[-1]), *notes])
                self._kinds.add(RepairKind.USER_TEXT)
            for directive in sent.directives:
                self._kinds.update(directive.kinds)
                self._betas.add(directive.beta)
                if directive.after_digest:
                    _insert_after_block(messages, directive)
                else:
                    messages.append(Raw(directive.message))
            if index == marker_index:
                messages[-1] = self._copy_cache_breakpoint(turn, messages[-1])
        return messages

    def _copy_cache_breakpoint(self, turn: ClientTurn, directive: Raw) -> Raw:
        """Return `directive` with the breakpoint of `turn` at its end, so that the next request finds the cache."""
        ttls = [block.cache_ttl for block in turn.digested.iter_blocks() if block.cache_ttl]
        if not ttls or self._request.raw_body.count(b'"cache_control"') >= _MAX_CACHE_BREAKPOINTS:
            return directive
        *blocks, last_block = msgspec.json.decode(directive)["content"]
        marker = {"type": "ephemeral"} if ttls[-1] == "5m" else {"type": "ephemeral", "ttl": ttls[-1]}
        return encode_message("system", [*blocks, {**last_block, "cache_control": marker}])


def _apply_client_compaction(state: RepairState, request: ClientRequest) -> RepairState:
    """Return `state` without the turns that an on-demand compaction has summarized since it was recorded."""
    compaction = request.history.compaction
    if state.compaction_digest == (compaction.digested.digest if compaction else b""):
        return state
    if compaction and compaction.digested.status == "signed":
        first_id = request.thinking_ids[0]
        turns = request.history.turns
        client_index = next(index for index, turn in enumerate(turns) if first_id in turn.digested.thinking_ids)
        for index, turn in enumerate(state.turns[client_index:]):
            if first_id in turn.thinking_ids:
                # The compaction request may have had other insertions than the turns that it summarized.
                may_fail = state.may_fail or not all(turn.is_unchanged for turn in state.turns)
                return replace(state.remove_summarized_turns(index, compaction.digested.digest), may_fail=may_fail)
    raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)


def _has_open_server_call(reply: ClientTurn) -> bool:
    """Return whether a server tool call in `reply` has no result. The next user turn may then hold only results."""
    blocks = list(reply.digested.iter_blocks())
    answered_ids = {block.call_id for block in blocks if block.kind.endswith("_tool_result")}
    return any(block.kind.endswith("_tool_use") and block.call_id not in answered_ids for block in blocks)


def _insert_after_block(messages: list[Raw], directive: Directive) -> None:
    """Insert `directive` after its block in the last assistant messages, and split the message that has the block."""
    for index in reversed(range(len(messages))):
        for block in digest_raw_message(messages[index]).iter_blocks():
            if block.digest == directive.after_digest:
                content = list_raw_blocks(messages[index])
                before = encode_message("assistant", content[: block.index + 1])
                after = [encode_message("assistant", rest)] if (rest := content[block.index + 1 :]) else []
                messages[index : index + 1] = [before, Raw(directive.message), *after]
                return

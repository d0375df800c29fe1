"""Patches the requests that need an earlier recovery, and prepares the retry after a 400."""

from collections.abc import Set
from dataclasses import dataclass, field
from itertools import islice

from anthropic import APIRequest

from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.recorded import infer_cause_from_error, read_recorded_verdict
from thinkbind.binding.models import Model, Rules
from thinkbind.client.guard.analysis import GuardInterceptor
from thinkbind.client.guard.flows import SdkFlow, get_body
from thinkbind.client.guard.patches import RequestPatch
from thinkbind.client.guard.prediction import BlockId, InspectedRequest, compute_block_id, find_block_ids
from thinkbind.client.guard.registry import (
    RecoveryMode,
    RecoveryRegistry,
    Refusal,
    combine_modes,
    get_previous_message_id,
    iter_newest_block_ids,
)
from thinkbind.client.guard.reporting import GuardReporter, Recovery, find_caller
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import RejectedBlock, get_error_message
from thinkbind.protocol.routes import Route
from thinkbind.rewrite.recovery import ControlsUsage, plan_recovery


@dataclass
class RetryState:
    """The state of one SDK call, which sends at most three requests: as given, with "drop_block", and stripped."""

    original: APIRequest
    request: APIRequest  # the one to send next
    route: Route
    mode: RecoveryMode = RecoveryMode.NONE
    patch: RequestPatch = field(default_factory=RequestPatch)
    rejected_block: RejectedBlock | None = None  # set by the first recovery
    rejected_id: BlockId | None = None  # likewise, if the error's path identifies a block
    cause: str = "history_edited"  # replaced by what the binding error says, if this call gets one


class RetryHandler:
    """Recovers the requests that the API refuses, and those that it would refuse for the same reason. Thread-safe."""

    def __init__(self, rules: Rules, interceptor: GuardInterceptor, reporter: GuardReporter, capacity: int) -> None:
        self._rules = rules
        self._interceptor = interceptor
        self._reporter = reporter
        self._registry = RecoveryRegistry(capacity)

    def start_call(self, request: APIRequest, route: Route) -> RetryState:
        """Return the state of a new call. Its `request` is patched if it needs an earlier recovery."""
        state = RetryState(request, request, route)
        with self._reporter.suppress_faults("look up this conversation"):
            body = get_body(request)
            if (mode := self._registry.find_mode(body)) is None:
                return state
            state.mode = mode
            if get_previous_message_id(body):
                state.patch = RequestPatch(RecoveryMode.DROP_BLOCK in mode)  # a thread's `thinking` cannot change
            else:
                self._choose_patch(state)
            state.request = state.patch.patch_request(request, self._get_model(state))
        return state

    def record_reply(self, state: RetryState, reply: Json) -> None:
        """Propagate the call's mode to the requests that send `reply` back or continue its thread."""
        if not state.mode or "content" not in reply:
            return
        body = get_body(state.original)
        self._registry.add_reply(body, reply, state.mode)
        if body.get("thread"):
            thread_mode = state.mode if state.patch.sets_drop_block else state.mode & ~RecoveryMode.DROP_BLOCK
            self._registry.add_thread(str(reply.get("id")), thread_mode)

    def prepare_retry(self, state: RetryState, flow: SdkFlow, request_id: str | None) -> bool:
        """Set `state.request` to the retry for the 400 in `flow` and return True, or False if no retry can succeed."""
        assert flow.response
        model = self._get_model(state)
        plan = plan_recovery(flow.response.body, flow.body, model, _get_controls_usage(state), state.rejected_block)
        if plan.action not in ("drop_block", "strip"):
            return False
        assert plan.rejected_block
        state.rejected_block = plan.rejected_block
        state.mode |= RecoveryMode.DROP_BLOCK if plan.action == "drop_block" else RecoveryMode.STRIP
        if plan.disables_controls:
            state.mode |= RecoveryMode.CONTROLS_REFUSED
        else:
            state.cause = infer_cause_from_error(get_error_message(flow.response.body))
        stripped_ids: Set[BlockId] = set(map(compute_block_id, plan.signatures))
        if not get_previous_message_id(flow.body):
            with self._reporter.suppress_faults("record a refusal"):  # after a fault, the plan is followed as it is
                stripped_ids = self._record_refusal(state, flow, stripped_ids)
        state.patch = RequestPatch(plan.action == "drop_block", state.patch.stripped_ids | stripped_ids)
        state.request = state.patch.patch_request(state.original, model)

        path = f"messages.{plan.rejected_block.message}.content.{plan.rejected_block.block}"
        recovery = Recovery(plan.action, path, state.cause, find_caller(), request_id)
        self._reporter.report_recovery(recovery, len(stripped_ids))
        return True

    def _choose_patch(self, state: RetryState) -> None:
        """Set `state.patch` to the changes that the request needs, and add the modes of its refusals to `state.mode`.

        A block is stripped only if a 400 has caused that before, and it still fails.
        """
        inspected = self._inspect_request(state)
        refusals = self._registry.find_refusals(inspected.compute_context_keys())
        state.mode |= combine_modes(refusal.mode for refusal in refusals.values())
        if not state.mode:
            return
        stripped_ids = {block_id for refusal in refusals.values() for block_id in refusal.stripped_ids}
        prediction = self._interceptor.predict_failures(inspected, stripped_ids)
        if RecoveryMode.STRIP in state.mode:
            stripped_ids |= self._registry.filter_stripped(prediction.stale)
        may_fail = bool((prediction.possibly_stale_ids | refusals.keys()) - stripped_ids)
        uses_controls = RecoveryMode.DROP_BLOCK in state.mode and RecoveryMode.CONTROLS_REFUSED not in state.mode
        state.patch = RequestPatch(may_fail and uses_controls, stripped_ids)
        self._registry.add_blocks(islice(iter_newest_block_ids(get_body(state.original)["messages"]), 1))

    def _record_refusal(self, state: RetryState, flow: SdkFlow, planned_ids: Set[BlockId]) -> Set[BlockId]:
        """Store the refusal in `flow`, and return the blocks to strip: `planned_ids` without those known to pass."""
        state.rejected_id = _find_rejected_id(flow) or state.rejected_id
        inspected = self._inspect_request(state)
        context_keys = inspected.compute_context_keys()
        if not context_keys:
            return planned_ids
        stripped_ids, stale_ids = self._select_blocks_to_strip(state, inspected, planned_ids)
        # The last block's key covers every input of the check, so it is right whichever block was refused.
        context_key = context_keys.get(state.rejected_id or 0) or next(reversed(context_keys.values()))
        self._registry.add_refusal(context_key, Refusal(state.mode, tuple(stripped_ids - stale_ids)), stripped_ids)
        self._registry.add_blocks(context_keys)
        return stripped_ids

    def _select_blocks_to_strip(
        self, state: RetryState, inspected: InspectedRequest, planned_ids: Set[BlockId]
    ) -> tuple[Set[BlockId], Set[BlockId]]:
        """Return those of `planned_ids` that may fail, and the blocks that the ledger shows to be stale."""
        if not planned_ids:
            return set(), set()
        removed_ids = state.patch.stripped_ids
        prediction = self._interceptor.predict_failures(inspected, removed_ids)
        if state.rejected_id and state.rejected_id not in prediction.possibly_stale_ids:
            return planned_ids, set()  # the API sees an edit that the request does not show, such as a URL's bytes
        if untraced_ids := planned_ids & prediction.untraced:
            prediction = self._interceptor.predict_failures(inspected, removed_ids | untraced_ids)
        failing_ids = planned_ids & (prediction.possibly_stale_ids | untraced_ids | {state.rejected_id or 0})
        return failing_ids or planned_ids, prediction.stale

    def _inspect_request(self, state: RetryState) -> InspectedRequest:
        return self._interceptor.inspect_request(get_body(state.original), self._get_model(state))

    def _get_model(self, state: RetryState) -> Model:
        return self._rules.get_model(get_body(state.original)["model"], state.route.platform)


def _find_rejected_id(flow: SdkFlow) -> BlockId | None:
    """Return the block that the 400 in `flow` names, if its path leads to one."""
    assert flow.response
    verdict = read_recorded_verdict(Exchange.from_flow(flow).with_response(flow.response))
    if not (verdict and verdict.blocks):
        return None
    [(node, block)] = verdict.blocks.values()
    return find_block_ids(flow.body)[node.index, block.index]


def _get_controls_usage(state: RetryState) -> ControlsUsage:
    """Return whether the guard added `block_binding` to the request, or the API refused that field."""
    if get_body(state.request).get("thinking") != get_body(state.original).get("thinking"):
        return ControlsUsage.FOR_RECOVERY
    return ControlsUsage.UNSUPPORTED if RecoveryMode.CONTROLS_REFUSED in state.mode else ControlsUsage.NOT_ADDED

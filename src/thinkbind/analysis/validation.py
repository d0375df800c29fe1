"""Validates an exchange under the conditions that the API applied to it, as far as the traffic shows them."""

from collections.abc import Sequence
from itertools import groupby
from sys import intern

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.assumed_thinking import is_only_assumed, replaces_real_thinking
from thinkbind.analysis.bindings import UNSIGNED_BLOCK_IDS
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.recorded import RecordedVerdict
from thinkbind.analysis.report import INVALID_SIGNATURE, Effect, Failing
from thinkbind.analysis.results import Replay, Validation
from thinkbind.analysis.timeline import KEPT, get_block_state
from thinkbind.binding.history import MessageNode
from thinkbind.binding.models import Model, Rules
from thinkbind.binding.records import BindingLookup, LookupFailure
from thinkbind.binding.state import PREFIX_MISMATCH, Account, Mismatch, MismatchKind, ValidationContext, ValidationState
from thinkbind.binding.validator import BindingValidator, MismatchAction, choose_action, find_rejected_block
from thinkbind.protocol.body import THINKING_TYPES

_EFFECTS: dict[MismatchAction, Effect] = {
    MismatchAction.REFUSE: "refused",
    MismatchAction.DROP: "dropped",
    MismatchAction.ALLOW: "let_through",
}


class ValidatedExchange(Struct, frozen=True):
    """The local validation result for a request, and the API's recorded verdict."""

    state: ValidationState  # at the end of the request
    effect: Effect  # what the API does with a block that fails in it
    verdict: RecordedVerdict | None
    mismatches: Sequence[Mismatch]
    failing: Sequence[Failing]


class ExchangeValidator:
    """Runs the `BindingValidator` on exchanges, with bindings from the ledger or from `lookup_sealed_binding`."""

    def __init__(
        self, rules: Rules, ledger: Ledger, lookup_sealed_binding: BindingLookup | None, max_cache_bytes: int
    ) -> None:
        self.binding_validator = BindingValidator(
            rules, lookup_sealed_binding or ledger.lookup_binding, max_cache_bytes
        )
        self._rules = rules
        self._ledger = ledger
        self._uses_seals = lookup_sealed_binding is not None
        self._ledger_revision = ledger.revision

    def validate(self, exchange: Exchange, verdict: RecordedVerdict | None) -> ValidatedExchange:
        """Return the verdict on the request of `exchange`."""
        model = self.get_serving_model(exchange)
        action = _choose_action(exchange, model, verdict)
        context = self._build_context(exchange, model, action, verdict)
        state = self._validate_history(exchange.history, context)
        if action is MismatchAction.REFUSE and exchange.status == 200 and find_rejected_block(state.mismatches, action):
            state = self._validate_history(exchange.history, replace(context, enforced=False))  # the API accepted it
        is_account_unknown = action is MismatchAction.ALLOW and not exchange.account and exchange.status != 200
        effect = "refused_on_new_accounts" if is_account_unknown else _EFFECTS[action]
        mismatches = _list_certain_mismatches(state) if state.mismatches else []
        if mismatches and exchange.has_assumed_thinking and self._is_thinking_stripped(mismatches):
            mismatches = []
        failing = _merge_failing_blocks(mismatches, verdict) if mismatches or verdict else []
        return ValidatedExchange(state, effect, verdict, mismatches, failing)

    def validate_prefix(self, exchange: Exchange, history: MessageNode) -> ValidationState:
        """Return the state at the end of `history`, which is the start of the history of `exchange`."""
        model = self.get_serving_model(exchange)
        context = self._build_context(exchange, model, _choose_action(exchange, model, None), None)
        return self._validate_history(history, context)

    def get_serving_model(self, exchange: Exchange) -> Model:
        """Return the model that served the request. After a fallback or behind an alias, only the reply names it."""
        platform = exchange.route.platform
        if exchange.reply and exchange.reply.model not in ("", exchange.model):
            served = self._rules.get_model(exchange.reply.model, platform)
            if served.known or exchange.reply.message.fallback_index is not None:
                return served
        return self._rules.get_model(exchange.model, platform)

    def _is_thinking_stripped(self, mismatches: list[Mismatch]) -> bool:
        """Return whether the assumed blocks in `mismatches` stand for real thinking that the client removed."""
        issued_blocks = (self._ledger.get_block(mismatch.block.digest) for mismatch in mismatches)
        return all(is_only_assumed(mismatch.block) for mismatch in mismatches) and any(
            issued and replaces_real_thinking(issued.block) for issued in issued_blocks
        )

    def _validate_history(self, history: MessageNode, context: ValidationContext) -> ValidationState:
        if self._ledger_revision != self._ledger.revision:
            self._ledger_revision = self._ledger.revision
            self.binding_validator.clear_cache()
        return self.binding_validator.validate(history, context)

    def _build_context(
        self, exchange: Exchange, model: Model, action: MismatchAction, verdict: RecordedVerdict | None
    ) -> ValidationContext:
        known_stale_ids: frozenset[bytes] = frozenset()
        if verdict and verdict.effect == "dropped" and not self._uses_seals:
            paths = {failing.path for failing in verdict.failing if failing.reason == PREFIX_MISMATCH}
            blocks = (block for path, (_, block) in verdict.blocks.items() if path in paths)
            known_stale_ids = frozenset(
                block.digest for block in blocks if self._ledger.lookup_binding(block) is LookupFailure.UNSEEN
            )
        # The scope substitutes for an unknown account, so that no cached state is used for another tenant or file.
        account = exchange.account or (Account(self._ledger.scope) if self._ledger.scope else None)
        is_enforced = action is not MismatchAction.ALLOW
        return ValidationContext(
            model, account, is_enforced, exchange.system.digest, exchange.tools, exchange.url_digests, known_stale_ids
        )


def _choose_action(exchange: Exchange, model: Model, verdict: RecordedVerdict | None) -> MismatchAction:
    """Return what the API does with a failing block. For an unknown account, only the response shows that."""
    if exchange.account:
        is_legacy, is_batch = exchange.account.legacy, exchange.is_batch
    else:
        effect = verdict.effect if verdict else None
        is_legacy, is_batch = effect not in ("refused", "dropped"), effect == "dropped"
    return choose_action(model, exchange.mismatch_behavior, legacy_account=is_legacy, batch=is_batch)


def _list_certain_mismatches(state: ValidationState) -> list[Mismatch]:
    """Return the mismatches, except gaps after a block whose signature a logger has emptied."""
    return [
        mismatch
        for mismatch in state.mismatches
        if not (mismatch.kind is MismatchKind.GAP and mismatch.previous_thinking_id in UNSIGNED_BLOCK_IDS)
    ]


def summarize_validation(exchange: Exchange, replay: Replay, validated: ValidatedExchange) -> Validation:
    """Return what the ledger keeps of `validated`."""
    verdict = validated.verdict
    mismatches = validated.mismatches
    untraced_blocks = validated.state.untraced
    untraced_ids = {untraced.block.digest for untraced in untraced_blocks} if untraced_blocks else ()
    stale_ids = {mismatch.block.digest for mismatch in mismatches if mismatch.kind} if mismatches else ()
    sent_blocks = [
        (block.digest, block.digest not in untraced_ids, block.digest not in stale_ids)
        for reply in replay.new_replies
        for node in reply.nodes
        for block in node.message.blocks
        if block.kind in THINKING_TYPES
    ]
    if not (mismatches or verdict):
        return Validation(sent_blocks)
    return Validation(
        sent_blocks,
        validated.failing,
        verdict.failing if verdict else None,
        [mismatch.block.digest for mismatch in mismatches if mismatch.reason or not mismatch.reaches_model],
        _run_length_encode_block_states(exchange, mismatches) if mismatches else (),
    )


def _merge_failing_blocks(mismatches: list[Mismatch], verdict: RecordedVerdict | None) -> list[Failing]:
    """Return the failing blocks. `verdict` adds what only the API knows: the account, and untraced blocks."""
    reasons = {
        intern(mismatch.path): mismatch.reason or INVALID_SIGNATURE
        for mismatch in mismatches
        if mismatch.reason or mismatch.kind is MismatchKind.INVALID
    }
    if verdict and any(reasons.get(failing.path) != failing.reason for failing in verdict.failing):
        reasons.update((failing.path, failing.reason) for failing in verdict.failing)
        order = {path: index for index, path in enumerate(verdict.blocks)}
        reasons = dict(sorted(reasons.items(), key=lambda item: order.get(item[0], len(order))))
    return [Failing(path, reason) for path, reason in reasons.items()]


def _run_length_encode_block_states(exchange: Exchange, mismatches: Sequence[Mismatch]) -> tuple[tuple[str, int], ...]:
    states = {mismatch.block.digest: get_block_state(mismatch, exchange) for mismatch in mismatches}
    sequence = (states.get(block.digest, KEPT) for _, block in exchange.history.list_thinking_blocks())
    return tuple((state, len(list(run))) for state, run in groupby(sequence))

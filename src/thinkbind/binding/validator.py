"""The validator, and the enforcement of its result (docs/rules.md, "What a failure does")."""

from enum import Enum

from thinkbind.binding.fold_cache import FoldCache
from thinkbind.binding.history import MessageNode
from thinkbind.binding.models import Model, Rules
from thinkbind.binding.records import BindingLookup
from thinkbind.binding.state import FATAL_MISMATCHES, PREFIX_MISMATCH, Mismatch, ValidationContext, ValidationState
from thinkbind.protocol.body import Json


class MismatchAction(Enum):
    """What the API does with a block that fails the prefix check."""

    REFUSE = "refused"
    DROP = "dropped"
    ALLOW = "let through"


def choose_action(model: Model, behavior: object, *, legacy_account: bool, batch: bool = False) -> MismatchAction:
    """Return the action for failing blocks. `behavior` is the request's `prefix_mismatch_behavior`."""
    if model.prefix_check == "none":
        return MismatchAction.ALLOW
    if behavior is not None:
        return MismatchAction.DROP if behavior == "drop_block" else MismatchAction.REFUSE
    if legacy_account and model.prefix_check == "by_account":
        return MismatchAction.ALLOW
    return MismatchAction.DROP if batch else MismatchAction.REFUSE


class BindingValidator:
    """Validates the thinking blocks of requests against the bindings that `lookup` returns.

    It caches recent states. Call `clear_cache` when `lookup` changes its result for a block that it had a binding for.
    """

    def __init__(self, rules: Rules, lookup: BindingLookup, max_cache_bytes: int = 16 * 2**20) -> None:
        self.rules = rules
        self.lookup = lookup
        self._fold_cache = FoldCache[ValidationContext, ValidationState](max_cache_bytes)

    def validate(self, history: MessageNode, context: ValidationContext) -> ValidationState:
        """Return the state at the end of `history`. The caller may extend it with the blocks of the reply."""
        return self._fold_cache.fold(history, context, self.create_state)

    def create_state(self, context: ValidationContext) -> ValidationState:
        """Return the state before the first message."""
        return ValidationState.create(self.rules, self.lookup, context)

    def clear_cache(self) -> None:
        """Remove all cached states."""
        self._fold_cache.clear()


def find_rejected_block(mismatches: list[Mismatch], action: MismatchAction) -> Mismatch | None:
    """Return the first of `mismatches` that causes a 400 under `action`, or None."""
    for mismatch in mismatches:
        if mismatch.kind in FATAL_MISMATCHES or (
            action is MismatchAction.REFUSE and mismatch.reason == PREFIX_MISMATCH
        ):
            return mismatch
    return None


def build_input_transformations(mismatches: list[Mismatch]) -> list[Json]:
    """Return the `input_transformations` field of a reply for `mismatches`."""
    return [
        {
            "type": "thinking_mismatch_allowed" if mismatch.reaches_model else "thinking_dropped",
            "path": mismatch.path,
            "reason": mismatch.reason,
        }
        for mismatch in mismatches
        if mismatch.reason
    ]

"""Decides how a client recovers from the 400 for a thinking block that is bound to a different conversation.

The client resends the request once with `"drop_block"`. Where that value cannot be sent, it strips the thinking.
A block is identified by its signature, which does not change when its position does.

"The controls" are the `thinking.block_binding` field and its beta.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

from thinkbind.binding.models import Model
from thinkbind.protocol import errors
from thinkbind.protocol.betas import BINDING_CONTROLS
from thinkbind.protocol.body import Json
from thinkbind.rewrite.thinking import find_thinking_blocks

MismatchBehavior: TypeAlias = Literal["error", "drop_block"]

_CONTROLS_REFUSAL = re.compile(f"block_binding: Extra inputs are not permitted|{BINDING_CONTROLS}|invalid beta flag")
_BLOCK_PATH = re.compile(r"messages\.(\d{1,9})\.content\.(\d{1,9})")
_ANY_BLOCK = errors.RejectedBlock(
    0, 0, is_prefix_mismatch=True
)  # used if no path is known, so that all thinking is stripped


class Dropped(NamedTuple):
    """A thinking block that the model did not receive. `message` and `block` are indexes into the request as sent."""

    message: int
    block: int
    reason: str

    @property
    def path(self) -> str:
        """The block's position in the API's notation."""
        return f"messages.{self.message}.content.{self.block}"


class ControlsUsage(Enum):
    """Whether, and why, thinkbind added the controls to the request that was refused."""

    NOT_ADDED = auto()
    UNSUPPORTED = auto()  # not added, because the endpoint refused them earlier
    BY_DEFAULT = auto()  # added to every request, so this one may be valid without them
    FOR_RECOVERY = auto()  # added because a block is known to fail, so this request is invalid without them


class RecoveryPlan(NamedTuple):
    """What to do about one 400."""

    action: Literal["fail", "resend", "drop_block", "strip"]
    disables_controls: bool = False  # never send the controls again, whatever the action
    rejected_block: errors.RejectedBlock | None = None  # pass it to `plan_recovery` if the retry is refused too
    signatures: Sequence[str] = ()  # of the blocks to strip


def plan_recovery(
    error_body: object,
    request_body: Json,
    model: Model,
    controls: ControlsUsage,
    rejected_block: errors.RejectedBlock | None = None,
) -> RecoveryPlan:
    """Return what to do about the 400 with `error_body` that `request_body` received.

    `rejected_block` comes from the previous plan for the same call. A second binding error in one call is final.
    """
    added_controls = controls in (ControlsUsage.BY_DEFAULT, ControlsUsage.FOR_RECOVERY)
    disables_controls = added_controls and is_controls_refusal(error_body)
    if disables_controls and controls is ControlsUsage.BY_DEFAULT:
        return RecoveryPlan("resend", disables_controls, rejected_block)
    if disables_controls:
        rejected_block = rejected_block or _ANY_BLOCK  # None if the conversation has moved to another endpoint
    elif rejected_block or not (rejected_block := parse_binding_error(error_body)):
        return RecoveryPlan("fail")
    elif controls is not ControlsUsage.UNSUPPORTED:
        thinking = request_body.get("thinking")
        if build_thinking_config("drop_block", thinking, model) not in (None, thinking):
            return RecoveryPlan("drop_block", rejected_block=rejected_block)
    signatures = select_signatures_to_strip(request_body["messages"], rejected_block)
    return RecoveryPlan("strip" if signatures else "fail", disables_controls, rejected_block, signatures)


def parse_binding_error(error_body: object) -> errors.RejectedBlock | None:
    """Return the block that a 400 says is bound to a different conversation. An invalid signature gives None."""
    message = errors.get_error_message(error_body)
    if errors.BINDING_ERROR_TEXT not in message:
        return None
    return errors.parse_rejected_block(message) or _ANY_BLOCK


def is_controls_refusal(error_body: object) -> bool:
    """Return whether a 400 refuses the controls, as a gateway or a platform that does not support them does."""
    message = errors.get_error_message(error_body)
    return errors.BINDING_ERROR_TEXT not in message and bool(_CONTROLS_REFUSAL.search(message))


def build_thinking_config(behavior: MismatchBehavior, thinking: Json | None, model: Model) -> Json | None:
    """Return the `thinking` parameter with `behavior` set, or None if thinking is off and so cannot carry it."""
    thinking = thinking or ({"type": "adaptive"} if model.thinks_by_default else {})
    if thinking.get("type") not in ("adaptive", "enabled"):
        return None
    binding = {**(thinking.get("block_binding") or {}), "prefix_mismatch_behavior": behavior}
    return {**thinking, "block_binding": binding}


def select_signatures_to_strip(messages: Sequence[Json], rejected_block: errors.RejectedBlock) -> list[str]:
    """Return the signatures of `rejected_block` and of all later thinking blocks.

    The error's path counts merged messages. So if any messages merge, or no thinking block is at that path, every
    signature is returned.
    """
    signatures = find_thinking_blocks(messages)
    roles = [message["role"] for message in messages]
    has_merged_messages = "system" in roles or any(previous == role for previous, role in pairwise(roles))
    rejected_position = (rejected_block.message, rejected_block.block)
    start = rejected_position if rejected_position in signatures and not has_merged_messages else (0, 0)
    return [signature for position, signature in signatures.items() if position >= start]


def list_dropped_blocks(reply: Json) -> list[Dropped]:
    """Return the blocks that the `input_transformations` of `reply` report as dropped, for any reason."""
    return [
        Dropped(int(path[1]), int(path[2]), str(entry.get("reason")))
        for entry in reply.get("input_transformations") or ()
        if entry.get("type") == "thinking_dropped" and (path := _BLOCK_PATH.fullmatch(str(entry.get("path"))))
    ]

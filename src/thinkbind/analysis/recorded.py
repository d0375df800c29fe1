"""Reads the API's own verdict on a request, where the log holds it."""

import re
from typing import NamedTuple

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.report import INVALID_SIGNATURE, Effect, Failing
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.state import ACCOUNT_MISMATCH, MODEL_MISMATCH, PREFIX_MISMATCH
from thinkbind.protocol import errors
from thinkbind.protocol.body import Json

END_USER_MISMATCH = "end_user_binding_mismatch"
ACCOUNT_REASONS = (ACCOUNT_MISMATCH, END_USER_MISMATCH)
_KNOWN_REASONS = (PREFIX_MISMATCH, MODEL_MISMATCH, *ACCOUNT_REASONS)
_EFFECTS: dict[str, Effect] = {"thinking_dropped": "dropped", "thinking_mismatch_allowed": "let_through"}
_MODIFIED_RUN = "in the latest assistant message cannot be modified"
# Some gateways remove the backticks or the path.
_SIGNATURE_ERROR = re.compile(
    r"Invalid \W?(?:signature|data)\W? in \W?(?:redacted_)?thinking|each thinking block must contain thinking"
    r"|thinking\.(?:signature|thinking|data): "
)
# An error about a thinking block in `messages`, as opposed to one about the `thinking` parameter.
_THINKING_BLOCK_ERROR = re.compile(
    r"(?:messages|\*\*\*)\.[\w*.]{0,80}"
    r"(?:\.(?:(?:redacted_)?thinking|reasoningContent)\b|:.{0,200}`(?:redacted_)?thinking`)"
    r"|final block in an assistant message cannot be \W?thinking"
)
_CAUSES_BY_SENTENCE = {
    errors.PREDECESSOR_MISSING: Cause.PREDECESSOR_MISSING,
    errors.CONTENT_INSERTED: Cause.BLOCK_INSERTED,
    errors.CONTENT_MISSING: Cause.HISTORY_BLOCK_STRIPPED,
    errors.CONTENT_CHANGED.format("messages.0.{}"): Cause.FIRST_MESSAGE_REWRITTEN,
}


class RecordedVerdict(NamedTuple):
    """The blocks that the API reported as failing."""

    failing: list[Failing]  # with their paths as sent
    blocks: dict[str, tuple[MessageNode, Block]]  # by path; includes those that `failing` names
    effect: Effect | None  # of the prefix check, if any block failed it

    @property
    def is_refusal(self) -> bool:
        """Whether the verdict is a 400, which names only the first block that fails."""
        return self.effect == "refused"

    @property
    def paths(self) -> frozenset[str]:
        """The paths of the failing blocks."""
        return frozenset(failing.path for failing in self.failing)

    @property
    def block_ids(self) -> frozenset[bytes]:
        """The ids of the failing blocks."""
        return frozenset(self.blocks[path][1].digest for path in self.paths if path in self.blocks)


def read_recorded_verdict(exchange: Exchange) -> RecordedVerdict | None:
    """Return the verdict in the `input_transformations` or the error of `exchange`, if it has one."""
    if exchange.transformations is not None:
        return _read_transformations(exchange.transformations, exchange.history)
    if exchange.error and (rejected := errors.parse_rejected_block(exchange.error)):
        return _read_rejection(rejected, exchange.history)
    return None


def _read_transformations(transformations: list[Json], history: MessageNode) -> RecordedVerdict:
    entries = [
        entry
        for entry in transformations
        if str(entry.get("type")) in _EFFECTS and entry.get("reason") in _KNOWN_REASONS
    ]
    failing = [Failing(str(entry.get("path")), entry["reason"]) for entry in entries]
    thinking = history.list_thinking_blocks() if failing else []
    effects = (_EFFECTS[entry["type"]] for entry in entries if entry["reason"] == PREFIX_MISMATCH)
    blocks = {node.format_path(block): (node, block) for node, block in thinking}
    return RecordedVerdict(failing, blocks, next(effects, None))


def _read_rejection(rejected: errors.RejectedBlock, history: MessageNode) -> RecordedVerdict:
    error_path = f"messages.{rejected.message}.content.{rejected.block}"
    reason = PREFIX_MISMATCH if rejected.is_prefix_mismatch else INVALID_SIGNATURE
    thinking = history.list_thinking_blocks()
    for format_path in (MessageNode.format_merged_path, MessageNode.format_path):
        for node, block in thinking:
            if format_path(node, block) == error_path:
                path = node.format_path(block)
                return RecordedVerdict([Failing(path, reason)], {path: (node, block)}, "refused")
    return RecordedVerdict([Failing(error_path, reason)], {}, "refused")


def is_thinking_error(error: str) -> bool:
    """Return whether the text of a 400 refuses a request for one of its thinking blocks."""
    if _MODIFIED_RUN in error or errors.BINDING_ERROR_TEXT in error:
        return True
    return bool(_SIGNATURE_ERROR.search(error) or _THINKING_BLOCK_ERROR.search(error))


def infer_cause_from_error(error: str) -> Cause:
    """Return the most likely cause of an error about a thinking block."""
    if _MODIFIED_RUN in error:
        return Cause.THINKING_RUN_SPLIT
    if errors.BINDING_ERROR_TEXT not in error:
        return Cause.SIGNATURE_DAMAGED if _SIGNATURE_ERROR.search(error) else Cause.REQUEST_REFUSED
    for (system_differs, tools_differ, _), sentence in errors.SECTIONS_DIFFER.items():
        if sentence in error:
            return Cause.SYSTEM_RERENDERED if system_differs or not tools_differ else Cause.TOOL_SET_CHANGED
    causes = (cause for sentence, cause in _CAUSES_BY_SENTENCE.items() if sentence.partition("{}")[0] in error)
    return next(causes, Cause.HISTORY_EDITED)

"""Builds, signs and verifies compaction blocks."""

from thinkbind.binding import canonical
from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.records import CompactionBinding
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError
from thinkbind.sealing import SealedCompaction, Sealer
from thinkbind.server.messages.conversation_state import ConversationState

DEFAULT_INSTRUCTIONS = (
    "Summarise the conversation so far, so that the work can go on from the summary alone: the goal, what was "
    "decided and done, and what remains. Write only the summary, and call no tool."
)


def build_block(text: str, conversation: ConversationState) -> Json:
    """Return an unsigned compaction block with the summary `text` and the tool changes of `conversation`."""
    block: Json = {"type": "compaction", "content": text}
    if conversation.tool_changes and betas.INLINE_TOOLS in conversation.config.betas:
        block["tool_changes"] = list(conversation.tool_changes.values())
    return block


def sign_block(block: Json, binding: CompactionBinding, sealer: Sealer) -> Json:
    """Return a copy of `block` with a signature that holds `binding` and the digests of its visible fields."""
    digests = _compute_field_digests(canonical.canonicalize_block(block) or {})
    return {**block, "signature": sealer.seal("compaction", SealedCompaction(binding, *digests))}


def verify_block(node: MessageNode, block: Block, sealer: Sealer) -> None:
    """Raise `ApiError` if the signature of a resent compaction `block` is invalid or does not match its fields."""
    path = node.format_path(block)
    sealed = sealer.open_compaction(block.signature)
    if sealed is None:
        raise ApiError(f"{path}: Invalid `signature` in `compaction` block", code="compaction_signature_invalid")
    expected_digests = {"content": sealed.content_digest, "tool_changes": sealed.tool_changes_digest}
    actual_digests = _compute_field_digests(block.canonical_form or {})
    for (field, expected), actual in zip(expected_digests.items(), actual_digests, strict=True):
        if actual != expected:
            message = f"{path}: `compaction` block `{field}` does not match its `signature`"
            raise ApiError(message, code=f"compaction_{field}_mismatch")


def _compute_field_digests(canonical_form: Json) -> tuple[bytes, bytes]:
    """Return the digests of a compaction block's `content` and `tool_changes`."""
    content = canonical.encode_canonical_json(canonical_form.get("content"))
    tool_changes = canonical.encode_canonical_json(canonical_form.get("tool_changes") or None)
    return canonical.compute_digest(content), canonical.compute_digest(tool_changes)

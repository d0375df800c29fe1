"""The model's context: the blocks of a request that remain after dropping, clearing and compaction."""

from base64 import b64encode
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from thinkbind.backends.base import Transcript
from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.binding.history import ParsedRequest, Reference
from thinkbind.binding.state import Mismatch
from thinkbind.protocol.body import THINKING_TYPES, Json
from thinkbind.sealing import Sealer
from thinkbind.server.messages.context_editing import CLEARED_RESULT, CompactEdit, ContextBlock, ContextEdit
from thinkbind.server.messages.conversation_state import ConversationState

_DIRECTIVE_KINDS = ("effort", "tool_addition", "tool_removal")


class SourceContent(NamedTuple):
    """The content that a URL or a file id refers to."""

    media_type: str
    data: bytes


class ModelContext:
    """The blocks of a request that the model reads, and their token count.

    The count is computed without iterating over the history, unless a context edit needs the blocks.
    """

    __slots__ = (
        "_context_blocks",
        "_conversation",
        "_dropped_mismatches",
        "_request",
        "applied_edits",
        "token_count",
        "unedited_token_count",
    )

    def __init__(
        self,
        request: ParsedRequest,
        conversation: ConversationState,
        mismatches: list[Mismatch],
        edits: list[ContextEdit],
        source_tokens: int,
    ) -> None:
        self._request = request
        self._conversation = conversation
        self._dropped_mismatches = [mismatch for mismatch in mismatches if not mismatch.reaches_model]
        self._context_blocks: list[ContextBlock] | None = None
        self.applied_edits: list[Json] = []
        self.token_count = (
            request.system.token_count + conversation.tool_tokens + conversation.token_count + source_tokens
        )
        for mismatch in self._dropped_mismatches:
            self.token_count -= mismatch.block.token_count
        self.unedited_token_count = self.token_count
        for edit in edits:
            if not isinstance(edit, CompactEdit):
                self._context_blocks, applied_edit = edit.apply_edit(self.context_blocks, self.token_count)
                if applied_edit:
                    self.applied_edits.append(applied_edit)
                    self.token_count -= applied_edit["cleared_input_tokens"]

    @property
    def context_blocks(self) -> list[ContextBlock]:
        """The blocks that the model reads, in order. The list is built on first access."""
        if self._context_blocks is None:
            self._context_blocks = self._collect_context_blocks()
        return self._context_blocks

    def _collect_context_blocks(self) -> list[ContextBlock]:
        """Return the blocks from the last compaction block on, without dropped thinking and cleared system messages."""
        dropped_positions = {(mismatch.node, mismatch.block.index) for mismatch in self._dropped_mismatches}
        compaction_node, compaction_block = self._conversation.compaction or (None, None)
        context_blocks = []
        user_follows = False
        for node in self._request.history.iter_backward():
            message = node.message
            user_follows |= message.role == "user"
            if user_follows and message.clear_at == "next_user_message":
                continue
            for block in reversed(message.blocks):
                if not dropped_positions or (node, block.index) not in dropped_positions:
                    context_blocks.append(ContextBlock(node, block))
                if node is compaction_node and block is compaction_block:
                    return context_blocks[::-1]
        return context_blocks[::-1]

    def render_transcript(self, body: Json, sealer: Sealer, sources: Mapping[Reference, SourceContent]) -> Transcript:
        """Return the transcript for a backend. `body` is the whole decoded request body."""
        rendered = [
            (context_block.node.message.role if context_block.block.kind != "compaction" else "user", block)
            for context_block in self.context_blocks
            if context_block.block.kind not in _DIRECTIVE_KINDS
            and (block := _render_block(context_block, body["messages"], sealer, sources))
        ]
        messages = [
            {"role": role, "content": [block for _, block in group]}
            for role, group in groupby(rendered, key=lambda pair: pair[0])
        ]
        system = convert_to_blocks(body.get("system"))
        return Transcript([system[block.index] for block in self._request.system.blocks], messages)


def _render_block(
    context_block: ContextBlock, messages: list[Json], sealer: Sealer, sources: Mapping[Reference, SourceContent]
) -> Json | None:
    """Return one block as the model reads it, or None for thinking whose signature does not open."""
    node, block, cleared = context_block
    if block.kind in THINKING_TYPES:
        sealed = sealer.open_thinking(block.kind, block.signature)
        return {"type": "thinking", "thinking": sealed.reasoning} if sealed else None
    request_block: Json = convert_to_blocks(messages[node.index]["content"])[block.index]
    if block.kind == "compaction":
        return {"type": "text", "text": f"A summary of the conversation so far:\n\n{request_block['content']}"}
    if cleared:
        return (
            {**request_block, "content": CLEARED_RESULT}
            if block.kind == "tool_result"
            else {**request_block, "input": {}}
        )
    return _inline_sources(request_block, sources) if block.references else request_block


def _inline_sources(block: Json, sources: Mapping[Reference, SourceContent]) -> Json:
    """Return `block` with its URL and file sources replaced by base64 sources, recursively."""

    def inline_content(content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [_inline_sources(inner, sources) if isinstance(inner, dict) else inner for inner in content]

    source = block.get("source")
    if not isinstance(source, dict):
        return {**block, "content": inline_content(block["content"])} if "content" in block else block
    resolved = sources.get(Reference("url", str(source.get("url")))) or sources.get(
        Reference("file", str(source.get("file_id")))
    )
    if not resolved:
        return {**block, "source": _inline_sources(source, sources)}
    return {
        **block,
        "source": {"type": "base64", "media_type": resolved.media_type, "data": b64encode(resolved.data).decode()},
    }

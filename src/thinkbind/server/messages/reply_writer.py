"""Builds a reply from a backend's deltas: its content blocks, their signatures and its stream events."""

import msgspec

from thinkbind.backends.base import BlockDelta
from thinkbind.binding import canonical
from thinkbind.binding.digests import compute_thinking_id, digest_message
from thinkbind.binding.state import ValidationState
from thinkbind.protocol.body import THINKING_TYPES, Json
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.sealing import SealedThinking, Sealer

_DELTA_FIELDS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_EMPTY_BLOCKS = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}
_decode_arguments = msgspec.json.Decoder(Json).decode


class ReplyWriter:
    """Accumulates the blocks of a reply in `content` and, if `streaming`, their stream events in `events`."""

    def __init__(self, sealer: Sealer, state: ValidationState, streaming: bool) -> None:
        self.content: list[Json] = []
        self.events: list[Json] = []  # stream events that have not been sent yet
        self._sealer = sealer
        self._streaming = streaming
        self._state = state
        # Blocks are added to `_state` lazily, when a later thinking block is sealed.
        self._last_sealed: tuple[str, str] | None = None  # the type and the signature
        self._pending_blocks: list[Json] = []  # the blocks after `_last_sealed`
        self._first_delta: BlockDelta | None = None  # of the open block; None if no block is open
        self._later_deltas: list[BlockDelta] = []

    def write_deltas(self, deltas: list[BlockDelta]) -> None:
        """Append `deltas` to the reply. A delta with `starts_block` closes the open block first.

        A thinking block thus stays open until the type of the next block is known, which its signature depends on.
        """
        for delta in deltas:
            is_empty_text = delta.kind == "text" and not delta.text
            if self._first_delta and (delta.starts_block or delta.kind != self._first_delta.kind):
                if is_empty_text and self._first_delta.kind in THINKING_TYPES:
                    continue
                self.close_block(ends_run=delta.kind not in THINKING_TYPES)
            if self._first_delta:
                self._later_deltas.append(delta)
            elif not is_empty_text:
                self._first_delta = delta
            else:
                continue  # the API would reject an empty text block when the client resends it
            if self._streaming and delta.kind in _DELTA_FIELDS:
                self._emit_delta(delta)

    def close_block(self, is_truncated: bool = False, ends_run: bool = True) -> None:
        """Append the open block to `content`, and seal it if it is thinking. `ends_run` is false if thinking follows.

        Raises `ApiError` for tool arguments that are not a JSON object, unless `is_truncated` is set.
        """
        if not (merged := self._first_delta):
            return
        if self._later_deltas:
            deltas = [merged, *self._later_deltas]
            self._later_deltas = []
            merged.text = "".join([delta.text for delta in deltas])
            merged.reasoning = "".join([delta.reasoning for delta in deltas])
        if merged.kind == "thinking":
            block = {"type": "thinking", "thinking": merged.text, "signature": self._seal_thinking(merged, ends_run)}
        elif merged.kind == "redacted_thinking":
            block = {"type": "redacted_thinking", "data": self._seal_thinking(merged, ends_run)}
        else:
            block = (
                {"type": "text", "text": merged.text}
                if merged.kind == "text"
                else _build_tool_use(merged, is_truncated)
            )
            self._pending_blocks.append(block)
        if self._streaming:
            self._emit_block_end(block)
        self.content.append(block)
        self._first_delta = None

    def insert_block(self, block: Json, state: ValidationState) -> None:
        """Append a compaction or fallback block, and bind later thinking blocks to `state`."""
        self.close_block()
        if self._streaming:
            is_threshold_compaction = block["type"] == "compaction" and "signature" not in block
            self._emit_event(
                "content_block_start", "content_block", {**block, "content": None} if is_threshold_compaction else block
            )
            if is_threshold_compaction:
                self._emit_event(
                    "content_block_delta", "delta", {"type": "compaction_delta", "content": block["content"]}
                )
            self._emit_block_end(block)
        self.content.append(block)
        # The new state includes the compaction block, if there is one, and no other block of this reply.
        self._state = state
        self._last_sealed = None
        self._pending_blocks = [written for written in self.content if written["type"] != "compaction"]

    def _seal_thinking(self, delta: BlockDelta, ends_run: bool) -> str:
        """Return the signature that binds the thinking block `delta` to everything before it."""
        state = self._state
        after_fallback = False
        if self._last_sealed:
            state.accept_thinking(compute_thinking_id(*self._last_sealed))
        if self._pending_blocks:
            # Round-trip through JSON, so that the digests equal those of the blocks that the client resends.
            decoded_blocks = canonical.decode_canonical_json(msgspec.json.encode(self._pending_blocks))
            self._pending_blocks = []
            for block in digest_message({"role": "assistant", "content": decoded_blocks}, "reply").blocks:
                state.add_reply_block(block)
            after_fallback = decoded_blocks[-1]["type"] == "fallback"
        starts_run = not self.content or self.content[-1]["type"] not in THINKING_TYPES
        binding = state.build_thinking_binding(after_fallback, starts_run, ends_run)
        signature = self._sealer.seal(delta.kind, SealedThinking(binding, delta.reasoning))
        self._last_sealed = delta.kind, signature
        return signature

    def _emit_delta(self, delta: BlockDelta) -> None:
        if delta is self._first_delta:
            self._emit_event(
                "content_block_start", "content_block", _EMPTY_BLOCKS.get(delta.kind) or _build_empty_tool_use(delta)
            )
        if delta is self._first_delta or delta.text:
            kind, field = _DELTA_FIELDS[delta.kind]
            self._emit_event("content_block_delta", "delta", {"type": kind, field: delta.text})

    def _emit_block_end(self, block: Json) -> None:
        if block["type"] == "thinking":
            self._emit_event(
                "content_block_delta", "delta", {"type": "signature_delta", "signature": block["signature"]}
            )
        elif block["type"] == "redacted_thinking":
            self._emit_event("content_block_start", "content_block", block)
        self.events.append({"type": "content_block_stop", "index": len(self.content)})

    def _emit_event(self, kind: str, field: str, value: Json) -> None:
        self.events.append({"type": kind, "index": len(self.content), field: value})


def _build_empty_tool_use(first: BlockDelta) -> Json:
    """Return a `tool_use` block with an empty input, and assign `first.call_id` if the backend set none."""
    first.call_id = first.call_id or generate_id("toolu")
    return {"type": "tool_use", "id": first.call_id, "name": first.tool_name, "input": {}, "caller": {"type": "direct"}}


def _build_tool_use(merged: BlockDelta, is_truncated: bool) -> Json:
    block = _build_empty_tool_use(merged)
    try:
        block["input"] = _decode_arguments(merged.text.strip() or "{}")
    except (msgspec.DecodeError, RecursionError):
        if not is_truncated:
            raise ApiError(f"The model wrote malformed arguments for the tool `{merged.tool_name}`", 500) from None
    return block

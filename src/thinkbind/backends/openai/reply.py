"""Parses the chunks of a chat completion into the deltas of a reply."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from thinkbind.backends.base import BlockDelta, BlockKind, GenerationResult, StopInfo
from thinkbind.backends.openai import errors
from thinkbind.backends.openai.config import ModelConfig
from thinkbind.backends.openai.escaping import unescape_arguments
from thinkbind.backends.openai.reasoning import ReasoningSplitter
from thinkbind.backends.openai.scanner import MarkerScanner
from thinkbind.protocol.body import DECODE_ERRORS, Json


class _FunctionDelta(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class _ToolCallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _MessageDelta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class _CompletionChoice(Struct, gc=False):
    delta: _MessageDelta | None = None
    message: _MessageDelta | None = None  # replaces `delta` in a non-streaming response
    finish_reason: str | None = None


class _CompletionUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _CompletionChunk(Struct, gc=False):
    choices: list[_CompletionChoice] | None = None
    usage: _CompletionUsage | None = None
    error: Any = None


class _ToolCallBuffer(Struct, gc=False):
    id: str | None
    name: str = ""
    arguments: list[str] = []


class ReplyConstraints(Struct, kw_only=True):
    """What the request requires of the reply. The parser enforces it, because servers ignore unsupported options."""

    max_tokens: int
    tools: Collection[str] = ()
    requires_tool_call: bool = False
    single_tool_call: bool = False
    requires_json: bool = False
    stop_sequences: Sequence[str] = ()
    thinking_enabled: bool = True
    shows_reasoning: bool = False


_decode_chunk = msgspec.json.Decoder(_CompletionChunk).decode
_STOP_REASONS = {
    "stop": "end_turn",
    "eos_token": "end_turn",
    "tool_calls": "end_turn",  # becomes "tool_use" only if tool calls were received
    "length": "max_tokens",
    "repetition": "end_turn",  # vLLM stops a model that repeats itself
    "content_filter": "refusal",
}


class CompletionParser:
    """Incrementally converts the events of one chat completion to `BlockDelta`s."""

    def __init__(self, config: ModelConfig, constraints: ReplyConstraints) -> None:
        self._config = config
        self._constraints = constraints
        self._splitter = ReasoningSplitter(
            self._add_reasoning,
            self._add_answer_text,
            starts_in_reasoning=config.think_tag != "model",
            is_json_answer=_is_json if constraints.requires_json else None,
        )
        self._stop_scanner = MarkerScanner(constraints.stop_sequences)
        self._pending_deltas: list[BlockDelta] = []
        self._open_block_kind: BlockKind | None = None
        self._text_block_parts: list[str] = []
        self._calls: list[_ToolCallBuffer] = []
        self._calls_by_index: dict[int | None, _ToolCallBuffer] = {}
        self._chunk_count = 0  # estimates the output tokens if the server reports no usage
        self._usage = _CompletionUsage()
        self._finish_reason = ""
        self._is_refusal = False
        self._stop_sequence: str | None = None
        self.is_done = False  # if true, the caller should stop reading the stream

    def feed_events(self, events: list[bytes]) -> list[BlockDelta]:
        """Parse the event payloads `events`, and return the deltas that are ready. Raises `ApiError`."""
        for data in events:
            self.is_done |= data == b"[DONE]"
            if not self.is_done:
                self._parse_event(data)
                self.is_done = self._stop_sequence is not None
        deltas = self._pending_deltas
        self._pending_deltas = []
        return deltas

    def finish_reply(self) -> GenerationResult:
        """Return the remaining deltas and the stop info. Raises `ApiError` if the reply is incomplete or invalid."""
        reason = "refusal" if self._is_refusal else _STOP_REASONS.get(self._finish_reason, "")
        if self._stop_sequence is None:
            if not reason:
                raise errors.report_failure(self._config, errors.INCOMPLETE_REPLY_MESSAGE)
            self._splitter.finish_stream()
            self._append_text_delta(self._stop_scanner.flush_buffer())
        if self._stop_sequence is not None:
            reason = "stop_sequence"
        elif reason != "refusal":
            reason = self._finalize_tool_calls(reason)
        output_tokens = self._usage.completion_tokens or self._chunk_count
        return self._pending_deltas, StopInfo(
            reason, output_tokens, self._usage.prompt_tokens or None, self._stop_sequence
        )

    def _parse_event(self, data: bytes) -> None:
        try:
            chunk = _decode_chunk(data)
        except DECODE_ERRORS:
            raise errors.report_failure(self._config, "sent an event that is not a chat completion chunk") from None
        if chunk.error:
            code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
            raise errors.translate_error_response(self._config, code if isinstance(code, int) else 500, data)
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return
        self._finish_reason = chunk.choices[0].finish_reason or self._finish_reason
        if delta := chunk.choices[0].delta or chunk.choices[0].message:
            reasoning = delta.reasoning_content or delta.reasoning
            self._chunk_count += bool(reasoning or delta.content or delta.tool_calls)
            self._is_refusal |= bool(delta.refusal)
            if reasoning:
                self._splitter.feed_reasoning(reasoning)
            if delta.content:
                self._splitter.feed_content(delta.content)
            for call in delta.tool_calls or ():
                self._merge_tool_call_delta(call)

    def _add_reasoning(self, text: str) -> None:
        starts_block = self._open_block_kind != "thinking"
        if self._stop_sequence is None and (text := text.lstrip() if starts_block else text):
            self._append_text_delta(self._stop_scanner.flush_buffer())
            self._pending_deltas.append(
                BlockDelta("thinking", text if self._constraints.shows_reasoning else "", text, starts_block)
            )
            self._open_block_kind = "thinking"

    def _add_answer_text(self, text: str) -> None:
        """Add `text` to the answer, up to any stop sequence.

        Stop sequences are matched here. The model server would also match them against the reasoning, which would let
        a client probe its content.
        """
        if self._open_block_kind != "text":
            text = text.lstrip()
        if text and self._stop_sequence is None:
            if self._open_block_kind != "text":
                self._open_block_kind = "text"
                self._text_block_parts = []
            text, self._stop_sequence, _ = self._stop_scanner.feed_text(text)
            self._append_text_delta(text)

    def _append_text_delta(self, text: str) -> None:
        if text:
            self._pending_deltas.append(BlockDelta("text", text, starts_block=not self._text_block_parts))
            self._text_block_parts.append(text)

    def _merge_tool_call_delta(self, delta: _ToolCallDelta) -> None:
        """Merge `delta` into its tool call, or start a new call.

        Depending on the server, calls may interleave, lack an id, lack an index, or all have the same index.
        """
        function = delta.function or _FunctionDelta()
        call = self._calls_by_index.get(delta.index)
        if delta.id and call and call.id and call.id != delta.id:
            call = next((known_call for known_call in self._calls if known_call.id == delta.id), None)
        elif call and function.name and call.name and not delta.id and _is_json("".join(call.arguments)):
            call = None if function.arguments or function.name != call.name or delta.index is None else call
        if call is None:
            self._calls.append(call := _ToolCallBuffer(delta.id))
        self._calls_by_index[delta.index] = call
        if function.name and function.name != call.name:
            call.name += function.name
        if isinstance(function.arguments, dict):
            call.arguments.append(msgspec.json.encode(function.arguments).decode())
        elif function.arguments:
            call.arguments.append(function.arguments)

    def _finalize_tool_calls(self, reason: str) -> str:
        """Append the tool calls, check the constraints, and return the final stop reason.

        Calls are buffered until the end because their chunks may interleave, and a closed block cannot be reopened.
        """
        constraints = self._constraints
        # A loop that was stopped leaves a tool call or a JSON answer incomplete, as `max_tokens` does.
        is_truncated = self._finish_reason == "repetition" and bool(
            self._calls or constraints.requires_tool_call or constraints.requires_json
        )
        is_end_turn = reason == "end_turn" and not is_truncated
        calls = self._calls[:1] if constraints.single_tool_call else self._calls
        for call in calls:
            if call.name in constraints.tools:
                arguments = unescape_arguments("".join(call.arguments), self._config.special_text)
                self._pending_deltas.append(BlockDelta("tool_use", arguments, tool_name=call.name))
            elif is_end_turn:
                raise errors.report_failure(self._config, "called a tool that is not available")
        if is_truncated:
            return "max_tokens"
        if not is_end_turn:
            is_context_full = not calls and 0 < (self._usage.completion_tokens or 0) < constraints.max_tokens
            return "model_context_window_exceeded" if is_context_full else reason
        if calls:
            return "tool_use"
        if constraints.requires_tool_call:
            raise errors.report_failure(self._config, "ignored `tool_choice`", 400)
        if constraints.requires_json and not _is_json("".join(self._text_block_parts)):
            raise errors.report_failure(self._config, "ignored `output_config.format`", 400)
        return reason


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except DECODE_ERRORS:
        return False
    return True

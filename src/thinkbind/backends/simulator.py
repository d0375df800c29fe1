"""The simulator: a deterministic backend whose replies expose clients that do not resend them unchanged.

A turn consists of zero or more *rounds* (replies with tool calls) and a *closing reply*.
"""

import zlib
from collections import Counter, deque
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

import msgspec
from msgspec import Struct

from thinkbind.backends.arguments import find_path_arguments, generate_example
from thinkbind.backends.base import BlockDelta, EmitDeltas, GenerationRequest, GenerationResult, StopInfo
from thinkbind.backends.faults import Fault, build_fault_error
from thinkbind.backends.rounds import RoundCounter, TurnPosition, generate_call_id
from thinkbind.backends.script import ScriptedBlock, ScriptedReply, build_fault_reply
from thinkbind.backends.shapes import (
    CLOSING_SHAPES,
    TOOL_SHAPES,
    allows_parallel_calls,
    build_round_blocks,
    parse_shape,
)
from thinkbind.binding.digests import estimate_tokens
from thinkbind.protocol.body import THINKING_TYPES, Json, RequestBody

_CALL_COUNT_BY_SHAPE = [shape.count("tool_use") for shape in TOOL_SHAPES]
_CLOSING_REPLIES = [ScriptedReply(list(parse_shape(shape)[0])) for shape in CLOSING_SHAPES]
_LATER_TURN_ROUND_COUNT = 2
_REASONING_REPEATS_BY_EFFORT = {"low": 1, "medium": 2, None: 3, "high": 3, "xhigh": 4, "max": 5}
_PADDING_LINE = "Line {} of a long simulated reply, which fills the context window with ordinary words.\n"

# Returns the reply to a request, given the number of completed rounds in its turn.
ReplyPlanner: TypeAlias = Callable[[GenerationRequest, int], ScriptedReply]


class SimulatorOptions(Struct, kw_only=True):
    """Configures which tools the simulator calls and which replies it returns."""

    allowed_tools: tuple[str, ...] = ()  # glob patterns for the names of tools that may be called
    arguments: dict[str, list[Json]] = {}  # further allowed tools, each with fixed arguments to cycle through
    finish: tuple[str, Json] | None = None  # the name and arguments of the tool call that ends a turn
    rounds: int | None = None  # tool rounds per turn
    script: deque[ScriptedReply] = msgspec.field(default_factory=deque)
    inflate_at: int | None = None  # the 1-based number of the reply that reports a full context window
    faults: list[tuple[Fault, range]] = []  # each with the 1-based numbers of the requests that get it
    seed: int = 0
    sample_path: Path | None = None  # of a file in the working directory, for tools that read files
    # Set when the client executes tool calls. The allowlist then also restricts the header, `tool_choice` and `script`.
    requires_allowlist: bool = False


class Simulator:
    """Generates replies from the conversation's progress and a seed, without interpreting the messages."""

    is_remote = False

    def __init__(self, options: SimulatorOptions | None = None) -> None:
        self.options = options or SimulatorOptions()
        self.planner: ReplyPlanner | None = None  # if set, replaces the built-in shapes
        self.request_count = 0
        self.reply_count = 0
        self.called_tools: Counter[str] = Counter()
        self.withheld_tools: set[str] = set()  # requested, but not in the allowlist
        self.is_tool_allowed = lru_cache(maxsize=4096)(self._matches_allowlist)
        self._round_counter = RoundCounter(remembers_calls=self.options.requires_allowlist)

    async def generate_reply(self, request: GenerationRequest, emit: EmitDeltas) -> GenerationResult:
        """Return all deltas of the next reply or compaction summary, and the stop info. Raises an injected fault."""
        progress = request.progress
        salt = zlib.crc32(b"%d %d" % (self.options.seed, progress.round_count), progress.text_checksum)
        if request.summary_instructions is not None:
            text = f"Summary {salt:08x} of {progress.turn_count} turns. 要約です。"
            return [BlockDelta("text", text)], StopInfo("end_turn", estimate_tokens(len(text)))
        self.request_count += not request.is_fallback
        position = self._round_counter.find_position(request)
        reply = self._plan_reply(request, position)
        if reply.fault and not reply.fault.is_stop_reason:
            is_streamed = bool(request.body.stream)
            if is_streamed and reply.fault.interrupts_stream:
                await emit(_split_deltas(self._render_blocks(reply, request, salt, position.round_count))[:-1])
            raise build_fault_error(reply.fault, request.token_count, request.model.context_window, is_streamed)
        self.reply_count += 1
        deltas = self._render_blocks(reply, request, salt, position.round_count)
        deltas, stop = _truncate_reply(deltas, request.body, reply.fault.value if reply.fault else reply.stop_reason)
        self._round_counter.record_reply(request, [delta.call_id for delta in deltas if delta.call_id])
        if reply.padding_bytes and not _get_output_format(request):
            stop.output_tokens += _pad_text(deltas, reply.padding_bytes)
        is_inflated = self.reply_count == self.options.inflate_at
        stop.input_tokens = request.model.context_window if is_inflated else reply.input_tokens
        return _split_deltas(deltas) if request.body.stream else deltas, stop

    async def close(self) -> None:
        """Do nothing: the simulator holds no resources."""

    def _matches_allowlist(self, name: str) -> bool:
        return name in self.options.arguments or any(fnmatchcase(name, glob) for glob in self.options.allowed_tools)

    def _plan_reply(self, request: GenerationRequest, position: TurnPosition) -> ScriptedReply:
        """Return the next reply from the faults, else the header, the script, the planner or the built-in shapes."""
        script = self.options.script
        active_tools = list_active_tools(request)
        round_count = position.round_count
        for fault, request_numbers in self.options.faults:
            if self.request_count in request_numbers and not request.is_fallback:
                return build_fault_reply(fault)
        if request.shape:
            blocks, is_refusal = parse_shape("thinking,text" if request.is_fallback else request.shape)
            return ScriptedReply(
                self._assign_tools(blocks, active_tools[:1], round_count), "refusal" if is_refusal else None
            )
        if script and (active_tools or script[0].without_tools):
            return script.popleft()
        if self.planner:
            return self.planner(request, round_count)
        return self._plan_built_in_reply(request, active_tools, *position)

    def _plan_built_in_reply(
        self, request: GenerationRequest, active_tools: list[str], round_count: int, is_finish_pending: bool
    ) -> ScriptedReply:
        if not active_tools:
            return _select_closing_reply(request)
        choice = request.body.tool_choice
        is_forced = bool(choice and choice.forced)
        allowed = [name for name in active_tools if self.can_call_in_round(request, name)]
        round_limit = self._get_round_limit(request) if allowed else 0
        finish = self.options.finish
        if (
            finish
            and finish[0] in active_tools
            and (round_count == round_limit or (round_count > round_limit and (is_forced or is_finish_pending)))
        ):
            return ScriptedReply(
                [ScriptedBlock("thinking"), ScriptedBlock("tool_use", name=finish[0], input=finish[1])]
            )
        if round_count >= round_limit and not is_forced:
            return _select_closing_reply(request)

        shape_index = (
            round_count + _LATER_TURN_ROUND_COUNT * max(request.progress.turn_count - 1, 0) + self.options.seed
        )
        blocks = build_round_blocks(TOOL_SHAPES[shape_index % len(TOOL_SHAPES)], choice)
        call_count = _count_calls_before(shape_index) if allows_parallel_calls(choice) else shape_index
        return ScriptedReply(self._assign_tools(blocks, allowed or active_tools, call_count))

    def _assign_tools(
        self, blocks: tuple[ScriptedBlock, ...], names: list[str], call_count: int
    ) -> list[ScriptedBlock]:
        """Return `blocks` with the tools in `names` and their fixed arguments assigned round-robin to the calls.

        `call_count` is the number of earlier calls, which determines where the rotation starts.
        """
        assigned = list(blocks)
        for index, block in enumerate(blocks):
            if block.type == "tool_use" and names:
                cycle, tool_index = divmod(call_count, len(names))
                assigned[index] = ScriptedBlock(
                    "tool_use", name=names[tool_index], input=self._get_fixed_arguments(names[tool_index], cycle)
                )
                call_count += 1
        return assigned

    def _get_fixed_arguments(self, name: str, cycle: int) -> Json | None:
        fixed_arguments = self.options.arguments.get(name)
        return fixed_arguments[cycle % len(fixed_arguments)] if fixed_arguments else None

    def _get_round_limit(self, request: GenerationRequest) -> int:
        """Return the number of tool rounds for the current turn."""
        if self.options.rounds is not None:
            return self.options.rounds
        return len(TOOL_SHAPES) if request.progress.turn_count <= 1 else _LATER_TURN_ROUND_COUNT

    def can_call_in_round(self, request: GenerationRequest, name: str) -> bool:
        """Return whether the tool `name` may be called in an ordinary round, as opposed to the `finish` call."""
        options = self.options
        if name in options.arguments:
            return True
        if options.finish and name == options.finish[0] and name not in options.allowed_tools:
            return False  # a glob match on the `finish` tool would end the turn early
        # A tool without `input_schema` is a server tool, or has a built-in schema that only the real model knows.
        return self.is_tool_allowed(name) and "input_schema" in (request.tools[name].definition or ())

    def _is_finish_call(self, block: ScriptedBlock) -> bool:
        return (block.name, block.input) == self.options.finish

    def _authorize_call(self, block: ScriptedBlock) -> bool:
        """Return whether the call `block` may be made. If not, add its tool to `withheld_tools`."""
        if not self.options.requires_allowlist or self.is_tool_allowed(block.name) or self._is_finish_call(block):
            return True
        self.withheld_tools.add(block.name)
        return False

    def _render_blocks(
        self, reply: ScriptedReply, request: GenerationRequest, salt: int, round_count: int
    ) -> list[BlockDelta]:
        """Return one delta for each block of `reply`, generating any missing text, reasoning and arguments.

        A call that has no tool or is not allowed is omitted, or replaced by text if it is the last block.
        """
        deltas: list[BlockDelta] = []
        reasoning = "Simulated reasoning. " * _REASONING_REPEATS_BY_EFFORT.get(request.effort, 3)
        is_thinking_visible = request.display != "omitted" if reply.shows_thinking is None else reply.shows_thinking
        blocks = reply.blocks
        for block_index, block in enumerate(blocks):
            if block.type in THINKING_TYPES:
                if request.thinking_enabled:
                    has_text = is_thinking_visible and block.type == "thinking"
                    text = (block.thinking or "A simulated summary.") if has_text else ""
                    deltas.append(BlockDelta(block.type, text, block.thinking or reasoning))
            elif block.type == "text":
                deltas.append(BlockDelta("text", block.text or _generate_text(request, salt, block_index)))
            elif block.name and self._authorize_call(block):
                call_id = generate_call_id(round_count + 1, self._is_finish_call(block))
                arguments = msgspec.json.encode(self._build_arguments(block, request, salt + block_index, round_count))
                deltas.append(BlockDelta("tool_use", arguments.decode(), tool_name=block.name, call_id=call_id))
                self.called_tools[block.name] += 1
            elif block_index == len(blocks) - 1:
                deltas.append(BlockDelta("text", _generate_text(request, salt, block_index)))
        return deltas

    def _build_arguments(self, block: ScriptedBlock, request: GenerationRequest, salt: int, round_count: int) -> Json:
        """Return the scripted arguments of `block`, else its tool's fixed arguments, else generated ones."""
        explicit_arguments = self._get_fixed_arguments(block.name, round_count) if block.input is None else block.input
        if explicit_arguments is not None:
            return explicit_arguments
        tool = request.tools.get(block.name)
        schema = ((tool and tool.definition) or {}).get("input_schema")
        generated = generate_example(schema, salt)
        if not isinstance(generated, dict):
            return {}
        if self.options.sample_path:
            generated |= find_path_arguments(block.name, schema, generated, self.options.sample_path)
        return generated


def list_active_tools(request: GenerationRequest) -> list[str]:
    """Return the names of the tools that the `tool_choice` of `request` lets the model call."""
    choice = request.body.tool_choice
    if choice and choice.type in ("none", "tool"):
        return [name for name in request.tools if name == choice.name]
    return list(request.tools)


def _pad_text(deltas: list[BlockDelta], size_bytes: int) -> int:
    """Append about `size_bytes` of text to the first text in `deltas`, and return the number of added tokens."""
    lines = map(_PADDING_LINE.format, range(size_bytes // len(_PADDING_LINE)))
    padding = "".join(lines)[: size_bytes - 1] + "\n"
    for delta in deltas:
        if delta.kind == "text":
            delta.text += padding
            return estimate_tokens(len(padding))
    return 0


def _select_closing_reply(request: GenerationRequest) -> ScriptedReply:
    index = 0 if _get_output_format(request) else (request.progress.turn_count - 1) % len(_CLOSING_REPLIES)
    return _CLOSING_REPLIES[index]


def _count_calls_before(shape_index: int) -> int:
    """Return the number of tool calls in the first `shape_index` shapes, cycling through `TOOL_SHAPES`."""
    cycle_count, offset = divmod(shape_index, len(TOOL_SHAPES))
    return cycle_count * sum(_CALL_COUNT_BY_SHAPE) + sum(_CALL_COUNT_BY_SHAPE[:offset])


def _get_output_format(request: GenerationRequest) -> Json | None:
    config = request.body.output_config
    return config.format if config else None


def _generate_text(request: GenerationRequest, salt: int, block_index: int) -> str:
    if output_format := _get_output_format(request):
        return msgspec.json.encode(generate_example(output_format.get("schema"), salt)).decode()
    return f"Simulated reply {salt:08x}.{block_index}: naïve  café, 思考 ✓\n"


def _truncate_reply(deltas: list[BlockDelta], body: RequestBody, stop_reason: str | None) -> GenerationResult:
    """Return `deltas` truncated at `max_tokens` or at a stop sequence, and the resulting stop info."""
    max_tokens = body.max_tokens or 0
    used_tokens = 0
    default_reason = "end_turn"
    for index, delta in enumerate(deltas):
        sequence = body.stop_sequences and _truncate_at_stop_sequence(body.stop_sequences, delta)
        token_count = estimate_tokens(len(delta.reasoning or delta.text))
        if used_tokens + token_count > max_tokens:
            delta.text = delta.text[: len(delta.text) * (max_tokens - used_tokens) // token_count]
            keeps_delta = used_tokens < max_tokens and (
                delta.kind in THINKING_TYPES or (delta.kind == "text" and delta.text != "")
            )
            return deltas[: index + keeps_delta], StopInfo("max_tokens", max_tokens)
        used_tokens += token_count
        if sequence:
            return deltas[: index + bool(delta.text)], StopInfo("stop_sequence", used_tokens, stop_sequence=sequence)
        if delta.call_id:
            default_reason = "tool_use"
    # Ignore a scripted "tool_use" stop reason, because the scripted calls may have been withheld.
    return deltas, StopInfo(stop_reason if stop_reason and stop_reason != "tool_use" else default_reason, used_tokens)


def _truncate_at_stop_sequence(sequences: list[str], delta: BlockDelta) -> str | None:
    """Truncate a text `delta` at the earliest of `sequences`. Return that sequence, or None."""
    matched = None
    for sequence in sequences:
        if delta.kind == "text" and sequence and sequence in delta.text:
            delta.text = delta.text.partition(sequence)[0]
            matched = sequence
    return matched


def _split_deltas(deltas: list[BlockDelta]) -> list[BlockDelta]:
    """Split the text of each delta in two, to expose clients that keep only one delta per block."""
    fragments = []
    for delta in deltas:
        half = len(delta.text) // 2
        fragments.append(delta)
        if half:
            rest = delta.text[half:]
            delta.text = delta.text[:half]
            fragments.append(BlockDelta(delta.kind, rest, starts_block=False))
    return fragments

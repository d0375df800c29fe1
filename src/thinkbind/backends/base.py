"""The backend interface: a backend receives a `GenerationRequest` and produces `BlockDelta`s."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from thinkbind.binding.history import MessageNode, Tool
from thinkbind.binding.models import Model
from thinkbind.protocol.body import Json, RequestBody

BlockKind: TypeAlias = Literal["thinking", "redacted_thinking", "text", "tool_use"]


class Transcript(Struct):
    """The model's input, in the format of the Messages API.

    Dropped, cleared and compacted content is omitted. A `thinking` block holds its unsealed reasoning, never the text
    that the client sent. URL and file sources are resolved to base64. System messages hold only text.
    """

    system: list[Json]
    messages: list[Json]


class ConversationProgress(Protocol):
    """Summarizes the conversation so far, for a backend that does not read the transcript."""

    turn_count: int  # user turns so far
    round_count: int  # tool rounds in this turn
    last_call_id: str  # the id of the tool call that the last message answers, or empty
    text_checksum: int  # covers the texts so far, but not ids or signatures


class GenerationRequest(Struct):
    """The inputs that a backend needs to generate one reply or one compaction summary."""

    model: Model
    body: RequestBody  # for its sampling parameters, `max_tokens`, `tool_choice` and output format
    thinking_enabled: bool
    display: str  # "omitted" asks for no visible thinking text
    effort: str | None
    tools: Mapping[str, Tool]  # the tools that are active at the end of the history
    progress: ConversationProgress
    read_transcript: Callable[[], Awaitable[Transcript]]
    history: MessageNode
    raw_body: bytes  # in the Messages format, with the stored content of its thread
    token_count: int  # the server's estimate of the input
    shape: str | None = None  # the `thinkbind-shape` header
    is_fallback: bool = False
    summary_instructions: str | None = None  # if set, generate a compaction summary with these instructions


class BlockDelta(Struct, gc=False):
    """Starts a content block or, with `starts_block=False`, appends to the previous one."""

    kind: BlockKind
    text: str = ""  # visible to the client: text, visible thinking, or a tool's arguments as JSON
    reasoning: str = ""  # sealed into the signature
    starts_block: bool = True
    tool_name: str = ""
    call_id: str = ""


class StopInfo(Struct, gc=False):
    """The stop reason and token usage of a generation."""

    reason: str
    output_tokens: int
    input_tokens: int | None = None  # if set, replaces the server's estimate
    stop_sequence: str | None = None  # the stop sequence that matched


# Receives deltas before the reply is complete. An empty list is a keep-alive.
EmitDeltas: TypeAlias = Callable[[list[BlockDelta]], Awaitable[None]]
GenerationResult: TypeAlias = tuple[list[BlockDelta], StopInfo]


class Backend(Protocol):
    """Generates the content of replies for the server."""

    is_remote: bool  # if true, generation is slow and is cancelled when the client disconnects

    async def generate_reply(self, request: GenerationRequest, emit: EmitDeltas) -> GenerationResult:
        """Generate a reply, and return the deltas not passed to `emit` and the stop info. Raises `ApiError`."""

    async def close(self) -> None:
        """Release the backend's resources."""


async def collect_reply(
    generate_reply: Callable[[EmitDeltas], Awaitable[GenerationResult]], emit: EmitDeltas
) -> GenerationResult:
    """Run `generate_reply` to completion and return all its deltas. Only keep-alives are passed on to `emit`."""
    emitted_deltas: list[BlockDelta] = []

    async def buffer_deltas(deltas: list[BlockDelta]) -> None:
        emitted_deltas.extend(deltas)
        if not deltas:
            await emit(deltas)

    remaining_deltas, stop = await generate_reply(buffer_deltas)
    return emitted_deltas + remaining_deltas, stop

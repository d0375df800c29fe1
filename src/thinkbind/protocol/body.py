"""The body of a Messages request. Fields that can be large stay undecoded, and unknown fields are ignored."""

import gc
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from thinkbind.protocol.errors import ApiError

Json: TypeAlias = dict[str, Any]

MAX_REQUEST_BYTES = 128 * 2**20
MAX_MESSAGES = 100_000
MAX_NESTING = 128  # within one message, the system prompt or the tools; low enough for every Python's stack
THINKING_TYPES = frozenset({"thinking", "redacted_thinking"})
ABSENT = Raw(b"null")


class ToolChoice(Struct, gc=False):
    """The `tool_choice` field of a request."""

    type: str
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @property
    def forced(self) -> bool:
        """Whether the model must call a tool."""
        return self.type in ("any", "tool")


class OutputConfig(Struct):
    """The `output_config` field of a request."""

    effort: str | None = None
    format: Json | None = None


class ThreadParameter(Struct, gc=False):
    """The `thread` field of a request."""

    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class Compaction(Struct, gc=False):
    """The `compaction` field, which requests an on-demand compaction."""

    type: Literal["summarize"]
    instructions: str | None = None


class Fallback(Struct):
    """One entry of the `fallbacks` field: a model, and the parameters to override for it."""

    model: str
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    thinking: Json | None = None
    output_config: OutputConfig | None = None


class RequestBody(Struct, kw_only=True):
    """The top-level fields of a Messages request. `system` and `tools` are `ABSENT` if they were not sent."""

    model: Annotated[str, Meta(max_length=2048)] = ""
    messages: list[Raw] | None = None
    system: Raw = ABSENT
    tools: Raw = ABSENT
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    thinking: Json | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_control: Json | None = None
    context_management: Json | None = None
    compaction: Compaction | None = None
    fallbacks: Annotated[list[Fallback], Meta(max_length=3)] | Literal["default"] | None = None
    thread: ThreadParameter | None = None
    mcp_servers: Any = None
    container: Any = None
    resumption: Any = None
    fallback_credit_token: Any = None
    anthropic_beta: list[str] | None = None

    @property
    def mismatch_behavior(self) -> Any:
        """The unvalidated value of `thinking.block_binding.prefix_mismatch_behavior`, or None."""
        binding = self.thinking and self.thinking.get("block_binding")
        return binding.get("prefix_mismatch_behavior") if isinstance(binding, dict) else None


# The exceptions that decoding untrusted JSON can raise.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# The exceptions that code can raise when it traverses decoded JSON of an unexpected shape.
SHAPE_ERRORS = (LookupError, TypeError, AttributeError, ValueError, RecursionError, msgspec.MsgspecError)


def decode_json(data: bytes, shape: Any = Any) -> Any:
    """Decode the JSON `data` as the type `shape`, or raise `ApiError`.

    Bytes that were decoded as a `RequestBody` can still fail here, in a field that `RequestBody` ignores.
    """
    try:
        return msgspec.json.decode(data, type=shape)
    except DECODE_ERRORS as error:
        raise build_decode_error(error) from None


def check_nesting(*values: object) -> None:
    """Raise `RecursionError` if any of `values` is nested more than `MAX_NESTING` levels deep.

    The decoder raises the same exception, but at a depth that depends on the Python version.
    """
    level: Sequence[object] = values
    for _ in range(MAX_NESTING):
        level = gc.get_referents(*level)  # the items of every list and dict, without a Python loop
        if not level:
            return
    if any(isinstance(item, dict | list) for item in level):
        raise RecursionError


def build_decode_error(error: Exception, base_path: str = "") -> ApiError:
    """Convert one of `DECODE_ERRORS` to an `ApiError` that starts with the path, as the API's errors do.

    `base_path` is the path of the decoded value in the request.
    """
    if isinstance(error, RecursionError):
        return ApiError(
            f"{base_path or 'The request body'}: JSON is nested too deeply; the limit is {MAX_NESTING} levels"
        )
    if not isinstance(error, msgspec.ValidationError):
        return ApiError(f"{base_path or 'The request body'} is not valid JSON: {error}")
    description, _, location = str(error).partition(" - at `$")
    path = base_path + re.sub(r"\[(\d+)\]", r".\1", location.rstrip("`"))
    if missing := re.fullmatch("Object missing required field `(.*)`", description):
        path = f"{path}.{missing[1]}"
        description = "Field required"
    return ApiError(f"{path.lstrip('.') or 'The request body'}: {description}")

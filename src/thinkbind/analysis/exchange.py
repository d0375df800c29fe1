"""`Exchange`: one request and its response, reduced to digests, so that every line of a large log fits in memory."""

import re
import sys
from typing import Annotated

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis.packing import PackedHistory, unpack_history
from thinkbind.analysis.prompt_keys import NO_PROMPT_KEY, PromptKey, get_prompt_key
from thinkbind.analysis.reply_shapes import list_coverage_features
from thinkbind.binding import canonical
from thinkbind.binding.digests import digest_message, encode_reply
from thinkbind.binding.history import Message, MessageNode, SystemPrompt, Toolset
from thinkbind.binding.parser import TextStore
from thinkbind.binding.state import Account
from thinkbind.flow import Flow, FlowError, Response
from thinkbind.protocol import errors
from thinkbind.protocol.body import DECODE_ERRORS, Json, build_decode_error
from thinkbind.protocol.dialects import refine_route
from thinkbind.protocol.routes import Route

# Characters that no JSON encoder escapes, so that the sample can be searched for in another request's bytes.
_TEXT_SAMPLE = re.compile(r"[A-Za-z0-9 .,]{16,48}")
_TEXT_SAMPLE_SEARCH_LENGTH = 400
_USER_PROFILE_HEADER = b"anthropic-user-profile-id"

_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _ApiOutputDetails(Struct, gc=False):
    thinking_tokens: _TokenCount | None = None


class _ApiUsage(Struct, gc=False):
    input_tokens: _TokenCount | None = None
    output_tokens: _TokenCount | None = None
    cache_read_input_tokens: _TokenCount | None = None
    cache_creation_input_tokens: _TokenCount | None = None
    output_tokens_details: _ApiOutputDetails | None = None


class ReplyUsage(Struct, array_like=True, frozen=True, gc=False):
    """The token counts that a reply reports."""

    input_tokens: int  # including those read from and written to the prompt cache
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int | None  # None if the reply does not say
    thinking_tokens: int | None  # likewise


class Reply(Struct, array_like=True, frozen=True, gc=False):
    """The assistant message in a response."""

    message: Message
    id: str
    model: str
    shapes: tuple[str, ...]  # the coverage items that it has
    text_sample: bytes  # of its last block, if that is text; identifies a summary when a later request quotes it
    usage: ReplyUsage | None = None


class Exchange(Struct, frozen=True, gc=False):
    """A request and, once it is known, its response."""

    route: Route
    betas: frozenset[str]
    model: str
    system: SystemPrompt
    tools: Toolset
    stored_history: MessageNode | PackedHistory

    source: str = ""
    line: int | None = None
    tenant_id: str = ""
    request_id: str = ""
    timestamp: float | None = None  # in Unix seconds
    owner: str = ""
    limitations: frozenset[str] = frozenset()  # what the format of its log cannot show
    has_assumed_thinking: bool = False

    prompt_key: PromptKey = NO_PROMPT_KEY
    mismatch_behavior: str | None = None
    user_profile_digest: bytes = b""
    is_compaction: bool = False
    is_threaded: bool = False
    previous_message_id: str | None = None  # set while `history` holds only the new messages of a thread

    status: int | None = None  # None if the response was not recorded
    reply: Reply | None = None
    error: str = ""
    transformations: list[Json] | None = None

    unchecked_reason: str | None = None  # why the request cannot be validated
    has_unchecked_thinking: bool = False  # whether such a request may hold thinking

    # Only thinkbind's own server knows these.
    account: Account | None = None
    is_batch: bool = False
    is_injected_fault: bool = False  # the simulator provoked `error` itself
    url_digests: frozenset[tuple[str, bytes]] = frozenset()

    @classmethod
    def from_flow(cls, flow: Flow) -> "Exchange":
        """Return the exchange for the parsed request of `flow`, without its response."""
        request = flow.request
        assert request
        body = request.body
        mismatch_behavior = body.mismatch_behavior
        previous_message_id = None
        # A flow with an account comes from thinkbind's own server, which has expanded the thread already.
        if body.thread and body.thread.type == "continue" and not flow.account:
            previous_message_id = body.thread.previous_message_id
        user_profile = flow.headers.get(_USER_PROFILE_HEADER)
        is_unreadable = flow.error is FlowError.INVALID_REQUEST
        model = flow.route.model or body.model
        return cls(
            source=flow.source,
            line=flow.line,
            tenant_id=flow.tenant_id,
            request_id=flow.request_id,
            timestamp=flow.timestamp,
            owner=sys.intern(flow.owner),
            limitations=flow.limitations,
            has_assumed_thinking=flow.has_assumed_thinking,
            route=refine_route(flow.route, model, flow.headers.get(b"host", b"").decode("latin-1")),
            betas=flow.betas.union(body.anthropic_beta) if body.anthropic_beta else flow.betas,
            model=model,
            system=request.system,
            prompt_key=get_prompt_key(request.system, body.system),
            tools=request.tools,
            stored_history=request.history,
            mismatch_behavior=None if mismatch_behavior is None else str(mismatch_behavior),
            user_profile_digest=canonical.compute_digest(user_profile) if user_profile else b"",
            is_compaction=body.compaction is not None,
            is_threaded=body.thread is not None,
            previous_message_id=previous_message_id,
            unchecked_reason="it could not be read" if is_unreadable else None,
            has_unchecked_thinking=is_unreadable and flow.may_hold_thinking,
            account=flow.account,
            is_batch=flow.is_batch,
            url_digests=flow.url_digests,
        )

    def with_response(self, response: Response, text_store: TextStore | None = None) -> "Exchange":
        """Return a copy that includes `response`. Raises `ApiError` if it holds a malformed message.

        Without `text_store`, the copy has none of the reply's text.
        """
        body = response.body or {}
        if isinstance(body.get("content"), list):
            message = response.message or _digest_reply(body["content"], text_store)
            reply = Reply(message, *read_reply_fields(body, text_store is not None))
            return replace(self, status=response.status or 200, reply=reply, transformations=read_transformations(body))
        if error_message := errors.get_error_message(body):
            return replace(self, status=response.status or 400, error=error_message)
        return replace(self, status=response.status)

    @property
    def history(self) -> MessageNode:
        """The last node of the request's messages."""
        stored = self.stored_history
        return unpack_history(stored) if isinstance(stored, PackedHistory) else stored

    @property
    def is_accepted(self) -> bool:
        """Whether the API accepted the request, or may have."""
        return (self.status or 200) == 200

    @property
    def is_reply_unknown(self) -> bool:
        """Whether the request may have had a reply that the log does not show."""
        return not (self.reply or self.error or self.route.counts_tokens or self.unchecked_reason) and self.is_accepted


def _digest_reply(content: list[Json], text_store: TextStore | None) -> Message:
    """Return the assistant message with `content`, and store its JSON."""
    encoded = encode_reply(content)
    try:
        message = digest_message(canonical.decode_canonical_json(encoded), "response")
    except DECODE_ERRORS as error:
        raise build_decode_error(error, "response") from None
    message.text_span = text_store.put(encoded) if text_store else None
    return message


def read_reply_fields(body: Json, keeps_text: bool) -> tuple[str, str, tuple[str, ...], bytes, ReplyUsage | None]:
    """Return the fields of a `Reply` after its `message`, for a response `body` whose content was digested."""
    content = body["content"]
    text_sample = b""
    last_text = content[-1].get("text") if keeps_text and content else None
    if last_text and (match := _TEXT_SAMPLE.search(str(last_text), 0, _TEXT_SAMPLE_SEARCH_LENGTH)):
        text_sample = match[0].strip().encode()
    shapes = list_coverage_features(content)
    return str(body.get("id", "")), str(body.get("model", "")), shapes, text_sample, _read_usage(body.get("usage"))


def read_transformations(body: Json) -> list[Json] | None:
    """Return the fields of the response `body` that give the API's verdict. A value that is no string is None."""
    if not isinstance(entries := body.get("input_transformations"), list):
        return None
    return [
        {name: value if isinstance(value := entry.get(name), str) else None for name in ("type", "path", "reason")}
        for entry in entries
        if isinstance(entry, dict)
    ]


def _read_usage(usage: object) -> ReplyUsage | None:
    """Return the counts in a reply's `usage`, or None if it is malformed or has no tokens."""
    try:
        parsed = msgspec.convert(usage, _ApiUsage, strict=False)
    except msgspec.ValidationError:
        return None
    cache_read_tokens = parsed.cache_read_input_tokens or 0
    input_tokens = (parsed.input_tokens or 0) + cache_read_tokens + (parsed.cache_creation_input_tokens or 0)
    output_tokens = parsed.output_tokens or 0
    if not (input_tokens or output_tokens):
        return None
    thinking_tokens = parsed.output_tokens_details.thinking_tokens if parsed.output_tokens_details else None
    return ReplyUsage(
        input_tokens, output_tokens, cache_read_tokens, parsed.cache_creation_input_tokens, thinking_tokens
    )

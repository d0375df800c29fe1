"""Threads: the server stores the conversation, and a request contains only the new messages."""

from functools import partial

import msgspec
from msgspec import Raw

from thinkbind.binding import canonical
from thinkbind.binding.models import normalize_model_id
from thinkbind.protocol import betas
from thinkbind.protocol.body import ABSENT, THINKING_TYPES, Json, RequestBody, build_decode_error, decode_json
from thinkbind.protocol.errors import ApiError, build_extra_input_error
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.server.messages.context_editing import CompactEdit, ContextEdit
from thinkbind.server.messages.request import IncomingRequest
from thinkbind.storage import Storage

_decode_members = partial(decode_json, shape=dict[str, Raw])
_decode_array = msgspec.json.Decoder(list[Raw]).decode
_CREATE_ONLY_FIELDS = ("system", "tools")
_FINGERPRINT_KEY = "fingerprint"  # in a thread's stored head; a thread without one accepts any parameters


def _build_already_continued_error() -> ApiError:
    return ApiError("thread.previous_message_id: this message was already continued", code="thread_already_continued")


async def expand_thread(storage: Storage, incoming: IncomingRequest, body: RequestBody) -> bytes:
    """Return the request body with the stored `system`, `tools` and messages of its thread.

    For a new thread, return `incoming.raw_body` itself. Raises `ApiError` if the thread cannot be continued.
    """
    assert body.thread
    if betas.THREADS not in incoming.betas or not PLATFORMS[incoming.route.platform].threads:
        raise build_extra_input_error("thread")
    if body.thread.type == "create":
        return incoming.raw_body
    if not body.thread.previous_message_id:
        raise ApiError("thread.continue.previous_message_id: Field required")
    for field in _CREATE_ONLY_FIELDS:
        if getattr(body, field) != ABSENT:
            raise ApiError(f"{field}: cannot be sent when continuing a thread")
    thread = await storage.run_in_thread(
        storage.threads.load_thread, incoming.account.id, body.thread.previous_message_id
    )
    if thread is None:
        raise ApiError("thread.previous_message_id: no such thread", 404, "thread_not_found")
    if thread.continued and not incoming.route.counts_tokens:
        raise _build_already_continued_error()
    members = _decode_members(incoming.raw_body)
    messages = [message for turn in (*thread.turns, members["messages"]) for message in _decode_array(turn)]
    head = _decode_members(thread.head)
    incoming.thread_fingerprint = decode_json(head.pop(_FINGERPRINT_KEY, b"null"))
    return msgspec.json.encode({**members, **head, "messages": messages})


def check_thread_parameters(incoming: IncomingRequest, body: RequestBody, edits: list[ContextEdit]) -> None:
    """Raise `ApiError` if a threaded request asks for compaction, or changes a field that is fixed for its thread."""
    if body.compaction or any(isinstance(edit, CompactEdit) for edit in edits):
        raise ApiError("thread: compaction is not supported in a thread", code="thread_unsupported_request")
    if stored := incoming.thread_fingerprint:
        fingerprint = _compute_fingerprint(incoming, body)
        if changed := [field for field, digest in stored.items() if fingerprint.get(field) != digest]:
            raise ApiError(
                f"thread: these fields differ from the values that the thread was created with: {', '.join(changed)}",
                code="thread_fingerprint_mismatch",
            )


def _compute_fingerprint(incoming: IncomingRequest, body: RequestBody) -> dict[str, str]:
    """Return the digest of each field that is fixed for a thread. JSON form and null members are ignored."""
    values = {
        "model": normalize_model_id(body.model),
        "thinking": body.thinking,
        "tool_choice": body.tool_choice,
        "output_config": body.output_config,
        "context_management": body.context_management,
        "anthropic-beta": sorted(incoming.betas),
    }
    try:
        forms = canonical.canonicalize_block(canonical.decode_canonical_json(msgspec.json.encode(values))) or {}
    except RecursionError as error:
        raise build_decode_error(error) from None
    return {
        field: canonical.compute_digest(canonical.encode_canonical_json(forms.get(field) or None)).hex()
        for field in values
    }


async def save_turn(storage: Storage, incoming: IncomingRequest, body: RequestBody, reply: Json) -> None:
    """Store the new messages of `incoming` and `reply`. Raises `ApiError` if another request continued first."""
    assert body.thread
    content = list(reply["content"])
    while content and content[-1]["type"] in THINKING_TYPES:  # a truncated reply; a message cannot end in thinking
        content.pop()
    reply_messages = [{"role": "assistant", "content": content}] if content else []
    messages = msgspec.json.encode([*_decode_array(_decode_members(incoming.raw_body)["messages"]), *reply_messages])
    previous_message_id = body.thread.previous_message_id if body.thread.type == "continue" else None
    head = None
    if not previous_message_id:
        fields = {field: getattr(body, field) for field in _CREATE_ONLY_FIELDS}
        head = msgspec.json.encode({**fields, _FINGERPRINT_KEY: _compute_fingerprint(incoming, body)})
    if not await storage.run_in_thread(
        storage.threads.add_turn, incoming.account.id, reply["id"], previous_message_id, head, messages
    ):
        raise _build_already_continued_error()

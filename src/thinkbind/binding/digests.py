"""Computes the digests and metadata of messages, system prompts and tool lists.

With `serving=True`, these functions also raise `ApiError` for input that the API rejects, and retain the signatures and
definitions that a server needs later. `path` is always the location to name in an error. Digests can be compared only
if they come from the same `hash_bytes`, and only those of the default may be stored.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
from xxhash import xxh3_64_intdigest

from thinkbind.binding.canonical import (
    canonicalize_block,
    canonicalize_tool,
    compute_digest,
    encode_canonical_json,
)
from thinkbind.binding.history import Block, Message, Reference, SystemPrompt, Tool, Toolset
from thinkbind.binding.mcp import find_block_listing, parse_toolsets
from thinkbind.protocol import shapes
from thinkbind.protocol.body import THINKING_TYPES, Json, build_decode_error
from thinkbind.protocol.errors import ApiError

HashFunction: TypeAlias = Callable[[Any], bytes]

_BYTES_PER_TOKEN = 4
_PDF_BYTES_PER_TOKEN = 32  # most of a PDF's bytes are fonts and images
_IMAGE_TOKENS = 1_500
_TEXT_PREFIX_LENGTH = 24
_MESSAGE_BYTES = 400
_BLOCK_BYTES = 250
_RETAINED_TYPES = frozenset({"compaction", "tool_addition", "tool_removal"})
_MESSAGE_LEVEL_TYPES = frozenset({"mcp_tool_listing", "tool_addition", "fallback"})
_ABANDONED_TYPES = THINKING_TYPES | {"tool_use"}  # ignored if they precede a `fallback` block
_ROLE_TAGS = {"user": b"u", "assistant": b"a", "system": b"s"}
EMPTY_TEXT_DIGEST = compute_digest(b"")


def estimate_tokens(size_bytes: int) -> int:
    """Return the approximate token count of `size_bytes` bytes of JSON."""
    return size_bytes // _BYTES_PER_TOKEN + 1


def estimate_document_tokens(media_type: object, size_bytes: int) -> int:
    """Return the approximate token count of a document of `size_bytes` bytes."""
    return size_bytes // _PDF_BYTES_PER_TOKEN + 1 if media_type == "application/pdf" else estimate_tokens(size_bytes)


def parse_blocks(content: Any, path: str) -> list[Json]:
    """Return `content` as a list of blocks that each have a `type`, or raise `ApiError`."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    if not isinstance(content, list):
        raise ApiError(f"{path}: {'Field required' if content is None else 'Input should be a valid list'}")
    for index, block in enumerate(content):
        if not isinstance(block, dict) or not isinstance(block.get("type"), str):
            shapes.require_fields(block, {"type": str}, f"{path}.{index}")
    return content


def digest_message(
    message: Any, path: str, serving: bool = False, hash_bytes: HashFunction = compute_digest
) -> Message:
    """Return the digested form of the decoded JSON `message`. Raises `ApiError` if it is malformed."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        shapes.require_fields(message, {"role": str}, path)
    role = message["role"]
    sent_blocks = parse_blocks(message.get("content", [] if role == "system" else None), f"{path}.content")
    if serving:
        shapes.check_message(message, sent_blocks, path)
    digested = Message(role, (), len(sent_blocks), _MESSAGE_BYTES + _BLOCK_BYTES * len(sent_blocks))
    scope = b""
    if (clear_at := message.get("clear_at")) is not None:
        digested.clear_at = str(clear_at)
        scope = b"" if clear_at == "never" else encode_canonical_json(clear_at)
    role_tag = _ROLE_TAGS.get(role, b"?")
    blocks: list[Block] = []
    for index, block in enumerate(sent_blocks):
        if digested_block := _digest_block(block, index, role_tag, scope, serving, hash_bytes):
            blocks.append(digested_block)
        if block["type"] in _MESSAGE_LEVEL_TYPES:
            _record_listing_or_fallback(digested, blocks, block, index)
    if serving:
        digested.size_bytes += sum(map(_estimate_retained_bytes, (*blocks, *digested.abandoned_blocks)))
    if role == "system" and isinstance(config := message.get("output_config"), dict):
        encoded = encode_canonical_json(canonicalize_block({"type": "effort", "output_config": config}))
        blocks.append(Block(len(sent_blocks), "effort", role_tag + hash_bytes(encoded), 0, canonical_form=config))
    digested.blocks = tuple(blocks)
    return digested


def _estimate_retained_bytes(block: Block) -> int:
    """Return the size of the signature and the canonical form that `block` retains."""
    return len(block.signature) + (_BYTES_PER_TOKEN * block.token_count if block.canonical_form else 0)


def encode_reply(content: Any) -> bytes:
    """Return the JSON of the assistant message with `content`. Raises `ApiError` if JSON cannot represent it."""
    try:
        return msgspec.json.encode({"role": "assistant", "content": content})
    except (RecursionError, UnicodeEncodeError, TypeError) as error:
        raise build_decode_error(error, "response") from None


def _record_listing_or_fallback(message: Message, blocks: list[Block], block: Json, index: int) -> None:
    """Record in `message` the MCP listing or the fallback in `block`. A fallback removes some of `blocks`."""
    if block["type"] == "fallback":
        message.abandoned_blocks += tuple(earlier for earlier in blocks if earlier.kind in _ABANDONED_TYPES)
        blocks[:] = [earlier for earlier in blocks if earlier.kind not in _ABANDONED_TYPES]
        message.fallback_index = index
    elif listing := find_block_listing(block):
        message.mcp_listings += (listing,)
        message.size_bytes += _BLOCK_BYTES * (len(listing.tool_digests) + 1)


def _digest_block(
    block: Json, index: int, role_tag: bytes, scope: bytes, serving: bool, hash_bytes: HashFunction
) -> Block | None:
    """Return the digested form of `block`, or None if the prefix check ignores it.

    `index` is its index in the message. `scope` is the message's encoded `clear_at`, which is part of the digest.
    """
    kind = block["type"]
    if kind in THINKING_TYPES:
        return _digest_thinking(block, index, serving, hash_bytes)
    if (form := canonicalize_block(block)) is None:
        return None
    digested = Block(index, kind, b"", 0)
    if block.get("cache_control"):
        digested.cache_ttl = _get_cache_ttl(block)
    if kind == "text":
        digested.text_prefix_hash = xxh3_64_intdigest(str(form.get("text"))[:_TEXT_PREFIX_LENGTH].encode())
    elif kind.endswith("tool_use"):
        digested.call_id = str(form.get("id", ""))
        digested.tool_name = str(form.get("name", ""))
    else:
        _set_metadata(block, form, digested)
        if serving and kind in _RETAINED_TYPES:
            digested.canonical_form = form
            digested.signature = str(form.get("signature", ""))
    encoded = encode_canonical_json(form)
    digested.digest = role_tag + hash_bytes(scope + encoded)
    digested.token_count += estimate_tokens(len(encoded))
    return digested


def compute_thinking_id(kind: str, signature: str, hash_bytes: HashFunction = compute_digest) -> bytes:
    """Return the digest that identifies a thinking block of type `kind` with this `signature`.

    The id of a block without a signature is a constant, and does not depend on `hash_bytes`.
    """
    return (hash_bytes if signature else compute_digest)(f"{kind}:{signature}".encode())


def _digest_thinking(block: Json, index: int, serving: bool, hash_bytes: HashFunction) -> Block:
    kind = block["type"]
    text = block.get("thinking")
    signature = str(block.get("signature" if kind == "thinking" else "data") or "")
    digested = Block(
        index, kind, compute_thinking_id(kind, signature, hash_bytes), estimate_tokens(len(signature) * 3 // 4)
    )
    digested.visible_text_digest = compute_digest(str(text).strip().encode()) if text else EMPTY_TEXT_DIGEST
    if signature:
        digested.status = "signed"
        if serving:
            digested.signature = signature
    return digested


def _set_metadata(block: Json, form: Json, digested: Block) -> None:
    """Set the call id, status, cache TTL and references of a `block` other than a text or a call on `digested`."""
    if digested.kind.endswith("tool_result"):
        digested.call_id = str(form.get("tool_use_id", ""))
        content = block.get("content")
        if type(content) is str and len(block) == 3 and "tool_use_id" in block:
            return  # plain text has no status and no references
        digested.status = "failed" if form.get("is_error") else str(form.get("status", ""))
        for nested in content if isinstance(content, list) else ():
            if isinstance(nested, dict) and nested.get("cache_control"):
                digested.cache_ttl = _get_cache_ttl(nested)
    elif digested.kind == "compaction":
        digested.status = "signed" if "signature" in form else ""
        return
    if digested.kind != "tool_removal":
        _collect_references(form, digested)


def _collect_references(form: Any, digested: Block) -> None:
    """Add the media and tool references at any depth of `form` to `digested`.

    URLs are removed from `form`, because the prefix binds the bytes at a URL and not the URL itself.
    """
    if isinstance(form, list):
        for nested in form:
            _collect_references(nested, digested)
    elif isinstance(form, dict):
        kind = form.get("type")
        source = form.get("source")
        if kind == "tool_reference":
            digested.references += (Reference("tool", str(form.get("tool_name") or form.get("name"))),)
        elif kind in ("image", "document") and isinstance(source, dict):
            digested.media_count += 1
            if source.get("type") == "url":
                digested.references += (Reference("url", str(source.pop("url", ""))),)
            elif source.get("type") == "file":
                digested.references += (Reference("file", str(source.get("file_id"))),)
            if kind == "image" or source.get("type") == "base64":  # replace the estimate for the encoded data
                data_length = len(str(source.get("data", "")))
                digested.token_count -= data_length // _BYTES_PER_TOKEN
                digested.token_count += (
                    _IMAGE_TOKENS
                    if kind == "image"
                    else estimate_document_tokens(source.get("media_type"), data_length * 3 // 4)
                )
        for key in ("content", "source", "tool", "tool_references"):
            _collect_references(form.get(key), digested)


def _get_cache_ttl(block_or_tool: Json) -> str:
    marker = block_or_tool.get("cache_control")
    return str(marker.get("ttl") or "5m") if isinstance(marker, dict) else ""


def digest_system(
    system: Any, path: str, serving: bool = False, hash_bytes: HashFunction = compute_digest
) -> SystemPrompt:
    """Return the digested form of the `system` field, which may be None, a string or a list of blocks."""
    sent_blocks = [] if system is None else parse_blocks(system, path)
    if serving:
        shapes.check_system(sent_blocks)
    digested = (
        _digest_block(block, index, _ROLE_TAGS["system"], b"", False, hash_bytes)
        for index, block in enumerate(sent_blocks)
    )
    blocks = tuple(filter(None, digested))
    combined_digest = hash_bytes(b"".join(block.digest for block in blocks))
    return SystemPrompt(
        combined_digest, blocks, sum(block.token_count for block in blocks), any(block.cache_ttl for block in blocks)
    )


def digest_tool(tool: Json, index: int, serving: bool = False) -> Tool:
    """Return the digested form of the tool definition at `index` of the `tools` field."""
    form = canonicalize_tool(tool)
    encoded = encode_canonical_json(form)
    name = str(form.get("name") or f"{form.get('type')}:{form.get('mcp_server_name', '')}")
    deferred = bool(form.get("defer_loading"))
    tokens = estimate_tokens(len(encoded))
    return Tool(name, index, compute_digest(encoded), tokens, deferred, _get_cache_ttl(tool), form if serving else None)


def digest_tools(definitions: Any, path: str, serving: bool = False) -> Toolset:
    """Return the digested form of the `tools` field. The digest ignores tool order and deferred tools."""
    if definitions is not None and not isinstance(definitions, list):
        raise ApiError(f"{path}: Input should be a valid list")
    tools = []
    for index, tool in enumerate(definitions or ()):
        shapes.require_fields(tool, {}, f"{path}.{index}")
        if serving:
            shapes.check_tool(tool, f"{path}.{index}")
        tools.append(digest_tool(tool, index, serving))
    loaded = [tool for tool in tools if not tool.deferred]
    combined_digest = compute_digest(b"".join(sorted({tool.digest for tool in loaded})))
    by_name = {tool.name: tool for tool in tools}
    return Toolset(
        combined_digest,
        by_name,
        sum(tool.token_count for tool in loaded),
        any(tool.cache_ttl for tool in loaded),
        mcp_toolsets=parse_toolsets(definitions or []),
    )

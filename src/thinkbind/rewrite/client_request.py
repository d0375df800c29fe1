"""`ClientRequest`: a request as the rewriter reads it. Messages stay undecoded, and are compared by their digests."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_128_digest

from thinkbind.binding import canonical
from thinkbind.binding.digests import digest_message, digest_system
from thinkbind.binding.history import Block
from thinkbind.binding.models import Model, Rules
from thinkbind.cache import Cache
from thinkbind.protocol.body import ABSENT, THINKING_TYPES, Json, RequestBody
from thinkbind.protocol.dialects import refine_route
from thinkbind.protocol.platforms import PlatformName
from thinkbind.protocol.routes import Route
from thinkbind.rewrite.messages import build_text_block

_MAX_CACHED_BYTES = 32 * 2**20
_SEED = secrets.randbits(64)


class _RawMessage(Struct):
    content: str | list[Raw] = []


_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_array = msgspec.json.Decoder(list[Raw] | None).decode
_decode_message = msgspec.json.Decoder(_RawMessage).decode
encode_json = msgspec.json.Encoder().encode


class DigestedMessages(Struct, frozen=True, gc=False):
    """The digests of one message, or of adjacent messages with one role. It holds no text, so it can be cached."""

    role: str
    digests: tuple[bytes, ...]  # of all blocks that the prefix check reads, thinking included
    thinking_ids: tuple[bytes, ...]  # of the signed blocks; all unsigned ones have the same digest
    message_blocks: tuple[tuple[Block, ...], ...]  # for each message
    compaction: Block | None = None  # the last one
    has_unlisted_blocks: bool = False  # a `fallback` block or an MCP listing, which has no digest but must be kept
    size_bytes: int = 0

    def iter_blocks(self) -> Iterator[Block]:
        """Yield the digested blocks of all messages."""
        for blocks in self.message_blocks:
            yield from blocks


class ClientBlock(NamedTuple):
    """One content block, digested and as JSON."""

    digested: Block
    raw: Raw

    @property
    def text(self) -> str:
        """The text of a text block."""
        return str(msgspec.json.decode(self.raw)["text"])


class ClientTurn(Struct, gc=False):
    """Adjacent messages with one role, which the API merges."""

    digested: DigestedMessages
    messages: list[Raw]

    def list_blocks(self) -> list[ClientBlock]:
        """Return the blocks that have a digest, in order. Do not call this for a turn with the role "system"."""
        return [
            ClientBlock(block, content[block.index])
            for blocks, content in zip(self.digested.message_blocks, map(list_raw_blocks, self.messages), strict=True)
            for block in blocks
        ]


def join_turns(turns: Sequence[ClientTurn]) -> ClientTurn:
    """Return one turn with the messages of `turns`, which have the same role."""
    parts = [turn.digested for turn in turns]
    digested = DigestedMessages(
        parts[0].role,
        tuple(digest for part in parts for digest in part.digests),
        tuple(block_id for part in parts for block_id in part.thinking_ids),
        tuple(blocks for part in parts for blocks in part.message_blocks),
        has_unlisted_blocks=any(part.has_unlisted_blocks for part in parts),
    )
    return ClientTurn(digested, [message for turn in turns for message in turn.messages])


def list_raw_blocks(message: Raw) -> list[Raw]:
    """Return all content blocks of `message`."""
    content = _decode_message(message).content
    return [Raw(encode_json(build_text_block(content)))] if isinstance(content, str) else content


def encode_message(role: str, blocks: Sequence[Raw | Json]) -> Raw:
    """Return a message with `role` and `blocks`."""
    return Raw(encode_json({"role": role, "content": blocks}))


def digest_raw_message(raw: Raw) -> DigestedMessages:
    """Return the digests of one message. Raises `ApiError` or one of `SHAPE_ERRORS` if it is malformed."""
    message = digest_message(canonical.decode_canonical_json(raw), "messages")
    blocks = message.blocks
    return DigestedMessages(
        message.role,
        tuple(block.digest for block in blocks),
        tuple(block.digest for block in blocks if block.kind in THINKING_TYPES and block.status == "signed"),
        (blocks,),
        next((block for block in reversed(blocks) if block.kind == "compaction"), None),
        message.fallback_index is not None or bool(message.mcp_listings),
        message.size_bytes,
    )


class History(Struct):
    """Messages, divided at the last compaction block, since the prefix check starts there."""

    turns: list[ClientTurn]  # after that block
    summarized: list[Raw] = []  # the messages up to and including that block
    compaction: ClientBlock | None = None


class MessageDigester:
    """Digests messages, and caches the results, since most messages are resent unchanged. Thread-safe."""

    def __init__(self) -> None:
        self._cache = Cache[bytes, DigestedMessages](_MAX_CACHED_BYTES, lambda digested: digested.size_bytes)

    def parse_history(self, messages: Sequence[Raw]) -> History:
        """Return the turns of `messages`. Raises `ApiError` or one of `SHAPE_ERRORS` if one is malformed."""
        get_cached = self._cache.get
        turns: list[ClientTurn] = []
        compaction_index = None
        for raw in messages:
            key = xxh3_128_digest(raw, _SEED)
            digested = get_cached(key) or self._cache.put(key, digest_raw_message(raw))
            if digested.compaction:
                compaction_index = len(turns)
            turns.append(ClientTurn(digested, [raw]))
        if compaction_index is None:
            return History(_merge_turns(turns))
        compaction, head, remainder = _split_at_compaction(turns[compaction_index])
        kept_turns = _merge_turns(remainder + turns[compaction_index + 1 :])
        return History(kept_turns, [*messages[:compaction_index], head], compaction)


def _merge_turns(turns: list[ClientTurn]) -> list[ClientTurn]:
    groups = [list(group) for _, group in groupby(turns, attrgetter("digested.role"))]
    return [join_turns(group) if len(group) > 1 else group[0] for group in groups]


def _split_at_compaction(turn: ClientTurn) -> tuple[ClientBlock, Raw, list[ClientTurn]]:
    """Return the compaction block of a one-message `turn`, the message up to that block, and the rest if any."""
    compaction = turn.digested.compaction
    assert compaction
    blocks = list_raw_blocks(turn.messages[0])
    end = compaction.index + 1
    rest = encode_message(turn.digested.role, blocks[end:])
    remainder = [ClientTurn(digest_raw_message(rest), [rest])] if blocks[end:] else []
    return ClientBlock(compaction, blocks[end - 1]), encode_message(turn.digested.role, blocks[:end]), remainder


class ClientRequest:
    """A Messages request as the client sent it. Raises `ApiError` or one of `SHAPE_ERRORS` if it is malformed."""

    def __init__(
        self, raw_body: bytes, route: Route, betas: frozenset[str], rules: Rules, digester: MessageDigester, host: str
    ) -> None:
        self.raw_body = raw_body
        self.members = _decode_members(raw_body)
        small_members = {name: raw for name, raw in self.members.items() if name not in ("messages", "system", "tools")}
        self.parameters = msgspec.json.decode(encode_json(small_members), type=RequestBody)
        model_name = route.model or self.parameters.model
        self.platform: PlatformName = refine_route(route, model_name, host).platform
        self.model: Model = rules.get_model(model_name, self.platform)
        self.betas = betas.union(self.parameters.anthropic_beta or ())
        self.history = digester.parse_history(_decode_array(self.members["messages"]) or ())
        self.thinking_ids = [block_id for turn in self.history.turns for block_id in turn.digested.thinking_ids]
        self.system_blocks: list[Json] = (
            canonical.convert_to_blocks(canonical.decode_canonical_json(self.members.get("system", ABSENT))) or []
        )
        self.system_digest = digest_system(self.system_blocks, "system").digest
        self.tools = tuple(map(bytes, _decode_array(self.members.get("tools", ABSENT)) or ()))  # the JSON of each
        self.tools_digest = canonical.compute_digest(b",".join(self.tools))  # of the exact bytes

    @property
    def previous_message_id(self) -> str | None:
        """The id of the reply whose thread this request continues, or None."""
        thread = self.parameters.thread
        return thread.previous_message_id if thread and thread.type == "continue" else None

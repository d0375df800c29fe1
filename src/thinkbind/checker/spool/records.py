"""The format of the records in a spool."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GenericAlias
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from thinkbind.analysis.exchange import Exchange, ReplyUsage
from thinkbind.analysis.prompt_keys import PromptKey
from thinkbind.binding.history import Message, SystemPrompt, TextSpan, Toolset

Value = TypeVar("Value")

# The offsets of spool N start at `N << SPOOL_SHIFT`, so a span identifies its spool.
SPOOL_SHIFT = 42
_PICKLE_START = pickle.PROTO[0]


class Chunk(Struct, array_like=True, gc=False):
    """Consecutive messages of a history. Each is an encoded `Message`."""

    previous: TextSpan | None
    messages: Sequence[bytes]


class ReplyRecord(Struct, array_like=True, gc=False):
    """A `Reply`, with its message as in a `Chunk`."""

    message: bytes
    id: str
    model: str
    shapes: tuple[str, ...]
    text_sample: bytes
    usage: ReplyUsage | None


class Setup(Struct, array_like=True, gc=False):
    """The spans of what many requests of an agent share."""

    settings: TextSpan  # the values of `SETTING_FIELDS`
    system: TextSpan  # with the `prompt_key`
    tools: TextSpan


class Record(Struct, array_like=True, gc=False):
    """The fields of an `Exchange` that differ between the requests of an agent. `setup` has all others."""

    setup: bytes  # an encoded `Setup`
    source: str
    line: int | None
    request_id: str
    timestamp: float | None
    owner: str
    previous_message_id: str | None
    reply: ReplyRecord | None
    error: str
    transformations: Any
    # The last `Chunk` of its history, which may be empty.
    previous_chunk: TextSpan | None = None
    messages: Sequence[bytes] = ()


SETTING_FIELDS = [
    field
    for field in msgspec.structs.fields(Exchange)
    if field.name not in (*Record.__struct_fields__, *Setup.__struct_fields__, "prompt_key", "stored_history")
]
_encode_msgpack = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(Record).decode
decode_setup = msgspec.msgpack.Decoder(Setup).decode
decode_chunk = msgspec.msgpack.Decoder(Chunk).decode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_system = msgspec.msgpack.Decoder(tuple[SystemPrompt, PromptKey]).decode
decode_tools = msgspec.msgpack.Decoder(Toolset).decode
decode_settings = msgspec.msgpack.Decoder(GenericAlias(tuple, tuple(field.type for field in SETTING_FIELDS))).decode


def encode_value(value: object) -> bytes:
    try:
        return _encode_msgpack(value)
    except (UnicodeEncodeError, OverflowError):  # MessagePack has no lone surrogates and no integers beyond 64 bits
        return pickle.dumps(value)


def decode_value(data: bytes, decode: Callable[[bytes], Value]) -> Value:
    return pickle.loads(data) if data[0] == _PICKLE_START else decode(data)


def iter_record_parts(
    read_bytes: Callable[[TextSpan], bytes], record_spans: Iterable[TextSpan]
) -> Iterator[tuple[TextSpan, bytes]]:
    """Yield everything that `ExchangeLoader` reads for the records at `record_spans`. It includes no text."""
    visited: set[TextSpan] = set()
    for record_span in record_spans:
        yield record_span, (data := read_bytes(record_span))
        record = decode_value(data, decode_record)
        for span in set(astuple(decode_setup(record.setup))) - visited:
            visited.add(span)
            yield span, read_bytes(span)
        chunk = Chunk(record.previous_chunk, record.messages)
        while chunk.previous and chunk.previous not in visited:
            visited.add(chunk.previous)
            yield chunk.previous, (data := read_bytes(chunk.previous))
            chunk = decode_value(data, decode_chunk)

"""Decodes recorded request and response bodies to JSON, in any supported compression and framing."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from thinkbind.captures.compression import (
    ZLIB_MAGIC_NUMBERS,
    ZSTANDARD_MAGIC_NUMBER,
    decode_content_encoding,
    inflate_chunks,
)
from thinkbind.captures.records import TOO_DEEP_MESSAGE, UnreadableRecordError, join_chunks
from thinkbind.captures.usage import convert_usage
from thinkbind.protocol import sse
from thinkbind.protocol.body import SHAPE_ERRORS, Json
from thinkbind.protocol.dialects import detect_response_dialect, detect_stream_dialect

_JSON_START = re.compile(rb"\s*(\{\s*[\"}]|null|$)")


def parse_json(body: Any) -> Any:
    """Parse `body` if it is text or bytes, and return any other value unchanged. Raises `UnreadableRecordError`.

    It uses the lenient `json` module, so that input that the API rejects, such as a lone surrogate, can be inspected.
    """
    if not isinstance(body, str | bytes):
        return body
    try:
        return json.loads(body if isinstance(body, str) else inflate_if_compressed(body).decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        raise UnreadableRecordError(
            f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        ) from None
    except UnicodeDecodeError:
        raise UnreadableRecordError("not UTF-8 text") from None
    except RecursionError:
        raise UnreadableRecordError(TOO_DEEP_MESSAGE) from None
    except ValueError:
        raise UnreadableRecordError("a number has too many digits") from None


def expand_json(value: Any) -> Any:
    """Return the parsed form of `value` if it is the text of a JSON object or array, and otherwise `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(UnreadableRecordError):
            return parse_json(value)
    return value


def decode_response(response: Any) -> Json | None:
    """Return the message or error in `response`, or None if it is empty. Raises `UnreadableRecordError`.

    `response` may be bytes, text, parsed JSON or a list of events. A truncated stream gives its complete blocks.
    """
    try:
        if isinstance(response, str):
            response = response.encode()
        if isinstance(response, bytes):
            response = _decode_response_bytes(inflate_if_compressed(response))
        elif isinstance(response, list):
            response = sse.assemble_message(response)
        if response is None:
            return None
        message = {**detect_response_dialect(response).convert_response(response)}
        if "usage" not in message and (usage := convert_usage(response.get("usage"))):
            message["usage"] = usage
        return message
    except SHAPE_ERRORS:
        raise UnreadableRecordError("not a message, an error or a stream of events") from None


def is_plain_message(response: Any) -> bool:
    """Return whether `response` is a parsed message of the Claude API, which `decode_response` would only copy."""
    is_message = type(response) is dict and response.get("type") == "message" and type(response.get("content")) is list
    return is_message and "output" not in response


def has_unsigned_thinking(content: list[Any]) -> bool:
    """Return whether the `content` of a reply has a thinking block without a signature."""
    for block in content:
        if type(block) is dict and block.get("type") == "thinking" and not block.get("signature"):
            return True
    return False


def _decode_response_bytes(data: bytes, may_be_compressed: bool = True) -> Any:
    """Decode `data` as a stream or as JSON. If it is neither and `may_be_compressed`, decompress it and retry."""
    if dialect := detect_stream_dialect(data):
        return dialect.decode_stream(data)
    if may_be_compressed and not _JSON_START.match(data):
        return _decode_response_bytes(_decompress_zstandard_or_brotli(data), may_be_compressed=False)
    return None if may_be_compressed and not data.strip() else msgspec.json.decode(data)


def decompress_body(body: Any) -> Any:
    """Return a JSON or JSON Lines `body` as uncompressed bytes if it is text or bytes, and otherwise unchanged."""
    if isinstance(body, str):
        return body.encode(errors="replace")
    if not isinstance(body, bytes):
        return body
    data = inflate_if_compressed(body)
    return data if _JSON_START.match(data) else _decompress_zstandard_or_brotli(data)


def _decompress_zstandard_or_brotli(data: bytes) -> bytes:
    """Decompress `data`. Brotli is the default, because it has no magic number."""
    return decode_content_encoding(data, b"zstd" if data.startswith(ZSTANDARD_MAGIC_NUMBER) else b"br")


def inflate_if_compressed(data: bytes) -> bytes:
    """Return `data`, decompressed if it starts with a gzip or zlib magic number.

    The `content-encoding` header is unreliable: recorders keep it whether or not they decompress the body.
    """
    return bytes(join_chunks(_inflate_allowing_truncation(data))) if data.startswith(ZLIB_MAGIC_NUMBERS) else data


def _inflate_allowing_truncation(data: bytes) -> Iterator[bytes]:
    try:
        yield from inflate_chunks([data])
    except UnreadableRecordError as error:
        if error.severity == "error":
            raise

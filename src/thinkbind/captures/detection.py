"""Detects Messages traffic in bytes that cannot be parsed, so that such input is never skipped as unrelated.

The bytes are normalized by deleting quotes, backslashes, spaces and NUL bytes. After that, JSON, JSON inside a string
or a CSV cell, a Python `repr` and UTF-16 all look alike, and each marker needs one pattern.
"""

import json
import re
import zlib
from base64 import b64decode
from contextlib import suppress
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

_SCAN_BYTES = 2**22
_OVERLAP_BYTES = 2**12
_DELETED_BYTES = b"\0\\\"' \t\r"
_EQUALS_TO_COLON = bytes.maketrans(b"=", b":")
_ESCAPED_QUOTES = (b"u0022", b"&quot;", b"&#34;")
_BASE64_BODY = re.compile(rb"(?:eyJ|ewog|H4sI)[A-Za-z0-9+/\n]{40,}")  # of JSON or of gzip; YAML wraps it
_MAX_INFLATION_RATIO = 20

_SOURCE_SUFFIX = re.compile(
    r"\.(adoc|html?|markdown|mdx?|rmd|rst|tex"
    r"|(ba|z)?sh|bat|c|cc|clj|cpp|cs|dart|exs?|go|h|hpp|http|ipynb|java|[cm]?[jt]sx?|kt|lua|php|pl|ps1|pyi?|r|rb|rs"
    r"|scala|svelte|swift|vue"
    r"|class|dll|dylib|exe|map|node|pyc|so|wasm)"
)
_DOCUMENTATION_STEMS = frozenset({"readme", "changelog", "contributing", "makefile"})
_SOURCE_STARTS = (b"#!", b"\x7fELF", b"Metadata-Version:")  # the last precedes a Python package's README
_CAPTURE_NAME = re.compile(r"\.(jsonl|ndjson|har)([-._]\d+)*(\.(br|gz|bz2|xz|zst))?$", re.IGNORECASE)


class _Marker(Enum):
    THINKING_BLOCK = re.compile(rb"type:thinking\b|reasoningText:\{")
    SIGNATURE = re.compile(rb"signature:[\w+/<\[*-]")
    OPAQUE_THINKING = re.compile(rb"type:(?:redacted_thinking|signature_delta)\b")
    MESSAGE_LIST = re.compile(rb"messages(?::\[|,value:)")  # the second form is an OpenTelemetry attribute
    ROLE = re.compile(rb"role(?::|,value:\{stringValue:)(?:user|assistant)\b")
    REPLY = re.compile(rb"stop_reason:(?:end_turn|tool_use|max_tokens|null)\b")
    PICKLED_THINKING = re.compile(rb"\x8c\x08thinking\x94")
    PICKLED_SIGNATURE = re.compile(rb"\x8csignature\x94")  # its length is a tab, which is deleted
    CLAUDE = re.compile(rb"claude-[a-z0-9]|anthropic[-_]version|/v1/messages")


# Input holds thinking or traffic if it has all markers of one tuple. The first marker gives the line number.
_THINKING_RULES = (
    (_Marker.THINKING_BLOCK, _Marker.SIGNATURE),
    (_Marker.OPAQUE_THINKING,),
    (_Marker.PICKLED_THINKING, _Marker.PICKLED_SIGNATURE),
)
_TRAFFIC_RULES = (
    (_Marker.MESSAGE_LIST, _Marker.ROLE, _Marker.CLAUDE),
    (_Marker.REPLY, _Marker.ROLE, _Marker.CLAUDE),
    *_THINKING_RULES,
)


class TrafficScanner:
    """Searches a byte stream for Messages traffic. A short stream is searched only if its result is requested."""

    def __init__(self) -> None:
        self._marker_lines: dict[_Marker, int] = {}
        self._buffer = bytearray()
        self._line = 1  # at the start of the buffer

    def add_chunk(self, chunk: bytes) -> None:
        """Append `chunk` to the stream."""
        self._buffer += chunk
        if len(self._buffer) > _SCAN_BYTES:
            self._scan_buffer()

    def find_traffic_line(self) -> int | None:
        """Return the first line number with a Messages request or reply, or None."""
        return self._find_line(_TRAFFIC_RULES)

    def find_thinking_line(self) -> int | None:
        """Return the first line number with a thinking block, or None."""
        return self._find_line(_THINKING_RULES)

    def _find_line(self, rules: tuple[tuple[_Marker, ...], ...]) -> int | None:
        self._scan_buffer()
        lines = self._marker_lines
        return min((lines[rule[0]] for rule in rules if all(marker in lines for marker in rule)), default=None)

    def _scan_buffer(self) -> None:
        text = _normalize_text(bytes(self._buffer))
        if _BASE64_BODY.search(text):
            text = _BASE64_BODY.sub(_decode_base64_body, text)
        for marker in _Marker:
            if marker not in self._marker_lines and (match := marker.value.search(text)):
                self._marker_lines[marker] = self._line + text.count(b"\n", 0, match.start())
        self._line += self._buffer.count(b"\n", 0, -_OVERLAP_BYTES)
        del self._buffer[:-_OVERLAP_BYTES]


def _normalize_text(data: bytes) -> bytes:
    text = data.translate(_EQUALS_TO_COLON, _DELETED_BYTES)
    for quote in _ESCAPED_QUOTES:
        text = text.replace(quote, b"")
    return text


def _decode_base64_body(match: re.Match[bytes]) -> bytes:
    """Return the matched base64 text, preceded by its decoded and normalized content without line breaks."""
    encoded = match[0].replace(b"\n", b"")
    data = b64decode(encoded[: len(encoded) // 4 * 4])
    with suppress(zlib.error):
        data = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(data, _MAX_INFLATION_RATIO * len(data))
    return _normalize_text(data).replace(b"\n", b"") + b"," + match[0]


def has_traffic(value: Any) -> bool:
    """Return whether `value` (bytes, text or parsed JSON) seems to hold a Messages request or reply."""
    return _scan_value(value).find_traffic_line() is not None


def has_thinking(value: Any) -> bool:
    """Return whether `value` (bytes, text or parsed JSON) seems to hold a thinking block."""
    return _scan_value(value).find_thinking_line() is not None


def _scan_value(value: Any) -> TrafficScanner:
    scanner = TrafficScanner()
    scanner.add_chunk(serialize_value(value))
    return scanner


def serialize_value(value: Any) -> bytes:
    """Return `value` as bytes to search in: bytes unchanged, text as UTF-8, and anything else as JSON."""
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value, default=repr)).encode(errors="replace")


def is_source_or_documentation(name: str, head: bytes) -> bool:
    """Return whether the file `name`, which starts with `head`, is a program or a manual.

    A request body in such a file is an example. Its content alone cannot distinguish it from a logged request.
    """
    path = PurePosixPath(name.rpartition("!")[2].lower().removesuffix(".gz").removesuffix(".br"))
    has_source_name = bool(_SOURCE_SUFFIX.fullmatch(path.suffix)) or path.stem in _DOCUMENTATION_STEMS
    return has_source_name or head.startswith(_SOURCE_STARTS)


def has_capture_name(name: str) -> bool:
    """Return whether the file `name` has a suffix of JSON Lines or HAR, possibly rotated or compressed."""
    return bool(_CAPTURE_NAME.search(name))

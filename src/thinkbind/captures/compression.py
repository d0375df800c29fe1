"""Size-limited decompression of gzip, zlib, Brotli and Zstandard."""

import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO

from thinkbind.captures.records import UnreadableRecordError

GZIP_MAGIC_NUMBER = b"\x1f\x8b"
ZLIB_MAGIC_NUMBERS = (GZIP_MAGIC_NUMBER, b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
ZSTANDARD_MAGIC_NUMBER = b"\x28\xb5\x2f\xfd"
_ALWAYS_ALLOWED_BYTES = 64 * 2**20
_MAX_RATIO = 200
_STEP_BYTES = 2**15
_GZIP_OR_ZLIB_WBITS = zlib.MAX_WBITS | 32
CORRUPT_MESSAGE = "the compressed data is damaged"
TRUNCATED_MESSAGE = "the compressed data is truncated"


class ExpansionLimit:
    """Bounds the decompressed size by the compressed size, which the caller adds to `input_bytes`."""

    def __init__(self) -> None:
        self.input_bytes = 0
        self._output_bytes = 0

    def add_output(self, size_bytes: int) -> None:
        """Count decompressed bytes. Raises `UnreadableRecordError` above the limit."""
        self._output_bytes += size_bytes
        if self._output_bytes > max(_ALWAYS_ALLOWED_BYTES, _MAX_RATIO * self.input_bytes):
            raise UnreadableRecordError(
                f"the compressed data expands more than {_MAX_RATIO} times; decompress it first"
            )

    def count_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the decompressed `chunks`, counting each with `add_output`."""
        for chunk in chunks:
            self.add_output(len(chunk))
            yield chunk


def inflate_chunks(chunks: Iterable[bytes], allows_truncation: bool = True) -> Iterator[bytes]:
    """Yield the decompressed bytes of gzip or zlib `chunks`. Raises `UnreadableRecordError`.

    For truncated input, it yields the available output and then raises: a warning if `allows_truncation`.
    """
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
    limit = ExpansionLimit()
    for data in (chunk[start : start + _STEP_BYTES] for chunk in chunks for start in range(0, len(chunk), _STEP_BYTES)):
        limit.input_bytes += len(data)
        while data:
            if inflater.eof:  # concatenated gzip files have several members
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
            try:
                output = inflater.decompress(data)
            except zlib.error:
                raise UnreadableRecordError(CORRUPT_MESSAGE) from None
            limit.add_output(len(output))
            yield output
            data = inflater.unused_data
    if not inflater.eof:
        raise UnreadableRecordError(TRUNCATED_MESSAGE, severity="warning" if allows_truncation else "error")


def decode_content_encoding(data: bytes, content_encoding: bytes) -> bytes:
    """Decompress `data` if `content_encoding` is `br` or `zstd`, and otherwise return it unchanged.

    Truncated input gives the available output. Raises `UnreadableRecordError` for corrupt or oversized data.
    """
    if not (
        decode := {b"br": _decompress_brotli, b"zstd": _decompress_zstandard}.get(content_encoding.strip().lower())
    ):
        return data
    decompressed = bytearray()
    for output in decode(data):
        decompressed += output
        if len(decompressed) > _ALWAYS_ALLOWED_BYTES:
            raise UnreadableRecordError(f"the compressed data expands to more than {_ALWAYS_ALLOWED_BYTES >> 20} MB")
    return bytes(decompressed)


def decompress_brotli_chunks(chunks: Iterable[bytes], allows_truncation: bool = False) -> Iterator[bytes]:
    """Yield the decompressed bytes of Brotli `chunks`. Raises `UnreadableRecordError`."""
    import brotli  # type: ignore[import-untyped]

    decompressor = brotli.Decompressor()
    try:
        for data in chunks:
            while output := decompressor.process(data, output_buffer_limit=_STEP_BYTES):
                yield output
                data = b""
    except brotli.error:
        raise UnreadableRecordError(CORRUPT_MESSAGE) from None
    if not (allows_truncation or decompressor.is_finished()):
        raise UnreadableRecordError(TRUNCATED_MESSAGE)


def is_brotli_start(head: bytes) -> bool:
    """Return whether `head` decompresses as Brotli, which has no magic number."""
    with suppress(UnreadableRecordError):
        return any(_decompress_brotli(head))
    return False


def _decompress_brotli(data: bytes) -> Iterator[bytes]:
    return decompress_brotli_chunks([data], allows_truncation=True)


def _decompress_zstandard(data: bytes) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.ZstdFile(BytesIO(data)) as file, suppress(EOFError):
            yield from iter(file.read1, b"")
    except zstd.ZstdError:
        raise UnreadableRecordError(CORRUPT_MESSAGE) from None

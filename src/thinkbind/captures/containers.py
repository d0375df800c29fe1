"""Opens a file, and unpacks its compression and archives, which are recognized by their magic numbers."""

import bz2
import io
import lzma
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from thinkbind.captures import parquet, remote
from thinkbind.captures.chunks import CHUNK_BYTES, open_chunks, peek_chunks, raise_on_iteration
from thinkbind.captures.compression import (
    CORRUPT_MESSAGE,
    GZIP_MAGIC_NUMBER,
    TRUNCATED_MESSAGE,
    ExpansionLimit,
    decompress_brotli_chunks,
    inflate_chunks,
    is_brotli_start,
)
from thinkbind.captures.records import UnreadableRecordError, join_chunks
from thinkbind.captures.sources import STDIN, InputFile, escape_surrogates
from thinkbind.errors import ThinkbindError

if sys.version_info >= (3, 14):
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import zipfile  # also reads members that are compressed with Zstandard

_MAX_DEPTH = 5
_HEAD_BYTES = 512
_DECOMPRESSORS: dict[re.Pattern[bytes], Callable[[IO[bytes]], Any]] = {
    re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"): bz2.open,
    re.compile(rb"\xfd7zXZ\0|\x5d\0\0..\xff{4}", re.DOTALL): lzma.open,
    re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"): zstd.open,  # pzstd starts with a skippable frame
}
_INFLATABLE_STARTS = (GZIP_MAGIC_NUMBER, b"\x78\x9c", b"\x78\xda")  # other zlib headers may start a text
_ZIP_START = re.compile(rb"PK(\x03\x04|\x05\x06)")
_PARQUET_START = re.compile(rb"PAR1\x15")
_TAR_START = re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL)
# These may hold logs, but compress them, so a search of their bytes would prove nothing.
_UNSUPPORTED_CONTAINERS = {
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "RAR",
    b"\x04\x22\x4d\x18": "LZ4",
    b"\xff\x06\0\0sNaPpY": "Snappy",
    b"Obj\x01": "Avro",
    b"\x1f\x9d\x90": "Unix compress",
    b"LZIP\x01": "lzip",
    b"\x89LZO\0": "lzop",
}
_DECODE_ERRORS = (OSError, ValueError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, tarfile.TarError)


class Stream(NamedTuple):
    """The decompressed content of a file or of an archive's member."""

    name: str  # for a member, `ARCHIVE!MEMBER`
    chunks: Iterator[bytes]  # raises `UnreadableRecordError` if the rest cannot be read


def iter_streams(file: InputFile, on_progress: Callable[[int], object]) -> Iterator[Stream]:
    """Yield the streams in `file`. Consume each before the next. `on_progress` receives sizes before decompression."""
    return _Unpacker(file, on_progress).iter_streams(file.name)


def open_input(file: InputFile) -> AbstractContextManager[IO[bytes]]:
    """Open a local or remote file, or standard input."""
    if file.url:
        return remote.open_url(file.url)
    return nullcontext(sys.stdin.buffer) if file.path == STDIN else (file.base_directory / file.path).open("rb")


@contextmanager
def convert_read_errors() -> Iterator[None]:
    """Raise `UnreadableRecordError` for an `OSError`."""
    try:
        yield
    except OSError as error:
        raise UnreadableRecordError(f"cannot read the file: {error.strerror}") from None


class _Unpacker:
    """Unpacks one file. All its layers and members share one `ExpansionLimit`."""

    def __init__(self, file: InputFile, on_progress: Callable[[int], object]) -> None:
        self._file = file
        self._on_progress = on_progress
        self._limit = ExpansionLimit()

    def iter_streams(self, name: str) -> Iterator[Stream]:
        return self._unpack(name, self._read_file(), 0)

    def _open_seekable(self, chunks: Iterator[bytes], depth: int) -> AbstractContextManager[IO[bytes]]:
        """Open a container whose index is at its end. A pipe or a nested container must be buffered for that."""
        if depth > 1 or self._file.size_bytes is None:
            return io.BytesIO(join_chunks(chunks))
        self._on_progress(max(0, self._file.size_bytes - self._limit.input_bytes))
        self._limit.input_bytes = self._file.size_bytes
        return open_input(self._file)

    def _read_file(self) -> Iterator[bytes]:
        if self._file.path == STDIN and sys.stdin is None:
            raise ThinkbindError("standard input is closed")
        with convert_read_errors(), open_input(self._file) as file:
            while chunk := file.read(CHUNK_BYTES):
                self._on_progress(len(chunk))
                self._limit.input_bytes += len(chunk)
                yield chunk

    def _unpack(self, name: str, chunks: Iterator[bytes], depth: int) -> Iterator[Stream]:
        """Yield the streams in `chunks`, which are inside `depth` containers."""
        head, rest = peek_chunks(chunks, _HEAD_BYTES)
        chunks = chain([head], rest)
        try:
            if depth > _MAX_DEPTH:
                raise UnreadableRecordError(f"compression and archives are nested more than {_MAX_DEPTH} levels deep")
            if _TAR_START.match(head):
                yield from self._unpack_tar(name, chunks, depth + 1)
            elif _ZIP_START.match(head):
                yield from self._unpack_zip(name, chunks, depth + 1)
            elif _PARQUET_START.match(head):
                with self._open_seekable(chunks, depth + 1) as source:
                    yield Stream(name, parquet.iter_json_lines(source))
            elif decompressed := _decompress_chunks(name, head, chunks):
                yield from self._unpack(name, self._limit.count_chunks(decompressed), depth + 1)
            else:
                _check_container_support(head)
                yield Stream(name, chunks)
        except UnreadableRecordError as error:  # as an error: the missing part of an archive may be whole files
            yield Stream(name, raise_on_iteration(UnreadableRecordError(error.message)))

    def _unpack_tar(self, name: str, chunks: Iterator[bytes], depth: int) -> Iterator[Stream]:
        with _convert_decode_errors(), tarfile.open(fileobj=open_chunks(chunks), mode="r|") as archive:
            for member in archive:
                if member.isfile():
                    if member.issparse():
                        self._limit.add_output(member.size)
                    member_chunks = _read_decoded_file(partial(archive.extractfile, member))
                    yield from self._unpack(_join_member_name(name, member.name), member_chunks, depth)
            # `tarfile` stops without an error at a missing or corrupt header. Only zeros follow a complete archive.
            trailer = join_chunks(iter(partial(archive.fileobj.read, CHUNK_BYTES), b""))
            if not trailer or trailer.strip(b"\0"):
                raise UnreadableRecordError("the tar archive is damaged or truncated")

    def _unpack_zip(self, name: str, chunks: Iterator[bytes], depth: int) -> Iterator[Stream]:
        with self._open_seekable(chunks, depth) as source, _convert_decode_errors(), zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                if not member.filename.endswith("/"):
                    self._limit.add_output(member.file_size)
                    member_chunks = _read_decoded_file(partial(archive.open, member))
                    yield from self._unpack(_join_member_name(name, member.filename), member_chunks, depth)


def _join_member_name(archive_name: str, member_name: str) -> str:
    return f"{archive_name}!{escape_surrogates(member_name)}"


def _decompress_chunks(name: str, head: bytes, chunks: Iterator[bytes]) -> Iterator[bytes] | None:
    """Return the decompressed `chunks`, or None if their `head` has no known magic number.

    Brotli has none, so the file's `name` must end in `.br`.
    """
    if head.startswith(_INFLATABLE_STARTS):
        return inflate_chunks(chunks, allows_truncation=head.startswith(GZIP_MAGIC_NUMBER))
    for pattern, open_file in _DECOMPRESSORS.items():
        if pattern.match(head):
            return _read_decoded_file(partial(open_file, open_chunks(chunks)))
    return decompress_brotli_chunks(chunks) if name.lower().endswith(".br") and is_brotli_start(head) else None


def _check_container_support(head: bytes) -> None:
    for magic_number, format_name in _UNSUPPORTED_CONTAINERS.items():
        if head.startswith(magic_number):
            raise UnreadableRecordError(f"the {format_name} format is not supported; extract or convert this file")


def _read_decoded_file(open_file: Callable[[], Any]) -> Iterator[bytes]:
    """Yield the chunks of the decompressing file that `open_file` returns."""
    with _convert_decode_errors(), open_file() as file:
        yield from iter(partial(file.read1, CHUNK_BYTES), b"")


@contextmanager
def _convert_decode_errors() -> Iterator[None]:
    """Raise `UnreadableRecordError` for an error of a decompressor or an archive library."""
    try:
        yield
    except EOFError:
        raise UnreadableRecordError(TRUNCATED_MESSAGE) from None
    except RuntimeError:  # from `zipfile`
        raise UnreadableRecordError("the ZIP data is encrypted, or uses an unsupported compression method") from None
    except _DECODE_ERRORS:
        raise UnreadableRecordError(CORRUPT_MESSAGE) from None

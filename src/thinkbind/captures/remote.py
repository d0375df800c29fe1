"""Lists and opens remote files through fsspec, which is an optional dependency."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from thinkbind.captures.records import UnreadableRecordError
from thinkbind.errors import ThinkbindError

# `Path` collapses the two slashes after the scheme. A scheme has at least two letters, unlike a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|\?\S*=\S*")
_HTTP_PREFIXES = ("http://", "https://")


def parse_url(path: Path | str) -> str | None:
    """Return the URL that `path` denotes, or None if it is a local path."""
    if not (match := _URL.fullmatch(str(path))) or os.path.lexists(path):
        return None
    return f"file:///{match[2]}" if match[1] == "file" else f"{match[1]}://{match[2]}"


def redact_url(text: str) -> str:
    """Return `text` without the passwords and query strings of its URLs."""
    return _URL_SECRETS.sub("", text)


def list_files(url: str) -> dict[str, int | None]:
    """Return the URL and size of each file at or below `url`, which may be a glob pattern. Raises `ThinkbindError`."""
    try:
        with _convert_errors():
            filesystem, path = _resolve_url(url)
            if url.startswith(_HTTP_PREFIXES) or filesystem.isfile(path):
                size_bytes = filesystem.size(path)
                # An HTTP server need not support the range requests that seeking uses.
                return {url: None if url.startswith(_HTTP_PREFIXES) else size_bytes}
            entries = filesystem.glob(path, detail=True) if "*" in path else filesystem.find(path, detail=True)
            for name in [name for name, entry in entries.items() if entry["type"] == "directory" and "*" in path]:
                entries.update(filesystem.find(name, detail=True))
    except UnreadableRecordError as error:
        raise ThinkbindError(f"{redact_url(url)}: {error.message}") from None
    # Some file systems omit the URL's authority from their paths.
    root = url.rstrip("/").removesuffix(path.rstrip("/"))
    sizes = {
        filesystem.unstrip_protocol(name) if root == url.rstrip("/") else root + name: entry["size"]
        for name, entry in entries.items()
        if entry["type"] == "file" and not name.endswith("/")
    }
    if not sizes:
        raise ThinkbindError(f"{redact_url(url)}: no files were found")
    return sizes


@contextmanager
def open_url(url: str) -> Iterator[IO[bytes]]:
    """Open the file at `url` for reading. Opening and reading raise `UnreadableRecordError`."""
    with _convert_errors():
        filesystem, path = _resolve_url(url)
        options = {"block_size": 0} if url.startswith(_HTTP_PREFIXES) else {}
        with filesystem.open(path, "rb", **options) as file:
            yield file


def _resolve_url(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path in it."""
    try:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        filesystem, path = url_to_fs(url)
    except ImportError as error:
        message = f"reading a URL needs `pip install 'thinkbind[remote]'`, and the package for its scheme ({error})"
        raise UnreadableRecordError(message) from None
    return filesystem, path


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except (UnreadableRecordError, MemoryError):
        raise
    except Exception as error:  # the clients behind fsspec share no exception class
        raise UnreadableRecordError(f"cannot read the URL: {type(error).__name__}: {redact_url(str(error))}") from None

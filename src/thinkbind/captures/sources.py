"""Lists the files below the paths that the user gave."""

import os
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from thinkbind.captures import remote
from thinkbind.errors import ThinkbindError

STDIN = Path("-")
_BEDROCK_BODY_PATH = re.compile(r"(^|/)data/[0-9a-f-]{36}_(input|output)\.json(\.gz)?$")
_VCS_DIRECTORIES = frozenset({".git", ".hg", ".svn", ".bzr", ".jj", "_darcs", "CVS"})


class InputKind(Enum):
    """How a listed path is treated."""

    CAPTURE = auto()  # must be a capture, so anything unreadable in it is a problem
    CANDIDATE = auto()  # is skipped if it holds no Messages traffic
    EXCLUDED = auto()  # is listed as skipped without being opened


class InputFile(NamedTuple):
    """A path to read, or to list as skipped."""

    path: Path
    kind: InputKind
    size_bytes: int | None = None  # None unless it is a regular file or a remote file of known size
    url: str = ""  # set for a remote file; may hold credentials
    base_directory: Path = Path()  # of a relative `path`

    @property
    def is_process_local(self) -> bool:
        """Whether it is a pipe or a file descriptor, which no other process can be told to read."""
        if self.url or self.kind is InputKind.EXCLUDED:
            return self.url.startswith("memory:")
        return self.size_bytes is None or self.path.as_posix().startswith(("/dev/fd/", "/dev/stdin", "/proc/self/"))

    @property
    def name(self) -> str:
        """The name for reports, which must be valid UTF-8 even if the file name is not."""
        if self.url:
            return remote.redact_url(self.url)
        return "<stdin>" if self.path == STDIN else escape_surrogates(str(self.path))


def escape_surrogates(name: str) -> str:
    """Return the file `name` with escapes for the bytes that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def list_input_files(paths: Iterable[Path | str]) -> list[InputFile]:
    """Return `paths`, with each directory replaced by its entries at any depth, `2.json` before `10.json`.

    A path may be an fsspec URL. A file that is the only path must be a capture.
    Raises `ThinkbindError` for a missing path or an empty directory.
    """
    paths = list(paths)
    files = []
    for path in paths:
        try:
            if url := remote.parse_url(path):
                files += _expand_url(url, is_only_path=len(paths) == 1)
            else:
                files += _expand_path(Path(path), is_only_path=len(paths) == 1)
        except OSError as error:
            raise ThinkbindError(f"{error.filename or path}: {error.strerror}") from None
    return _exclude_bedrock_bodies(files)


def _exclude_bedrock_bodies(files: list[InputFile]) -> list[InputFile]:
    """Exclude the large bodies that Bedrock stores below its logs. They are read through the records that name them."""
    directories = {file.path.parent for file in files}
    return [
        file._replace(kind=InputKind.EXCLUDED)
        if _BEDROCK_BODY_PATH.search(file.path.as_posix()) and file.path.parent.parent in directories
        else file
        for file in files
    ]


def _expand_url(url: str, is_only_path: bool) -> list[InputFile]:
    sizes = remote.list_files(url)
    kind = InputKind.CAPTURE if is_only_path and list(sizes) == [url] else InputKind.CANDIDATE
    files = (InputFile(Path(file_url), kind, size_bytes, file_url) for file_url, size_bytes in sizes.items())
    return sorted(files, key=_compute_natural_sort_key)


def _build_local_file(path: Path, kind: InputKind) -> InputFile:
    return InputFile(path, kind, path.stat().st_size if path.is_file() else None)


def _expand_path(path: Path, is_only_path: bool) -> list[InputFile]:
    if path == STDIN:
        return [InputFile(path, InputKind.CAPTURE)]
    if not path.is_dir():
        path.stat()  # raises if the file is missing
        return [_build_local_file(path, InputKind.CAPTURE if is_only_path else InputKind.CANDIDATE)]
    if not (files := sorted(_iter_directory(path), key=_compute_natural_sort_key)):
        raise ThinkbindError(f"{path}: this directory has no files")
    return files


def _iter_directory(root: Path) -> Iterator[InputFile]:
    """Yield the entries below `root`. Symbolic links are followed, and each target is yielded once."""
    pending = [root]
    visited = {os.path.realpath(root)}
    while pending:
        for path in sorted(pending.pop().iterdir(), key=lambda entry: (entry.is_symlink(), entry)):
            if (target := os.path.realpath(path)) in visited:
                continue
            visited.add(target)
            if path.is_dir() and path.name not in _VCS_DIRECTORIES:
                pending.append(path)
            else:  # opening a pipe or a device could block
                yield _build_local_file(path, InputKind.CANDIDATE if path.is_file() else InputKind.EXCLUDED)


def _compute_natural_sort_key(file: InputFile) -> tuple[list[str | int], Path]:
    parts = re.split(r"(\d+)", file.path.as_posix().casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.path

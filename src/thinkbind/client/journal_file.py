"""A journal's file: the single-writer lock, durable appends, and atomic replacement.

Where `flock` exists, the lock is on the file itself, so it holds under every name of that file and leaves nothing on
disk. Windows cannot read a locked range or replace an open file, so without `flock` the lock is a `.lock` sibling.
Either lock ends with its process.
"""

import os
import tempfile
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Literal

import filelock

_SIBLING_KINDS = ("cut", "draft")
# Where the operating system has no lock, one attempt removes a dead process's lock file and the next acquires it.
_LOCK_FILE_TIMEOUT_SECONDS = 0.2


class JournalFile:
    """Methods raise `OSError`; it is a `BlockingIOError` if another writer holds the lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(path))
        self.size_bytes = 0
        # Differs from `path` if the caller named a symbolic link.
        self._named_path = Path(os.path.realpath(Path(path).parent), Path(path).name)
        self._version: tuple[int, ...] = ()  # of the file after the last read or write
        self._file: FileIO | None = None
        self._lock_file: filelock.BaseFileLock | None = None

    def open_and_read(self) -> bytes:
        """Open and lock the existing file, and return its content."""
        self.path.stat()  # report a missing journal before a lock file is created for it
        self._acquire_lock_file()
        self._file = FileIO(self.path, "r+")
        _lock_descriptor(self._file)
        if not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
            raise BlockingIOError  # its writer replaced it after it was opened here
        data = self._file.readall()
        self._record_size(len(data))
        return data

    def has_changed(self) -> bool:
        """Return whether another program wrote to, replaced, renamed or deleted the file since it was last used."""
        try:
            return _get_version(self._resolve_path().stat()) != self._version
        except (FileNotFoundError, NotADirectoryError):
            return True

    def reopen(self, is_expected: Callable[[bytes], bool]) -> bool:
        """Continue with the file that now has the journal's path, if `is_expected` accepts its content.

        Returns whether it did. Any other file is not modified.
        """
        assert self._file
        path = self._resolve_path()
        if not path.is_file():
            return False
        file = FileIO(path, "r+")
        try:
            if not is_expected(data := file.readall()):
                return False
            if not os.path.sameopenfile(file.fileno(), self._file.fileno()):
                _lock_descriptor(file)
                self._file, file = file, self._file
        finally:
            file.close()
        self.path = path
        path.chmod(0o600)
        self._record_size(len(data))
        if not data.endswith(b"\n"):
            self.append_bytes(b"\n")
        return True

    def close(self) -> None:
        """Close the file and release the lock."""
        if self._file:
            self._file.close()
        if self._lock_file:
            self._lock_file.release()

    def append_bytes(self, data: bytes) -> None:
        """Append `data`, and flush it to disk."""
        assert self._file
        self._file.seek(self.size_bytes)
        _write_and_sync(self._file, data)
        self._record_size(self.size_bytes + len(data))

    def truncate_to(self, size_bytes: int) -> None:
        """Discard everything after the first `size_bytes` bytes."""
        assert self._file
        self.size_bytes = size_bytes
        self._file.truncate(size_bytes)
        self._record_size(size_bytes)

    def replace_content(self, data: bytes) -> None:
        """Atomically replace the open file with `data`. If none is open, create it or raise `FileExistsError`."""
        draft, draft_path = self._create_sibling("draft")
        try:
            _lock_descriptor(draft)
            _write_and_sync(draft, data)
            if filelock.has_fcntl:
                self._install_draft(draft_path)
            else:
                draft.close()
                draft = self._install_closed_draft(draft_path)
        except BaseException:
            draft.close()
            raise
        finally:
            draft_path.unlink(missing_ok=True)
        if self._file:
            self._file.close()
        self._file = draft
        self._record_size(len(data))
        _sync_directory(self.path.parent)

    def save_truncated_line(self, line: bytes) -> Path:
        """Write `line` to a new sibling file, and return its path."""
        file, path = self._create_sibling("cut")
        with file:
            _write_and_sync(file, line)
        return path

    def list_leftovers(self) -> list[Path]:
        """Return the sibling files that killed writers left: truncated lines and unfinished replacements."""
        prefixes = tuple(f"{self.path.name}.{kind}-" for kind in _SIBLING_KINDS)
        return [path for path in self.path.parent.iterdir() if path.name.startswith(prefixes)]

    def _resolve_path(self) -> Path:
        """Return `path`, or the path of the symbolic link to it if a program such as `sed -i` made that a file."""
        named_path = self._named_path
        is_link_replaced = named_path != self.path and named_path.is_file() and not named_path.is_symlink()
        return named_path if is_link_replaced else self.path

    def _record_size(self, size_bytes: int) -> None:
        """Set `size_bytes`, and record the file's current version for `has_changed`."""
        assert self._file
        self.size_bytes = size_bytes
        self._version = _get_version(os.fstat(self._file.fileno()))

    def _install_draft(self, draft_path: Path) -> None:
        if self._file:
            draft_path.replace(self.path)
        else:
            os.link(draft_path, self.path)  # unlike `replace`, this fails if the path exists

    def _install_closed_draft(self, draft_path: Path) -> FileIO:
        """Install the draft while neither file is open, as Windows requires, and return the new file."""
        if self._file:
            self._file.close()
        elif self.path.exists():
            raise FileExistsError
        else:
            self._acquire_lock_file()
        try:
            self._install_draft(draft_path)
        except BaseException:
            if self._file:
                self._file = FileIO(self.path, "r+")
            else:
                self.close()
            raise
        return FileIO(self.path, "r+")

    def _acquire_lock_file(self) -> None:
        if filelock.has_fcntl:
            return
        self._lock_file = filelock.FileLock(f"{self.path}.lock", thread_local=False)
        try:
            self._lock_file.acquire(timeout=_LOCK_FILE_TIMEOUT_SECONDS)
        except filelock.Timeout:
            raise BlockingIOError from None

    def _create_sibling(self, kind: Literal["cut", "draft"]) -> tuple[FileIO, Path]:
        """Create a file with mode 0600 and a unique name beside the journal."""
        descriptor, name = tempfile.mkstemp(prefix=f"{self.path.name}.{kind}-", dir=self.path.parent)
        return FileIO(descriptor, "r+"), Path(name)


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _lock_descriptor(file: FileIO) -> None:
    if filelock.has_fcntl and not filelock.lock_descriptor(file.fileno(), blocking=False):
        raise BlockingIOError


def _write_and_sync(file: FileIO, data: bytes) -> None:
    remaining = memoryview(data)
    while remaining:
        remaining = remaining[file.write(remaining) :]
    os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    """Flush a new directory entry to disk. Windows cannot open a directory, and has no `O_DIRECTORY`."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

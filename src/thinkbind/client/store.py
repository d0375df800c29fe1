"""Stores a conversation's events in a journal file or in memory, and keeps the state that they produce."""

import codecs
import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Lock

from thinkbind.captures.formats.values import is_truncated_json
from thinkbind.client.journal_file import JournalFile
from thinkbind.errors import ThinkbindError
from thinkbind.journal import lines
from thinkbind.journal.events import Event
from thinkbind.journal.state import JournalReplay, JournalState

_log = logging.getLogger("thinkbind")


class JournalStore:
    """Keeps `state` equal to the result of replaying the stored lines. Call `load_events` or `write_events` first."""

    state: JournalState
    _file: JournalFile | None = None

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        """If `path` is None, nothing is written to disk."""
        self.closed = False
        self._file = None if path is None else JournalFile(path)
        self._checksum = 0
        self._write_lock = Lock()

    def __del__(self) -> None:
        self.close()

    @property
    def path(self) -> Path | None:
        """The journal's path with symbolic links resolved, or None in memory."""
        return self._file.path if self._file else None

    def close(self) -> None:
        """Release the journal. Later writes raise `ThinkbindError`."""
        self.closed = True
        if self._file:
            self._file.close()

    def check_open(self) -> None:
        """Raise `ThinkbindError` if the store is closed."""
        if self.closed:
            raise ThinkbindError("this conversation is closed")

    def check_writable(self) -> None:
        """Raise `ThinkbindError` if the store is closed, or if its path no longer holds the events written so far."""
        with self._write_lock:
            self.check_open()
            self._verify_file()

    def commit_event(self, event: Event) -> None:
        """Append `event`, flush it to disk and apply it to `state`. If this raises, neither has changed."""
        with self._write_lock:
            self.check_open()
            self._verify_file()
            previous_checksum = self._checksum
            previous_size = self._file.size_bytes if self._file else 0
            line, checksum = lines.encode_line(event, previous_checksum)
            restore_state = self.state.create_rollback()
            try:
                if self._file:
                    with self._translate_os_errors():
                        self._file.append_bytes(line)
                        if self._file.has_changed():
                            raise self._build_changed_error()
                self._checksum = checksum
                self.state.apply_event(event)
            except BaseException:  # a full disk, or Ctrl-C: roll back both the file and the state
                self._checksum = previous_checksum
                restore_state()
                if self._file:
                    with self._translate_os_errors():
                        self._file.truncate_to(previous_size)
                raise

    def write_events(self, events: Sequence[Event]) -> None:
        """Create the journal from `events`, or replace all of it. A kill leaves the old file or the new one."""
        self.check_open()
        replay = JournalReplay()
        encoded_lines = []
        for event in events:
            line, _ = lines.encode_line(event, replay.checksum or 0)
            encoded_lines.append(line)
            replay.apply(replay.read(line))
        with self._write_lock, self._translate_os_errors():
            if self._file:
                self._file.replace_content(b"".join(encoded_lines))
            self._set_state(replay)

    def load_events(self) -> None:
        """Open, lock and replay an existing journal. A truncated last line is moved to a sibling file."""
        assert self._file
        with self._translate_os_errors():
            try:
                self._replay_file(self._file)
            except BaseException:
                self.close()
                raise

    def has_match_on_disk(self, pattern: re.Pattern[str]) -> bool:
        """Return whether `pattern` matches in the journal or in one of its leftover files."""
        with self._translate_os_errors():
            paths = [self._file.path, *self._file.list_leftovers()] if self._file else []
            return any(pattern.search(path.read_text("utf-8", "replace")) for path in paths)

    def remove_leftovers(self) -> None:
        """Delete the files that killed writers left beside the journal."""
        with self._translate_os_errors():
            for path in self._file.list_leftovers() if self._file else ():
                path.unlink()

    def _verify_file(self) -> None:
        """Continue with a replacement of the file that has the same events. Raise `ThinkbindError` for any other."""
        with self._translate_os_errors():
            if self._file and self._file.has_changed() and not self._file.reopen(self._has_same_events):
                raise self._build_changed_error()

    def _has_same_events(self, data: bytes) -> bool:
        try:
            return self._replay_lines(_split_lines(data)).checksum == self._checksum
        except ThinkbindError:
            return False

    def _build_changed_error(self) -> ThinkbindError:
        return ThinkbindError(
            f"{self.path}: the journal was changed, replaced, renamed or deleted while it was open, so nothing more is "
            "stored; restore the file, or call `fork(path)` to save the whole conversation to a new journal"
        )

    def _replay_lines(self, encoded_lines: list[bytes]) -> JournalReplay:
        replay = JournalReplay()
        for line_number, line in enumerate(encoded_lines, 1):
            try:
                if line.strip():
                    replay.apply(replay.read(line))
            except lines.JournalLineError as error:
                raise ThinkbindError(f"{self.path}:{line_number}: {error}") from None
        return replay

    def _replay_file(self, file: JournalFile) -> None:
        data = file.open_and_read()
        *complete_lines, last_line = _split_lines(data)
        # A kill leaves the start of a line, and a power failure may leave zero bytes.
        is_truncated = bool(complete_lines) and is_truncated_json(last_line.strip().rstrip(b"\0") or b"{")
        self._set_state(self._replay_lines(complete_lines if is_truncated else [*complete_lines, last_line]))
        file.path.chmod(0o600)
        if is_truncated:
            saved_path = file.save_truncated_line(last_line)
            file.truncate_to(len(data.rstrip()) - len(last_line))
            _log.warning("%s: its last line was truncated, and has been moved to %s", file.path, saved_path.name)
        elif not data.endswith(b"\n"):
            file.append_bytes(b"\n")

    def _set_state(self, replay: JournalReplay) -> None:
        if replay.state is None:
            raise ThinkbindError(f"{self.path}: the file is empty, so it is not a conversation's journal")
        self.state = replay.state
        self._checksum = replay.checksum or 0

    @contextlib.contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise ThinkbindError(f"{self.path}: the file exists; use `open` to resume a conversation") from None
        except BlockingIOError:
            raise ThinkbindError(f"{self.path}: another writer has this conversation open; close that first") from None
        except OSError as error:
            raise ThinkbindError(f"{self.path}: {error.strerror}") from None


def _split_lines(data: bytes) -> list[bytes]:
    return data.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\n")

"""The key ring: a file that only its owner can read. The newest active key encrypts, and every key decrypts."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from msgspec import Meta, Struct

from thinkbind.errors import ThinkbindError
from thinkbind.home import get_home_directory
from thinkbind.protocol.body import DECODE_ERRORS

KEY_ID_SIZE = 4
_RELOAD_INTERVAL_SECONDS = 1.0


class RingKey(Struct, frozen=True):
    """An AES-256 key, and the time from which it seals new signatures. Its `repr` omits the secret."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{8}\\Z")]
    secret: Annotated[bytes, Meta(min_length=32, max_length=32)]
    seals_from: Annotated[datetime, Meta(tz=True)]

    def __repr__(self) -> str:
        return f"RingKey({self.id})"


class _RingFile(Struct):
    """The JSON schema of `keys.json`."""

    version: Literal[1]
    keys: Annotated[list[RingKey], Meta(min_length=1)]


def _generate_key(delay: float = 0) -> RingKey:
    return RingKey(os.urandom(KEY_ID_SIZE).hex(), os.urandom(32), datetime.now(timezone.utc) + timedelta(seconds=delay))


class KeyRing:
    """The keys in the file at `path`, which is created if it does not exist.

    The file is reloaded periodically, so a rotation reaches every process that shares it.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or get_home_directory() / "keys.json"
        self.keys: list[RingKey] = []
        self.generation = 0  # incremented whenever `keys` changes
        self._ciphers: dict[bytes, AESGCMSIV] = {}
        if not os.path.exists(self.path):  # noqa: PTH110 (`Path.exists` raises if the directory is unreadable)
            self._write_keys([_generate_key()], os.link)
        self._load_keys()

    def refresh(self) -> None:
        """Reload the file if `_RELOAD_INTERVAL_SECONDS` have passed since it was last read."""
        if time.monotonic() >= self._reload_deadline:
            self._try_load_keys()

    def find_cipher(self, key_id: bytes) -> AESGCMSIV | None:
        """Return the cipher for `key_id`, or None if the ring has no such key even after a reload."""
        if key_id not in self._ciphers:
            self._try_load_keys()  # another worker may already seal with a new key
        return self._ciphers.get(key_id)

    def rotate_key(self, delay: float = 0) -> RingKey:
        """Add and return a key that starts to seal in `delay` seconds, the time needed to distribute the file."""
        key = _generate_key(delay)
        with self._edit_keys() as keys:
            keys.append(key)
        return key

    def retire_key(self, key_id: str) -> None:
        """Remove the key `key_id`. Signatures that it sealed can no longer be opened."""
        with self._edit_keys() as keys:
            if key_id == self.sealing_key.id:
                raise ThinkbindError(f"key {key_id} is the current sealing key; rotate first")
            if key_id not in (key.id for key in keys):
                raise ThinkbindError(f"{self.path} has no key {key_id!r}")
            keys[:] = [key for key in keys if key.id != key_id]

    @contextmanager
    def _edit_keys(self) -> Iterator[list[RingKey]]:
        """Yield the file's keys for modification, then write them back.

        A lock excludes other processes: a concurrent write could lose a key that has already sealed signatures.
        """
        import filelock  # only a change needs it, and importing it would slow every server's startup

        # The operating system releases this lock if the process dies. The empty lock file is not deleted.
        lock = filelock.FileLock(f"{self.path}.lock", timeout=0, mode=0o600)
        try:
            self.path.parent.stat()  # filelock would recreate a deleted directory, without mode 0700
            lock.acquire()
        except filelock.Timeout:
            raise ThinkbindError(f"another process is changing the key ring {self.path}; retry when it ends") from None
        except OSError as error:
            raise self._build_write_error(error) from None
        try:
            self._load_keys()
            keys = list(self.keys)
            yield keys
            self._write_keys(keys, os.replace)
            self._load_keys()
        finally:
            lock.release()

    def _write_keys(self, keys: list[RingKey], publish: Callable[[Path, Path], None]) -> None:
        """Write `keys` to a temporary file with mode 0600, then call `publish(temporary_path, self.path)`."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as directory:
                temporary_path = Path(directory, "keys")
                with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(msgspec.json.format(msgspec.json.encode(_RingFile(1, keys))) + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
                publish(temporary_path, self.path)
        except OSError as error:
            # If several processes create the ring concurrently, the first link succeeds and all load that file.
            if not (isinstance(error, FileExistsError) and self.path.is_file()):
                raise self._build_write_error(error) from None

    def _build_write_error(self, error: OSError) -> ThinkbindError:
        message = f"cannot write the key ring {self.path}: {error.strerror}"
        return ThinkbindError(f"{message}; set THINKBIND_HOME to a writable directory")

    def _try_load_keys(self) -> None:
        try:
            self._load_keys()
        except ThinkbindError:  # the file may be partly copied; the keys already loaded stay in use
            self._reload_deadline = time.monotonic() + _RELOAD_INTERVAL_SECONDS

    def _load_keys(self) -> None:
        try:
            keys = msgspec.json.decode(self.path.read_text("utf-8-sig"), type=_RingFile).keys
        except (OSError, *DECODE_ERRORS) as error:
            raise ThinkbindError(f"cannot read the key ring {self.path}: {error}") from None
        if keys != self.keys:
            self.keys = keys
            self.generation += 1
            self._ciphers = {bytes.fromhex(key.id): AESGCMSIV(key.secret) for key in keys}
        now = datetime.now(timezone.utc)
        self.sealing_key = next((key for key in reversed(keys) if key.seals_from <= now), keys[0])
        self.sealing_id = bytes.fromhex(self.sealing_key.id)
        self.sealing_cipher = self._ciphers[self.sealing_id]
        self._reload_deadline = time.monotonic() + _RELOAD_INTERVAL_SECONDS

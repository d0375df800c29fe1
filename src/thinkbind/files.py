"""Reads small user-written files, such as configuration and rules files."""

from pathlib import Path
from typing import TypeVar

import msgspec

from thinkbind.errors import ThinkbindError

T = TypeVar("T")


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path` without a byte order mark. Raises `ThinkbindError` if it is unreadable."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ThinkbindError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ThinkbindError(f"{path}: not UTF-8 text") from None


def read_toml(path: Path, schema: type[T]) -> T:
    """Decode the TOML file at `path` as the type `schema`. Raises `ThinkbindError` if it is unreadable or invalid."""
    try:
        return msgspec.toml.decode(read_text(path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ThinkbindError(f"{path}: {error}") from None

"""Generates random tokens, and ids in the API's format."""

import os
import struct
import sys

TOKEN_SIZE = 12
_BATCH = struct.Struct(f"{TOKEN_SIZE}s" * 256)
_tokens: list[bytes] = []

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_tokens.clear)


def generate_token() -> bytes:
    """Return `TOKEN_SIZE` random bytes. `os.urandom` is called in batches, because each reply needs several tokens."""
    while True:
        try:
            return _tokens.pop()
        except IndexError:
            _tokens.extend(_BATCH.unpack(os.urandom(_BATCH.size)))


def generate_id(prefix: str) -> str:
    """Return a random id that starts with `prefix` and an underscore."""
    return f"{prefix}_{generate_token().hex()}"

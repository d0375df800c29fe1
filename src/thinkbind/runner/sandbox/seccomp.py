"""Builds the seccomp filter that blocks the host's interfaces that no namespace isolates."""

import errno
import platform
import struct
from typing import NamedTuple

_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_RETURN_ERRNO = 0x00050000
# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FIRST_ARGUMENT_OFFSET = 16
_AF_VSOCK = 40


class _Architecture(NamedTuple):
    audit_id: int
    socket_number: int
    blocked_numbers: tuple[int, ...]  # add_key, request_key, keyctl, and io_uring_setup, which can create sockets


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 41, (248, 249, 250, 425)),
    "aarch64": _Architecture(0xC00000B7, 198, (217, 218, 219, 425)),
}


def build_seccomp_filter() -> bytes | None:
    """Return a BPF program that blocks VM sockets and kernel keyrings, or None on an unknown architecture."""
    if not (architecture := _ARCHITECTURES.get(platform.machine())):
        return None
    # Each instruction is (opcode, offset if true, offset if false, operand).
    instructions = [
        (_LOAD_WORD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, architecture.audit_id),
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD_WORD, 0, 0, _NUMBER_OFFSET),
    ]
    for number in architecture.blocked_numbers:
        instructions += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _RETURN_ERRNO | errno.ENOSYS)]
    instructions += [
        (_JUMP_IF_EQUAL, 0, 3, architecture.socket_number),
        (_LOAD_WORD, 0, 0, _FIRST_ARGUMENT_OFFSET),
        (_JUMP_IF_EQUAL, 0, 1, _AF_VSOCK),
        (_RETURN, 0, 0, _RETURN_ERRNO | errno.EAFNOSUPPORT),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)

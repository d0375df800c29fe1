"""`RepairRecord`: one stored row of repair state. This module does not import SQLAlchemy."""

from typing import NamedTuple


class RepairRecord(NamedTuple):
    """The state of one reply, as its difference from an earlier record of the same conversation. It is immutable."""

    id: bytes
    lookup_key: bytes  # a hash of the credential and of what identifies the reply in a later request
    conversation: bytes
    created: float
    data: bytes

    @property
    def size_bytes(self) -> int:
        """The approximate space that the record takes, with its keys and indexes."""
        return len(self.data) + 250

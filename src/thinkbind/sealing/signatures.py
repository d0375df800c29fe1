"""The signature format.

    base64( version (1) | key id (4) | nonce (12) | AES-256-GCM-SIV( MessagePack array ) )

The version, the key id, the realm and the block's type are the associated data. A signature is therefore invalid on
another type of block, and a server with a real model rejects the simulator's signatures.
"""

from binascii import a2b_base64, b2a_base64
from typing import Literal, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from msgspec import Struct

from thinkbind.binding.history import Block
from thinkbind.binding.records import CompactionBinding, LookupFailure, ThinkingBinding
from thinkbind.protocol.ids import TOKEN_SIZE, generate_token
from thinkbind.sealing.keyring import KEY_ID_SIZE, KeyRing

T = TypeVar("T")

_VERSION = b"\x01"
_HEADER_SIZE = len(_VERSION) + KEY_ID_SIZE
_CIPHERTEXT_OFFSET = _HEADER_SIZE + TOKEN_SIZE


class SealedThinking(Struct, array_like=True, gc=False):
    """The payload of a thinking block's signature. It is stored as an array, so the field order is fixed."""

    binding: ThinkingBinding
    reasoning: str


class SealedCompaction(Struct, array_like=True, gc=False):
    """The payload of an on-demand compaction block's signature. It is stored as an array, so the field order is fixed.

    The digests are those of the block's visible fields, which the client must resend unchanged.
    """

    binding: CompactionBinding
    content_digest: bytes
    tool_changes_digest: bytes


_encode_payload = msgspec.msgpack.Encoder().encode
_THINKING_DECODER = msgspec.msgpack.Decoder(SealedThinking)
_COMPACTION_DECODER = msgspec.msgpack.Decoder(SealedCompaction)


class Sealer:
    """Encrypts payloads into signatures and decrypts them. A signature opens only in the `realm` that sealed it."""

    def __init__(self, ring: KeyRing, realm: Literal["simulator", "backend"] = "simulator") -> None:
        self.ring = ring
        self._realm = f"{realm}:".encode()

    def seal(self, kind: str, payload: SealedThinking | SealedCompaction) -> str:
        """Return a new signature that holds `payload`, for a block of type `kind`."""
        header = _VERSION + self.ring.sealing_id
        nonce = generate_token()
        ciphertext = self.ring.sealing_cipher.encrypt(
            nonce, _encode_payload(payload), header + self._realm + kind.encode()
        )
        return b2a_base64(header + nonce + ciphertext, newline=False).decode()

    def open_thinking(self, kind: str, signature: str) -> SealedThinking | None:
        """Return the payload of `signature` on a thinking block of type `kind`, or None if it is invalid."""
        return self._open_signature(kind, signature, _THINKING_DECODER)

    def open_compaction(self, signature: str) -> SealedCompaction | None:
        """Return the payload of `signature` on a compaction block, or None if it is invalid."""
        return self._open_signature("compaction", signature, _COMPACTION_DECODER)

    def lookup_binding(self, block: Block) -> ThinkingBinding | CompactionBinding | LookupFailure:
        """Return the binding in the signature of `block`, or `LookupFailure.INVALID`."""
        if block.kind == "compaction":
            summary = self.open_compaction(block.signature)
            return summary.binding if summary else LookupFailure.INVALID
        sealed = self.open_thinking(block.kind, block.signature)
        return sealed.binding if sealed else LookupFailure.INVALID

    def _open_signature(self, kind: str, signature: str, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
        """Decrypt and decode `signature`. Return None for every kind of failure."""
        try:
            token = a2b_base64(signature)
            # Blocks are identified by their signature string, so accept only the canonical base64 encoding.
            if token[:1] != _VERSION or b2a_base64(token, newline=False).decode() != signature:
                return None
            header = token[:_HEADER_SIZE]
            cipher = self.ring.find_cipher(header[1:])
            if cipher is None:
                return None
            associated_data = header + self._realm + kind.encode()
            nonce = token[_HEADER_SIZE:_CIPHERTEXT_OFFSET]
            return decoder.decode(cipher.decrypt(nonce, token[_CIPHERTEXT_OFFSET:], associated_data))
        except (ValueError, InvalidTag, msgspec.DecodeError):
            return None

"""thinkbind's own signatures and their key ring. The vendor's signatures are opaque and are not handled here."""

from thinkbind.sealing.keyring import KeyRing, RingKey
from thinkbind.sealing.signatures import SealedCompaction, SealedThinking, Sealer

__all__ = ["KeyRing", "RingKey", "SealedCompaction", "SealedThinking", "Sealer"]

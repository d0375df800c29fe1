"""`OmittedInsertions`: tells analysis which blocks disappeared because of a fallback, and not because of the client."""

from collections.abc import Iterable

from msgspec import Raw

from thinkbind.cache import Cache
from thinkbind.rewrite.client_request import digest_raw_message, encode_message
from thinkbind.rewrite.messages import build_text_block
from thinkbind.rewrite.state import SentTurn

_MAX_DIGESTS = 100_000


class OmittedInsertions:
    """The digests of the blocks that repair had inserted, and left out of a later request. Thread-safe."""

    def __init__(self) -> None:
        self._digests = Cache[bytes, bool](_MAX_DIGESTS)

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, bytes) and bool(self._digests.get(digest))

    def add_turns(self, turns: Iterable[SentTurn]) -> None:
        """Add the blocks that repair had inserted in or after `turns`."""
        for turn in turns:
            messages = [Raw(directive.message) for directive in turn.directives]
            if turn.notes:
                messages.append(encode_message("user", list(map(build_text_block, turn.notes))))
            for message in messages:
                for digest in digest_raw_message(message).digests:
                    self._digests.put(digest, True)

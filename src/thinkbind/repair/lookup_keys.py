"""The keys under which the state of a reply is saved, and found again from a later request."""

from collections.abc import Iterable, Mapping, Sequence

from blake3 import blake3

from thinkbind.repair.options import RepairOptions
from thinkbind.rewrite.client_request import ClientRequest, ClientTurn

_KEY_SIZE = 20
_MAX_THINKING_KEYS = 64
_MAX_CONTENT_KEYS = 16


class LookupKeys:
    """Computes keys that depend on the credentials in `headers`, so that no other credential finds the state.

    A key does not reveal the credential, since its other input is a signature or an id that is not stored.
    """

    def __init__(self, headers: Mapping[bytes, bytes], options: RepairOptions) -> None:
        authorization = b"" if options.ignores_bearer_token else headers.get(b"authorization", b"")
        # A dry run's state describes requests that were never sent.
        mode = b"dry run" if options.is_dry_run else b""
        scope = b"\n".join((headers.get(b"x-api-key", b""), headers.get(b"api-key", b""), authorization, mode))
        self._scope = blake3(scope, derive_key_context="thinkbind repair state 1").digest()

    def list_thinking_keys(self, thinking_ids: Sequence[bytes]) -> list[bytes]:
        """Return the keys of the newest thinking blocks in `thinking_ids`, newest first."""
        return [self._compute_key(b"thinking:", block_id) for block_id in reversed(thinking_ids[-_MAX_THINKING_KEYS:])]

    def compute_thread_key(self, message_id: str) -> bytes:
        """Return the key of the reply `message_id`, which a thread's continuation names."""
        return self._compute_key(b"thread:", message_id.encode())

    def list_content_keys(self, request: ClientRequest) -> list[bytes]:
        """Return the keys of the replies after the last thinking block of `request`, newest first."""
        turns = _list_turns_from_last_thinking(request.history.turns)
        ends = [index + 1 for index, turn in enumerate(turns) if index and turn.digested.role == "assistant"]
        return [self._compute_turns_key(turns[:end]) for end in reversed(ends[-_MAX_CONTENT_KEYS:])]

    def compute_content_key(self, request: ClientRequest, reply_turns: list[ClientTurn]) -> bytes:
        """Return the key of a reply without thinking: the last thinking block, and all content from there on."""
        return self._compute_turns_key(_list_turns_from_last_thinking(request.history.turns) + reply_turns)

    def _compute_turns_key(self, turns: Iterable[ClientTurn]) -> bytes:
        return self._compute_key(b"content:", b"".join([b"".join(turn.digested.digests) for turn in turns]))

    def _compute_key(self, kind: bytes, identifier: bytes) -> bytes:
        return blake3(kind + identifier, key=self._scope).digest(_KEY_SIZE)


def _list_turns_from_last_thinking(turns: list[ClientTurn]) -> list[ClientTurn]:
    start = next((index for index in reversed(range(len(turns))) if turns[index].digested.thinking_ids), len(turns))
    return turns[start:]

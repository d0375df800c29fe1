"""`RepairState`: what was sent for one reply, and what the client had asked for. It is immutable.

It holds digests, and only the text that repair may resend. Tool calls, tool results, media and thinking are always
taken from the client's current request, so repair cannot resend one that the client removed.
"""

from collections.abc import Iterable
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.protocol.body import Json
from thinkbind.rewrite.client_request import ClientTurn, History, MessageDigester, encode_message
from thinkbind.rewrite.fallback import RepairKind

BLOCK_END = ""  # in a tuple of lines, follows the last line of each block


class Refusal(IntEnum):
    """What the upstream has refused in a conversation. Each value includes the lower ones."""

    NONE = 0
    REPAIRS = 1
    CONTROLS = 2  # even "drop_block" and its beta


class Directive(Struct, frozen=True, array_like=True):
    """A system message that repair inserted."""

    message: bytes  # JSON
    kinds: tuple[RepairKind, ...]
    beta: str = ""  # that it needs
    after_digest: bytes = b""  # of the block that it follows inside a paused reply; empty if it follows its turn


class SentTurn(Struct, frozen=True, array_like=True):
    """One turn as it was sent, and what repair added to it."""

    role: str
    digests: tuple[bytes, ...]  # without `notes` and `directives`
    thinking_ids: tuple[bytes, ...] = ()
    other_block_count: int = 0  # of the blocks that are not text
    texts: tuple[tuple[bytes, bytes], ...] = ()  # the digest and the JSON of each text block that may be restored
    client_digests: tuple[bytes, ...] | None = None  # of a user turn that the client has edited, as it last sent it
    notes: tuple[str, ...] = ()  # the texts that repair appended to a user turn
    directives: tuple[Directive, ...] = ()

    @classmethod
    def from_client_turn(cls, turn: ClientTurn, stores_user_text: bool) -> "SentTurn":
        """Return the record of `turn`, sent as it is."""
        digested = turn.digested
        texts: tuple[tuple[bytes, bytes], ...] = ()
        if digested.role == "assistant" or (stores_user_text and digested.role == "user"):
            texts = tuple((block.digest, bytes(raw)) for block, raw in turn.list_blocks() if block.kind == "text")
        other_block_count = sum(block.kind != "text" for block in digested.iter_blocks())
        return cls(digested.role, digested.digests, digested.thinking_ids, other_block_count, texts)

    @property
    def is_unchanged(self) -> bool:
        """Whether repair has added nothing to this turn, and the client has not edited its text."""
        return not (self.notes or self.directives) and self.client_digests is None


class RepairState(Struct, frozen=True, kw_only=True):
    """The state after one request, or after its reply. The default constrains nothing."""

    is_bound: bool = False  # if false, the model recorded no prefix, so no thinking depends on the fields below

    system: tuple[str, ...] = ()  # the lines of the `system` that was sent
    system_digest: bytes = b""
    is_system_plain: bool = True  # its blocks have only text, so `system` reproduces them
    prompt: tuple[str, ...] = ()  # the lines of the client's latest `system`, which the updates add up to
    prompt_digest: bytes = b""
    needs_whole_prompt: bool = False  # a compaction has summarized an update, which therefore no longer applies

    tools: tuple[bytes, ...] = ()  # the JSON of each definition that was sent in `tools`
    client_tools_digest: bytes = b""  # of the client's `tools` that the tool changes add up to

    compaction_digest: bytes = b""  # of the compaction block that `turns` follow
    turns: tuple[SentTurn, ...] = ()

    may_fail: bool = False  # the history may hold thinking that an unrepaired edit has invalidated
    refusal: Refusal = Refusal.NONE
    # A thread's continuation has to repeat these two.
    added_betas: tuple[str, ...] = ()
    sets_drop_block: bool = False

    def has_any_block(self, thinking_ids: Iterable[bytes]) -> bool:
        """Return whether one of `thinking_ids` is in `turns`."""
        ids = set(thinking_ids)
        return any(not ids.isdisjoint(turn.thinking_ids) for turn in reversed(self.turns))

    def remove_summarized_turns(self, count: int, compaction_digest: bytes) -> "RepairState":
        """Return the state in which a compaction block has replaced the first `count` turns."""
        kinds = {kind for turn in self.turns[:count] for directive in turn.directives for kind in directive.kinds}
        return replace(
            self,
            turns=self.turns[count:],
            compaction_digest=compaction_digest,
            needs_whole_prompt=self.needs_whole_prompt or RepairKind.SYSTEM in kinds,
            client_tools_digest=b"",
        )

    def append_history(self, history: History, stores_user_text: bool) -> "RepairState":
        """Return the state after `history` was sent, or received, as it is."""
        state = self
        if history.compaction:
            state = self.remove_summarized_turns(len(self.turns), history.compaction.digested.digest)
        turns = list(state.turns)
        for client_turn in history.turns:
            turn = SentTurn.from_client_turn(client_turn, stores_user_text)
            if turns and turns[-1].role == turn.role:  # the continuation of a paused reply
                paused = turns.pop()
                turn = replace(
                    paused,
                    digests=paused.digests + turn.digests,
                    thinking_ids=paused.thinking_ids + turn.thinking_ids,
                    texts=paused.texts + turn.texts,
                )
            turns.append(turn)
        return replace(state, turns=tuple(turns))


def parse_reply(reply: Json, digester: MessageDigester) -> History:
    """Return the content of the message `reply` as a history of at most one turn."""
    return digester.parse_history([encode_message("assistant", reply["content"])])

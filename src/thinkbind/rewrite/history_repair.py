"""Aligns the client's turns with those that were sent, and restores regrouped replies and edited user text."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from thinkbind.binding.canonical import canonicalize_block
from thinkbind.protocol.body import THINKING_TYPES, Json
from thinkbind.rewrite.client_request import ClientBlock, ClientRequest, ClientTurn, encode_message, join_turns
from thinkbind.rewrite.directives import remove_cache_control
from thinkbind.rewrite.fallback import FallbackReason, RepairKind, UnrepairableEditError
from thinkbind.rewrite.removed_credentials import check_no_credential_removed
from thinkbind.rewrite.state import RepairState, SentTurn
from thinkbind.rewrite.updates import format_user_update


class HistoryAlignment:
    """The turns to send for `request`, so that they start with the turns of `state`.

    `client_turns` has the messages of each turn and `sent_turns` its record. The digests in a restored element of
    `client_turns` are still the client's. The constructor raises `UnrepairableEditError`.
    """

    def __init__(self, request: ClientRequest, state: RepairState, restores_user_text: bool) -> None:
        self.client_turns: list[ClientTurn] = []
        self.sent_turns: list[SentTurn] = []
        self.kinds: set[RepairKind] = set()
        self.text_changes: list[tuple[str, str]] = []  # the old and the new text of each newly edited user turn
        self._remaining = deque(request.history.turns)
        self._thinking_ids = set(request.thinking_ids)
        self._restores_user_text = restores_user_text
        self._has_unrestored_text = False

        for sent in state.turns[:-1]:
            turn = self._take_turn(sent.role)
            if turn.digested.digests != sent.digests or sent.client_digests is not None:
                turn, sent = self._restore_turn(turn, sent)
            self.client_turns.append(turn)
            self.sent_turns.append(sent)
        if state.turns:
            self._align_newest_reply(state.turns[-1])
        if not state.may_fail:  # otherwise the client may have removed the failing blocks, from any position
            self._check_no_thinking_gap(state.turns)
        if self._has_unrestored_text:
            raise UnrepairableEditError(FallbackReason.USER_TEXT_EDITED)
        self.client_turns += self._remaining
        self.sent_turns += (SentTurn.from_client_turn(turn, restores_user_text) for turn in self._remaining)

    def list_notes(self, newest_turn: ClientTurn) -> list[str]:
        """Return the texts that state `text_changes`, except new text that the client has put in `newest_turn`."""
        present_texts = {block.text.strip() for block in newest_turn.list_blocks() if block.digested.kind == "text"}
        return [format_user_update(old, new) for old, new in self.text_changes if new not in present_texts]

    def _take_turn(self, role: str) -> ClientTurn:
        """Remove and return the client's next turn. Raises `UnrepairableEditError` unless it has `role`."""
        if not self._remaining or self._remaining[0].digested.role != role:
            raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
        return self._remaining.popleft()

    def _restore_turn(self, turn: ClientTurn, sent: SentTurn) -> tuple[ClientTurn, SentTurn]:
        """Return the messages that reproduce `sent`, and its new record."""
        if sent.role == "user":
            return self._restore_user_text(turn, sent)
        if sent.role != "assistant":
            raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
        sent = self._omit_removed_thinking(sent)
        if turn.digested.digests == sent.digests:
            return turn, sent
        return self._restore_reply(turn, sent, allows_additions=False)

    def _align_newest_reply(self, reply: SentTurn) -> None:
        """Align the turn that holds the reply of the state. Only the blocks up to its last thinking are bound."""
        reply = self._omit_removed_thinking(reply)
        bound_count = reply.digests.index(reply.thinking_ids[-1]) + 1 if reply.thinking_ids else 0
        turn = self._take_turn(reply.role)
        if turn.digested.digests == reply.digests:
            sent = reply
        elif turn.digested.digests[:bound_count] == reply.digests[:bound_count]:
            if any(directive.after_digest not in turn.digested.digests for directive in reply.directives):
                raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
            sent = replace(SentTurn.from_client_turn(turn, stores_user_text=False), directives=reply.directives)
        else:
            turn, sent = self._restore_reply(turn, reply, allows_additions=True)
        self.client_turns.append(turn)
        self.sent_turns.append(sent)

    def _omit_removed_thinking(self, sent: SentTurn) -> SentTurn:
        """Return `sent` without the thinking blocks that the request no longer has."""
        if self._thinking_ids.issuperset(sent.thinking_ids):
            return sent
        removed_ids = set(sent.thinking_ids) - self._thinking_ids
        return replace(
            sent,
            digests=tuple(digest for digest in sent.digests if digest not in removed_ids),
            thinking_ids=tuple(digest for digest in sent.thinking_ids if digest not in removed_ids),
        )

    def _check_no_thinking_gap(self, earlier_turns: Iterable[SentTurn]) -> None:
        """Raise `UnrepairableEditError` if the client removed thinking from between two blocks that it kept."""
        is_kept = [block_id in self._thinking_ids for turn in earlier_turns for block_id in turn.thinking_ids]
        if kept_count := is_kept.count(True):
            start = is_kept.index(True)
            if not all(is_kept[start : start + kept_count]):
                raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)

    def _restore_reply(self, turn: ClientTurn, sent: SentTurn, allows_additions: bool) -> tuple[ClientTurn, SentTurn]:
        """Return the client's blocks in the order of `sent`, if it has all of them.

        With `allows_additions`, other blocks are appended: the stream of the reply may have been recorded in part.
        """
        texts = dict(sent.texts)
        turn = self._join_split_reply(turn, set(sent.digests) - texts.keys())
        blocks = turn.list_blocks()
        client_texts = [block for block in blocks if block.digested.kind == "text"]
        has_regrouped_text = not texts.keys() <= {block.digested.digest for block in client_texts}
        if has_regrouped_text:
            _check_same_text(client_texts, [texts[digest] for digest in sent.digests if digest in texts])
            blocks = [block for block in blocks if block.digested.kind != "text"]
        content, additions = _arrange_blocks(sent.digests, blocks, texts if has_regrouped_text else {})
        if turn.digested.has_unlisted_blocks or (additions and not allows_additions):
            raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
        if has_regrouped_text:
            _move_cache_control(client_texts, content)
        if additions:
            content += (block.raw for block in additions)
            sent = replace(
                sent,
                digests=(*sent.digests, *(block.digest for block, _ in additions)),
                thinking_ids=(
                    *sent.thinking_ids,
                    *(block.digest for block, _ in additions if block.digest in self._thinking_ids),
                ),
            )
        _sort_cache_breakpoints(turn, content)
        self.kinds.add(RepairKind.REPLY)
        return ClientTurn(turn.digested, [encode_message("assistant", content)]), sent

    def _join_split_reply(self, turn: ClientTurn, required_digests: set[bytes]) -> ClientTurn:
        """Return `turn` with the later parts of its reply. The tool results between them join the next user turn."""
        results: list[ClientTurn] = []
        while not required_digests.issubset(turn.digested.digests):
            results.append(self._take_turn("user"))
            if any(block.kind != "tool_result" for block in results[-1].digested.iter_blocks()):
                raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
            part = self._take_turn("assistant")
            if required_digests.isdisjoint(part.digested.digests):
                raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
            turn = join_turns([turn, part])
        if results:
            self._remaining.appendleft(join_turns([*results, self._take_turn("user")]))
        return turn

    def _restore_user_text(self, turn: ClientTurn, sent: SentTurn) -> tuple[ClientTurn, SentTurn]:
        """Return the user turn with the text blocks of `sent`, and add the client's new text to `text_changes`."""
        blocks = turn.list_blocks()
        texts = dict(sent.texts)
        other_digests = [block.digest for block, _ in blocks if block.kind != "text"]
        if not self._restores_user_text:
            if sent.other_block_count != len(other_digests) or not set(other_digests) <= set(sent.digests):
                raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
            self._has_unrestored_text = True  # a trim looks the same here, so later turns decide the reason
            return turn, sent
        if other_digests != [digest for digest in sent.digests if digest not in texts]:
            raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
        digests = turn.digested.digests
        previous_digests = sent.digests if sent.client_digests is None else sent.client_digests
        if digests != previous_digests:
            client_texts = [block for block in blocks if block.digested.kind == "text"]
            old_text = _join_texts(texts[digest] for digest in previous_digests if digest not in digests)
            check_no_credential_removed(old_text, _join_texts(block.raw for block in client_texts))
            added = [block for block in client_texts if block.digested.digest not in previous_digests]
            if added:
                self.text_changes.append((old_text, _join_texts(block.raw for block in added)))
            texts = {digest: texts[digest] for digest in sent.digests if digest in texts}
            texts |= {block.digest: bytes(raw) for block, raw in client_texts if block.digest not in texts}
            sent = replace(sent, texts=tuple(texts.items()), client_digests=digests)
        if digests == sent.digests:
            return turn, sent
        content, replaced = _arrange_blocks(sent.digests, blocks, texts)
        _move_cache_control(replaced, content)
        _sort_cache_breakpoints(turn, content)
        self.kinds.add(RepairKind.USER_TEXT)
        return ClientTurn(turn.digested, [encode_message("user", content)]), sent


def _arrange_blocks(
    digests: Sequence[bytes], blocks: list[ClientBlock], stored_texts: dict[bytes, bytes]
) -> tuple[list[Raw | Json], list[ClientBlock]]:
    """Return a block for each of `digests`, from `blocks` or else from `stored_texts`, and the unused `blocks`."""
    indexes_by_digest: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for index, block in enumerate(blocks):
        indexes_by_digest[block.digested.digest].append(index)
    unused = dict(enumerate(blocks))
    content: list[Raw | Json] = []
    for digest in digests:
        if indexes := indexes_by_digest.get(digest):
            content.append(unused.pop(indexes.popleft()).raw)
        elif digest in stored_texts:
            content.append(remove_cache_control(msgspec.json.decode(stored_texts[digest])))
        else:
            raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)
    return content, list(unused.values())


def _check_same_text(client_texts: list[ClientBlock], stored_texts: list[bytes]) -> None:
    """Raise `UnrepairableEditError` unless the two lists of text blocks differ only in boundaries and whitespace."""
    stored_blocks = list(map(msgspec.json.decode, stored_texts))
    has_citations = any((canonicalize_block(block) or {}).keys() - {"type", "text"} for block in stored_blocks)
    client_words = "".join(block.text for block in client_texts).split()
    stored_words = "".join(block["text"] for block in stored_blocks).split()
    if has_citations or "".join(client_words) != "".join(stored_words):
        raise UnrepairableEditError(FallbackReason.HISTORY_EDITED)


def _move_cache_control(replaced: list[ClientBlock], content: list[Raw | Json]) -> None:
    """Put the last cache breakpoint of the `replaced` blocks on the last block of `content` that can have one."""
    marked = [block for block in replaced if block.digested.cache_ttl]
    for index in reversed(range(len(content) if marked else 0)):
        decoded = _decode_block(content[index])
        if decoded["type"] not in THINKING_TYPES:
            content[index] = {"cache_control": msgspec.json.decode(marked[-1].raw)["cache_control"], **decoded}
            return


def _sort_cache_breakpoints(turn: ClientTurn, content: list[Raw | Json]) -> None:
    """Put the 1-hour breakpoints before the 5-minute ones in `content`, the rearranged `turn`, as the API requires."""
    if len({block.cache_ttl for block in turn.digested.iter_blocks() if block.cache_ttl}) < 2:
        return
    marked = {index: block for index, block in enumerate(map(_decode_block, content)) if block.get("cache_control")}
    markers = sorted((block["cache_control"] for block in marked.values()), key=lambda mark: mark.get("ttl") != "1h")
    for (index, block), marker in zip(marked.items(), markers, strict=True):
        content[index] = {**block, "cache_control": marker}


def _decode_block(block: Raw | Json) -> Json:
    return block if isinstance(block, dict) else msgspec.json.decode(block, type=dict[str, Any])


def _join_texts(blocks: Iterable[Raw | bytes]) -> str:
    return "\n\n".join(msgspec.json.decode(block)["text"].strip() for block in blocks)

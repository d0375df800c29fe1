"""Converts a change of `system` to an update, and rebuilds the `system` that was first sent."""

from collections.abc import Sequence

from msgspec.structs import replace

from thinkbind.protocol.body import Json
from thinkbind.rewrite.client_request import ClientRequest
from thinkbind.rewrite.fallback import FallbackReason, UnrepairableEditError
from thinkbind.rewrite.messages import build_text_block
from thinkbind.rewrite.removed_credentials import check_no_credential_removed
from thinkbind.rewrite.state import BLOCK_END, RepairState
from thinkbind.rewrite.updates import (
    SYSTEM_SUBJECT,
    Hunk,
    find_hunks,
    format_replacement,
    format_update,
    split_lines,
)


def set_baseline_system(state: RepairState, request: ClientRequest) -> RepairState:
    """Return `state` with the `system` of `request` as the one that was sent."""
    lines = _split_blocks(request.system_blocks)
    return replace(
        state,
        system=lines,
        system_digest=request.system_digest,
        is_system_plain=_is_plain(request.system_blocks),
        prompt=lines,
        prompt_digest=request.system_digest,
    )


def build_system_update(state: RepairState, request: ClientRequest) -> tuple[RepairState, str | None]:
    """Return the state with the client's `system` in effect, and the update to append, if one is needed.

    Raises `UnrepairableEditError`.
    """
    if request.system_digest == state.prompt_digest and not state.needs_whole_prompt:
        return state, None
    if not (state.is_system_plain and _is_plain(request.system_blocks)):
        raise UnrepairableEditError(FallbackReason.UNSUPPORTED)
    prompt = _split_blocks(request.system_blocks)
    old = _list_comparable_lines(state.prompt)
    new = _list_comparable_lines(prompt)
    hunks = find_hunks(old, new)
    _check_removed_lines(old, new, hunks)
    update = None
    if state.needs_whole_prompt:
        update = format_replacement(SYSTEM_SUBJECT, new)
    elif hunks:
        update = format_update(SYSTEM_SUBJECT, old, new, hunks)
    return replace(state, prompt=prompt, prompt_digest=request.system_digest, needs_whole_prompt=False), update


def build_first_system(state: RepairState, request: ClientRequest) -> list[Json]:
    """Return the blocks of the `system` that was first sent, with the cache breakpoints that `request` has now."""
    blocks = []
    start = 0
    while start < len(state.system):
        end = state.system.index(BLOCK_END, start)
        blocks.append(build_text_block("".join(state.system[start:end])))
        start = end + 1
    client_blocks = request.system_blocks
    for index, client_block in enumerate(client_blocks):
        if blocks and (marker := client_block.get("cache_control")):
            is_last = index == len(client_blocks) - 1
            blocks[-1 if is_last else min(index, len(blocks) - 1)]["cache_control"] = marker
    return blocks


def _is_plain(blocks: list[Json]) -> bool:
    return all(
        block["type"] == "text"
        and isinstance(block.get("text"), str)
        and not any(block[name] for name in block.keys() - {"type", "text", "cache_control"})
        for block in blocks
    )


def _split_blocks(blocks: list[Json]) -> tuple[str, ...]:
    """Return the lines of the blocks that are not blank, with `BLOCK_END` after each block."""
    lines: list[str] = []
    for block in blocks:
        if isinstance(text := block.get("text"), str) and text.strip():
            lines += split_lines(text)
            lines.append(BLOCK_END)
    return tuple(lines)


def _list_comparable_lines(lines: tuple[str, ...]) -> list[str]:
    """Return `lines` without `BLOCK_END`, and with a line break at the end of each block."""
    comparable = list(lines)
    for _ in range(lines.count(BLOCK_END)):
        end = comparable.index(BLOCK_END)
        comparable[end - 1 : end + 1] = [comparable[end - 1].removesuffix("\n") + "\n"]
    return comparable


def _check_removed_lines(old: Sequence[str], new: Sequence[str], hunks: Sequence[Hunk]) -> None:
    """Raise `UnrepairableEditError` if `hunks` remove a credential. Scanning a whole prompt takes milliseconds."""
    old_text = "".join(old)
    if "PRIVATE KEY" not in old_text:  # only the first line of a key identifies it
        # The line before a value may have its name.
        old_text = "\n".join("".join(old[max(0, hunk.old_start - 1) : hunk.old_end]) for hunk in hunks)
    check_no_credential_removed(old_text, "".join(new))

"""Builds the 400 for a failing block (docs/rules.md, "What a failure does").

Like the API, it has only the current request and the block's binding, not the original request.
"""

from collections.abc import Mapping
from typing import NamedTuple

from thinkbind.binding.history import Block, MessageNode
from thinkbind.binding.state import DIGEST_PAIR_SIZE, PREFIX_MISMATCH, Mismatch, MismatchKind, ValidationContext
from thinkbind.binding.validator import BindingValidator
from thinkbind.protocol import errors
from thinkbind.protocol.body import THINKING_TYPES


class _PrefixEntry(NamedTuple):
    """A block of the current request, with its pair of truncated digests as in `RecentBlockDigests`."""

    digest_pair: bytes
    node: MessageNode
    block: Block


class EditLocation(NamedTuple):
    """The first location at which the content differs from a binding's `recent_blocks`."""

    sentence: str  # one of `errors.CONTENT_*`
    node: MessageNode
    block: Block
    after: bool = False  # the location is the index after `block`


def build_binding_error(
    validator: BindingValidator, context: ValidationContext, mismatch: Mismatch, has_beta: bool
) -> errors.ApiError:
    """Return the API's error for `mismatch`. `has_beta` is whether the request has the binding controls beta."""
    path = mismatch.node.format_merged_path(mismatch.block)
    if mismatch.binding is None:
        return errors.build_signature_error(path, mismatch.block.kind)
    if mismatch.kind is MismatchKind.FALLBACK:
        return errors.ApiError(f"{path}: a `fallback` block must stay where it stood, between two models' thinking")
    closing_sentence = errors.SECTIONS_DIFFER.get(mismatch.binding.prefix.compare_sections(mismatch.prefix), "")
    if mismatch.kind in (MismatchKind.GAP, MismatchKind.PREDECESSOR_FAILED):
        closing_sentence = errors.PREDECESSOR_MISSING
    elif (
        not closing_sentence
        and mismatch.kind is MismatchKind.PREFIX
        and (location := locate_edit(validator, context, mismatch))
    ):
        closing_sentence = location.sentence.format(location.node.format_merged_path(location.block, location.after))
    return errors.build_mismatch_error(path, has_beta, closing_sentence)


def build_drop_headers(mismatches: list[Mismatch]) -> Mapping[bytes, bytes]:
    """Return the headers of a 200 that name the first block of `mismatches` that was dropped for its prefix, if any."""
    for mismatch in mismatches:
        if mismatch.reason == PREFIX_MISMATCH and not mismatch.reaches_model:
            return errors.build_mismatch_headers(mismatch.node.format_merged_path(mismatch.block))
    return {}


def locate_edit(validator: BindingValidator, context: ValidationContext, mismatch: Mismatch) -> EditLocation | None:
    """Return where and how the content before the block of `mismatch` changed, or None if that cannot be determined."""
    assert mismatch.binding
    recent_blocks = mismatch.binding.recent_blocks
    entries, thinking_entries = _list_prefix_entries(validator, context, mismatch)
    digest_pairs = [
        recent_blocks.digest_pairs[offset : offset + DIGEST_PAIR_SIZE]
        for offset in range(0, len(recent_blocks.digest_pairs), DIGEST_PAIR_SIZE)
    ]
    oldest_position = recent_blocks.length - len(digest_pairs)
    first_changed = max(oldest_position, min(entries, default=0))  # after a compaction, entries start at its position
    while (
        first_changed < recent_blocks.length
        and first_changed in entries
        and entries[first_changed].digest_pair == digest_pairs[first_changed - oldest_position]
    ):
        first_changed += 1
    if first_changed == oldest_position > 0:
        later = entries.get(max(entries, default=0) - len(digest_pairs) + 2)
        return EditLocation(errors.CONTENT_OLDER, later.node, later.block) if later else None

    old_digests = [digest_pair[:4] for digest_pair in digest_pairs[first_changed - oldest_position :]]
    new_digests = [entry.digest_pair[:4] for position, entry in sorted(entries.items()) if position >= first_changed]
    # Remove the common suffix. The first byte of a digest is the initial of its role.
    while old_digests and new_digests and old_digests[-1] == new_digests[-1]:
        del old_digests[-1], new_digests[-1]
    _, node, block = entries.get(first_changed) or (b"", mismatch.node, mismatch.block)
    if not old_digests or (len(new_digests) > len(old_digests) and old_digests[0] in new_digests):
        return EditLocation(errors.CONTENT_INSERTED, node, block)
    if not new_digests or (len(old_digests) > len(new_digests) and new_digests[0] in old_digests):
        preceding = (
            thinking_entries.get(first_changed)
            if old_digests[0][:1] == b"a" and first_changed in thinking_entries
            else entries.get(first_changed - 1)
        )
        # A missing block with the role of `preceding`, or from a system message, was in the same merged message.
        if preceding and old_digests[0][:1] in (preceding.digest_pair[:1], b"s"):
            return EditLocation(errors.CONTENT_MISSING, preceding.node, preceding.block, after=True)
        return EditLocation(errors.CONTENT_MISSING, node, block)
    return EditLocation(
        errors.CONTENT_CHANGED if len(old_digests) == len(new_digests) else errors.CONTENT_REWRITTEN, node, block
    )


def _list_prefix_entries(
    validator: BindingValidator, context: ValidationContext, mismatch: Mismatch
) -> tuple[dict[int, _PrefixEntry], dict[int, _PrefixEntry]]:
    """Return the content blocks before the failing block, and the thinking block before each, by prefix position."""
    state = validator.create_state(context)
    entries: dict[int, _PrefixEntry] = {}
    thinking_entries: dict[int, _PrefixEntry] = {}
    for node in mismatch.node.list_nodes():
        for block in node.message.blocks:
            if node is mismatch.node and block is mismatch.block:
                break
            if block.kind == "compaction":
                entries = {}
                thinking_entries = {}
            if block.kind in THINKING_TYPES:
                thinking_entries[state.length] = _PrefixEntry(b"a", node, block)
            else:
                state.add_block(block, node.message.role)
                entries[state.length - 1] = _PrefixEntry(state.digest_pairs[-DIGEST_PAIR_SIZE:], node, block)
    return {position: entry for position, entry in entries.items() if position < state.length}, thinking_entries

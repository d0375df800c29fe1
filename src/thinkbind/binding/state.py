"""The validation state: a fold over a request's blocks that classifies each thinking block.

It implements "The chain" and "After a compaction" in docs/rules.md.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.binding.canonical import compute_digest
from thinkbind.binding.history import Block, Message, MessageNode, Toolset
from thinkbind.binding.mcp import McpListing, McpToolset
from thinkbind.binding.models import Model, Rules
from thinkbind.binding.records import (
    BindingLookup,
    CompactionBinding,
    LookupFailure,
    Prefix,
    RecentBlockDigests,
    ThinkingBinding,
)
from thinkbind.protocol.body import THINKING_TYPES

PREFIX_MISMATCH = "prefix_binding_mismatch"
MODEL_MISMATCH = "model_binding_mismatch"
ACCOUNT_MISMATCH = "organization_binding_mismatch"

DIGEST_PAIR_SIZE = 8
_RECENT_BLOCK_COUNT = 16
_KEPT_PAIRS_OFFSET = -(_RECENT_BLOCK_COUNT - 1) * DIGEST_PAIR_SIZE
_MAX_CARRIED_COMPACTIONS = 32
_NO_COMPACTION = b""
_DEFAULT_MCP_TOOLSET = McpToolset()


class Account(NamedTuple):
    """The account that sends a request. It can read account-bound thinking of the `linked` account ids."""

    id: str
    legacy: bool = False  # created before enforcement began
    linked: frozenset[str] = frozenset()


class ValidationContext(Struct, frozen=True):
    """All inputs of a validation except the history."""

    model: Model
    account: Account | None  # None if it is unknown
    enforced: bool  # whether failing blocks are rejected or dropped
    system: bytes
    tools: Toolset
    url_digests: frozenset[tuple[str, bytes]] = frozenset()  # each URL with the digest of its bytes
    known_stale_ids: frozenset[bytes] = frozenset()  # untraced blocks that the API reported as failing


class MismatchKind(Enum):
    """The reason why a thinking block is invalid or stale. Reports quote the values."""

    INVALID = "its signature does not open"
    FALLBACK = "the `fallback` block before it was left out, or one was moved there"
    PREFIX = "its prefix differs"
    COMPACTION = "it was made behind another compaction block"
    GAP = "the thinking block before it is not its predecessor"
    PREDECESSOR_FAILED = "its predecessor failed"
    REINSERTED = "more thinking stands before it than when it was made"


# These cause a 400 regardless of `prefix_mismatch_behavior`.
FATAL_MISMATCHES = (MismatchKind.INVALID, MismatchKind.FALLBACK)


class Mismatch(Struct):
    """A thinking block that is rejected, dropped or stale, or that would be stale on a model with the prefix check."""

    node: MessageNode
    block: Block
    binding: ThinkingBinding | None
    kind: MismatchKind | None  # why it is stale, if it is
    reason: str | None  # its `reason` in `input_transformations`, if it is listed there
    reaches_model: bool  # whether the model receives the block despite the mismatch
    prefix: Prefix  # the block's prefix in this request
    previous_thinking_id: bytes  # the id of the previous thinking block in this request's chain

    @property
    def path(self) -> str:
        """The path of the block in the request as sent."""
        return self.node.format_path(self.block)


class UntracedBlock(Struct):
    """A thinking block without a usable binding. `baseline` binds it to its prefix in this request."""

    node: MessageNode
    block: Block
    baseline: ThinkingBinding


class ValidationState(Struct, eq=False):
    """The prefix, the thinking chain and the mismatches after the blocks visited so far. Implements `Fold`."""

    rules: Rules
    lookup: BindingLookup
    context: ValidationContext
    url_digests: dict[str, bytes]

    content_digest: bytes = b""  # the running digest of the non-thinking blocks
    length: int = 0  # the number of blocks in `content_digest`
    digest_pairs: bytes = b""  # as in `RecentBlockDigests`
    mcp_digests: dict[str, bytes] | None = None  # as in `ThinkingBinding`; replaced, never mutated
    last_role: str = ""
    previous_thinking_id: bytes = b""  # the id of the last thinking block in the chain
    depth: int = 0  # the number of thinking blocks in the chain
    skipped_block_ids: set[bytes] = set()  # stale blocks that were dropped before the first block of the chain

    # The `ThinkingBinding.compaction_id` values that are valid here. New blocks record the last one.
    valid_compaction_ids: tuple[bytes, ...] = (_NO_COMPACTION,)
    compaction_unknown: bool = False
    # An on-demand compaction block, until the role of the next block decides whether the summarised prefix resumes.
    pending_compaction: Block | None = None

    mismatches: list[Mismatch] = []
    untraced: list[UntracedBlock] = []
    uncacheable: bool = False  # `lookup` may later find a block that is unseen now

    @classmethod
    def create(cls, rules: Rules, lookup: BindingLookup, context: ValidationContext) -> ValidationState:
        """Return the state before the first message."""
        state = cls(rules, lookup, context, dict(context.url_digests))
        state._reset_mcp_listings()
        return state

    @property
    def size_bytes(self) -> int:
        """The approximate size of a copy, or 0 if this state must not be cached."""
        return 0 if self.uncacheable else 800 + 250 * (len(self.mismatches) + len(self.untraced))

    def copy(self) -> ValidationState:
        """Return a copy that can be updated independently."""
        return replace(
            self,
            skipped_block_ids=set(self.skipped_block_ids),
            mismatches=self.mismatches[:],
            untraced=self.untraced[:],
        )

    def visit(self, node: MessageNode) -> None:
        """Validate the thinking blocks of the message at `node`, and add its other blocks to the prefix."""
        role = node.message.role
        if node.message.mcp_listings:
            self.add_mcp_listings(node.message.mcp_listings)
        for block in node.message.blocks:
            if block.kind in THINKING_TYPES:
                self._enter_role(role)
                self._validate_thinking(node, block)
            else:
                self.add_block(block, role)

    def add_block(self, block: Block, role: str) -> None:
        """Add a non-thinking `block` from a message with this `role` to the prefix."""
        if block.kind == "compaction":
            self._apply_compaction(block)
        else:
            self._enter_role(role)
            self._extend_prefix(block)

    def add_mcp_listings(self, listings: Iterable[McpListing]) -> None:
        """Put the MCP tool `listings` of a message into effect, for the thinking in that message and after it."""
        for listing in listings:
            toolset = self.context.tools.mcp_toolsets.get(listing.server_name, _DEFAULT_MCP_TOOLSET)
            self.mcp_digests = {**(self.mcp_digests or {}), listing.server_name: toolset.compute_list_digest(listing)}

    def build_thinking_binding(
        self, after_fallback: bool = False, starts_run: bool | None = None, ends_run: bool | None = None
    ) -> ThinkingBinding:
        """Return the binding for a thinking block that is issued at this position."""
        self._enter_role("assistant")
        model = self.context.model
        account = self.context.account
        return ThinkingBinding(
            model.id,
            account.id if account else None,
            model.records_prefix,
            self.prefix,
            self.previous_thinking_id,
            self.depth,
            self.valid_compaction_ids[-1],
            RecentBlockDigests(self.length, self.digest_pairs),
            after_fallback,
            starts_run,
            ends_run,
            self.mcp_digests,
        )

    def add_reply_block(self, block: Block) -> None:
        """Add a newly issued `block` to the chain or the prefix, without validating it."""
        if block.kind in THINKING_TYPES:
            self.accept_thinking(block.digest)
        else:
            self.add_block(block, "assistant")

    def accept_thinking(self, thinking_id: bytes) -> None:
        """Append the thinking block `thinking_id` to the chain."""
        self.previous_thinking_id = thinking_id
        self.depth += 1

    def build_compaction_binding(self) -> CompactionBinding:
        """Return the binding for an on-demand compaction block that is issued at this position."""
        carried_ids = self.valid_compaction_ids[-_MAX_CARRIED_COMPACTIONS:] if self.context.model.records_prefix else ()
        return CompactionBinding(
            self.prefix,
            RecentBlockDigests(self.length, self.digest_pairs),
            self.last_role,
            carried_ids,
            self.compaction_unknown,
        )

    @property
    def prefix(self) -> Prefix:
        """The prefix of a block at this position."""
        return Prefix(self.context.system, self.context.tools.digest, self.content_digest)

    def _reset_mcp_listings(self) -> None:
        """Forget the MCP tool lists that messages showed. Pinned lists stay in effect."""
        self.mcp_digests = None
        if toolsets := self.context.tools.mcp_toolsets:
            self.add_mcp_listings(toolset.pinned for toolset in toolsets.values() if toolset.pinned)

    def _compute_prefix(self, binding: ThinkingBinding) -> Prefix:
        """Return the prefix to compare with `binding`. Its tools digest also covers each MCP tool list that changed."""
        prefix = self.prefix
        if binding.mcp_digests and self.mcp_digests:
            for server_name, digest in self.mcp_digests.items():
                if binding.mcp_digests.get(server_name, digest) != digest:
                    prefix = replace(prefix, tools=compute_digest(prefix.tools + digest))
        return prefix

    def _enter_role(self, role: str) -> None:
        """Record the `role` of the next block, and resolve a pending compaction."""
        if self.pending_compaction:
            # A kept turn that the API would have merged into the last summarised message cannot resume its prefix.
            if role in ("system", self.last_role):
                self._restart_prefix(self.pending_compaction)
            self.pending_compaction = None
        if role != "system":
            self.last_role = role

    def _extend_prefix(self, block: Block) -> None:
        """Add the digest of `block`, and of the content that it refers to, to the running digest."""
        block_digest = block.digest
        if block.references:
            block_digest = block_digest[:1] + compute_digest(
                block_digest + b"".join(self._resolve_reference(*reference) for reference in block.references)
            )
        self.content_digest = compute_digest(self.content_digest + block_digest)
        self.digest_pairs = self.digest_pairs[_KEPT_PAIRS_OFFSET:] + block_digest[:4] + self.content_digest[:4]
        self.length += 1

    def _resolve_reference(self, kind: str, target: str) -> bytes:
        """Return the digest of the bytes at a URL or of a deferred tool, and empty bytes for other references."""
        if kind == "url":
            return self.url_digests.get(target, b"")
        tool = self.context.tools.tools.get(target) if kind == "tool" else None
        return tool.digest if tool and tool.deferred else b""

    def _apply_compaction(self, block: Block) -> None:
        """Reset the state at a compaction `block` (docs/rules.md, "After a compaction").

        The summarised prefix is restored if the block was issued on demand with the same system prompt and tools.
        """
        self.previous_thinking_id = b""
        self.depth = 0
        self.skipped_block_ids = set()
        self.mismatches = []
        self.untraced = []
        self.pending_compaction = None
        self.compaction_unknown = False
        self.last_role = ""
        self._reset_mcp_listings()
        self._restart_prefix(block)
        if block.status != "signed":
            return
        binding = self.lookup(block)
        if not isinstance(binding, CompactionBinding):
            self.compaction_unknown = True
        elif (binding.prefix.system, binding.prefix.tools) == (self.context.system, self.context.tools.digest):
            self.content_digest = binding.prefix.content
            self.length = binding.recent_blocks.length
            self.digest_pairs = binding.recent_blocks.digest_pairs
            self.valid_compaction_ids = (*binding.carried_compaction_ids, block.digest)
            self.pending_compaction = block
            self.compaction_unknown = binding.compaction_unknown
            self.last_role = binding.last_role

    def _restart_prefix(self, compaction: Block) -> None:
        """Start a new prefix that contains only the `compaction` block."""
        self.content_digest = b""
        self.length = 0
        self.digest_pairs = b""
        self.valid_compaction_ids = (compaction.digest if compaction.status == "signed" else _NO_COMPACTION,)
        self._extend_prefix(compaction)

    def _validate_thinking(self, node: MessageNode, block: Block) -> None:
        """Record a mismatch if the thinking `block` violates its binding, and advance the chain."""
        binding = self.lookup(block)
        if binding is LookupFailure.INVALID:
            self._add_fatal_mismatch(node, block, None, MismatchKind.INVALID)
            return
        if not isinstance(binding, ThinkingBinding) or (
            self.compaction_unknown and binding.compaction_id not in self.valid_compaction_ids
        ):
            self._add_untraced_block(node, block, is_unseen=binding is LookupFailure.UNSEEN)
            return
        if (binding.after_fallback or node.message.abandoned_blocks) and _is_fallback_misplaced(
            node.message, block, binding
        ):
            self._add_fatal_mismatch(node, block, binding, MismatchKind.FALLBACK)
            return
        prefix = self._compute_prefix(binding)
        kind = self._find_mismatch_kind(binding, prefix)
        is_stale = kind is not None and binding.records_prefix
        reason = self._find_mismatch_reason(binding, is_stale)
        if kind or reason:
            reaches_model = reason is None or (reason == PREFIX_MISMATCH and not self.context.enforced)
            self.mismatches.append(
                Mismatch(node, block, binding, kind, reason, reaches_model, prefix, self.previous_thinking_id)
            )
        self._advance_chain(block, is_stale)

    def _add_fatal_mismatch(
        self, node: MessageNode, block: Block, binding: ThinkingBinding | None, kind: MismatchKind
    ) -> None:
        reason = PREFIX_MISMATCH if binding else None
        self.mismatches.append(
            Mismatch(node, block, binding, kind, reason, False, self.prefix, self.previous_thinking_id)
        )
        self.accept_thinking(block.digest)

    def _add_untraced_block(self, node: MessageNode, block: Block, is_unseen: bool) -> None:
        baseline = ThinkingBinding(
            None,
            None,
            True,
            self.prefix,
            None,
            None,
            self.valid_compaction_ids[-1],
            RecentBlockDigests(),
            mcp_digests=self.mcp_digests,
        )
        self.untraced.append(UntracedBlock(node, block, baseline))
        self.uncacheable |= is_unseen
        self._advance_chain(block, block.digest in self.context.known_stale_ids)

    def _advance_chain(self, block: Block, is_stale: bool) -> None:
        """Append `block` to the chain, unless it is stale and the check is enforced."""
        if not (is_stale and self.context.enforced):
            self.accept_thinking(block.digest)
        elif not self.previous_thinking_id:  # `skipped_block_ids` is read only while the chain is empty
            self.skipped_block_ids.add(block.digest)

    def _find_mismatch_kind(self, binding: ThinkingBinding, prefix: Prefix) -> MismatchKind | None:
        """Return why a block with this `binding` is stale at this position, or None (docs/rules.md, "The chain")."""
        if binding.prefix != prefix:
            return MismatchKind.PREFIX
        if binding.records_prefix and binding.compaction_id not in self.valid_compaction_ids:
            return MismatchKind.COMPACTION
        if binding.predecessor is None or binding.depth is None:
            return None
        if self.previous_thinking_id and self.previous_thinking_id != binding.predecessor:
            return MismatchKind.GAP
        if not self.previous_thinking_id and binding.predecessor in self.skipped_block_ids:
            return MismatchKind.PREDECESSOR_FAILED
        return MismatchKind.REINSERTED if self.depth > binding.depth else None

    def _find_mismatch_reason(self, binding: ThinkingBinding, is_stale: bool) -> str | None:
        """Return the API's `reason`, or None. The account is checked first, then the model, then the prefix."""
        model = self.context.model
        account = self.context.account
        if binding.model is not None:
            issuer = self.rules.get_model(binding.model)
            is_other_account = account and binding.account and binding.account != account.id
            if issuer.account_bound and account and is_other_account and binding.account not in account.linked:
                return ACCOUNT_MISMATCH
            if not model.can_read(issuer):
                return MODEL_MISMATCH
        return PREFIX_MISMATCH if is_stale and model.prefix_check != "none" else None


def _is_fallback_misplaced(message: Message, block: Block, binding: ThinkingBinding) -> bool:
    """Return whether a `fallback` block was removed from between two runs of thinking, or moved into one run."""
    if any(abandoned.digest == binding.predecessor for abandoned in message.abandoned_blocks):
        return True
    preceding_blocks = (other for other in message.blocks if other.index == block.index - 1)
    return binding.after_fallback and any(other.kind in THINKING_TYPES for other in preceding_blocks)

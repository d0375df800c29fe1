"""Bindings: what is recorded about a block when it is issued, in its signature or in a ledger.

Signatures store these structs as arrays. Add a field only at the end, with a default, and never reorder or remove one.
"""

from collections.abc import Callable
from enum import Enum
from typing import TypeAlias

from msgspec import Struct

from thinkbind.binding.history import Block


class Prefix(Struct, array_like=True, frozen=True, gc=False):
    """The digests of the system prompt, the tools and the content before a block."""

    system: bytes
    tools: bytes
    content: bytes

    def compare_sections(self, other: "Prefix") -> tuple[bool, bool, bool]:
        """Return whether the system prompt, the tools and the content each differ from those of `other`."""
        return self.system != other.system, self.tools != other.tools, self.content != other.content


class RecentBlockDigests(Struct, array_like=True, frozen=True, gc=False):
    """Truncated digests of the last blocks of a prefix. They locate a recent edit and have a bounded size."""

    length: int = 0  # the number of blocks in the whole prefix
    digest_pairs: bytes = b""  # for each block: 4 bytes of its digest, then 4 of the content digest after it


class ThinkingBinding(Struct, array_like=True, frozen=True, gc=False):
    """The binding of a thinking block. A field is None if the recorded traffic does not show its value."""

    model: str | None
    account: str | None
    # Whether the model records a prefix. `prefix` is set regardless, to report edits that a newer model would reject.
    records_prefix: bool
    prefix: Prefix
    predecessor: bytes | None  # the id of the previous thinking block; empty for the first one
    depth: int | None  # the number of earlier thinking blocks in the chain
    compaction_id: bytes  # the id of the on-demand compaction block that preceded it, or empty
    recent_blocks: RecentBlockDigests
    after_fallback: bool = False  # it directly followed a `fallback` block
    # Whether it was the first and the last block of its run. Both are None if the run was not recorded.
    starts_run: bool | None = None
    ends_run: bool | None = None
    mcp_digests: dict[str, bytes] | None = None  # of each MCP server's tool list that the request showed, by name


class CompactionBinding(Struct, array_like=True, frozen=True, gc=False):
    """The binding of an on-demand compaction block: the state at the end of the summarised messages."""

    prefix: Prefix
    recent_blocks: RecentBlockDigests
    last_role: str
    carried_compaction_ids: tuple[bytes, ...]  # the `ThinkingBinding.compaction_id` values that stay valid after it
    compaction_unknown: bool  # the binding of an earlier compaction block was not found


class LookupFailure(Enum):
    """The reason why a `BindingLookup` has no binding for a block."""

    INVALID = "the signature does not open"
    UNSEEN = "nobody saw the block issued"


# Returns the binding that a thinking or compaction block was issued with.
BindingLookup: TypeAlias = Callable[[Block], ThinkingBinding | CompactionBinding | LookupFailure]

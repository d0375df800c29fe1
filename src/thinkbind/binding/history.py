"""The parsed form of a request: digests, indexes and metadata, without the text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from thinkbind.binding.mcp import McpListing, McpToolset
from thinkbind.protocol.body import THINKING_TYPES, Json, RequestBody

# The offset and the size in a `TextStore` of the JSON that a digest was computed from, and a key that is equal for
# equal JSON. The key is empty unless the store's user has passed one.
TextSpan = tuple[int, int, bytes]

# The visible text of the block that `--assume-thinking` adds to a reply without thinking, and to one with thinking.
ASSUMED_THINKING_TEXT = "thinkbind: assumed"
REPLACED_THINKING_TEXT = "thinkbind: replaced"


class Reference(NamedTuple):
    """A tool, URL or file outside the history that a block refers to."""

    kind: Literal["tool", "url", "file"]
    target: str


class Block(Struct, array_like=True, omit_defaults=True, gc=False):
    """One digested content block. A thinking block's `digest` is computed from its signature, and identifies it."""

    index: int  # the index in its message's content, as sent
    kind: str
    digest: bytes  # the first byte is the initial of the message's role
    token_count: int
    call_id: str = ""  # the id of the tool call that it makes or answers
    tool_name: str = ""  # the name of the tool that it calls
    status: str = ""  # "failed" or "running" for a result; "signed" for a signed thinking or compaction block
    visible_text_digest: bytes = b""  # digest of a thinking block's visible text
    text_prefix_hash: int = 0  # hashes the first characters, so it is unchanged when the next text is concatenated
    media_count: int = 0  # the number of images and documents, including the block itself
    references: tuple[Reference, ...] = ()
    cache_ttl: str = ""  # empty unless the block has `cache_control`
    signature: str = ""  # set only with `serving=True`
    canonical_form: Json | None = None  # of an effort; with `serving=True`, also of a compaction or tool change


class Message(Struct, array_like=True, omit_defaults=True, eq=False, gc=False):
    """One digested message. It is compared by identity: a parser returns one cached object for equal bytes."""

    role: str
    blocks: tuple[Block, ...]  # without ignored blocks; a system message's `output_config` has kind "effort"
    sent_block_count: int  # including ignored blocks
    size_bytes: int  # the approximate memory that it retains
    text_span: TextSpan | None = None
    clear_at: str | None = None
    abandoned_blocks: tuple[Block, ...] = ()  # the tool calls and thinking blocks before a `fallback` block
    fallback_index: int | None = None  # the index of the last `fallback` block
    mcp_listings: tuple[McpListing, ...] = ()


def is_merged(role: str, previous_role: str) -> bool:
    """Return whether the API merges a message with `role` into the merged message before it."""
    return role == previous_role or role == "system"


class MessageNode:
    """A message and, through `parent`, all earlier messages. `EMPTY_HISTORY` is the root of every chain.

    `index` counts messages as sent. `merged_index` counts them after the API has merged adjacent messages, and
    `merged_offset` is the number of blocks before this message in the merged one. `size_bytes` covers the whole chain.
    """

    __slots__ = (
        "first_message",
        "index",
        "merged_index",
        "merged_offset",
        "merged_role",
        "message",
        "parent",
        "size_bytes",
    )
    parent: MessageNode
    index: int
    first_message: Message
    size_bytes: int
    merged_index: int
    merged_offset: int
    merged_role: str

    def __init__(self, parent: MessageNode | None, message: Message) -> None:
        self.message = message
        if parent is None:
            self.parent = self
            self.index = -1
            self.first_message = message
            self.size_bytes = 0
            self.merged_index = -1
            self.merged_offset = 0
            self.merged_role = ""
            return
        self.parent = parent
        self.index = parent.index + 1
        self.first_message = parent.first_message if self.index else message
        self.size_bytes = parent.size_bytes + message.size_bytes
        if self.index and is_merged(message.role, parent.merged_role):
            self.merged_index = parent.merged_index
            self.merged_role = parent.merged_role
            self.merged_offset = parent.merged_offset + parent.message.sent_block_count
        else:
            self.merged_index = parent.merged_index + 1
            self.merged_offset = 0
            self.merged_role = message.role

    def __reduce__(self) -> str | tuple[Callable[..., MessageNode], tuple[object, ...]]:
        """Pickle the chain with logarithmic recursion depth. Nodes that several histories share stay shared.

        Pickling only `parent` would recurse once for each message. So the arguments are the ancestors at distances
        ..., 4, 2, 1, starting at the largest power of two that divides the length of the history, as in a Fenwick
        tree. `pickle` memoizes each ancestor, so the recursion for the next one stops there.
        """
        if self is EMPTY_HISTORY:
            return "EMPTY_HISTORY"
        length = self.index + 1
        ancestors = []
        node = self
        for distance in range(1, (length & -length) + 1):
            node = node.parent
            if distance.bit_count() == 1:
                ancestors.append(node)
        return _restore_node, (self.message, *reversed(ancestors))

    def iter_backward(self) -> Iterator[MessageNode]:
        """Yield this node and its ancestors, newest first, without `EMPTY_HISTORY`."""
        node = self
        while node.index >= 0:
            yield node
            node = node.parent

    def list_nodes(self) -> list[MessageNode]:
        """Return the node of every message, oldest first."""
        return list(self.iter_backward())[::-1]

    def format_path(self, block: Block) -> str:
        """Return the path of `block` in the request as sent, which `input_transformations` uses."""
        return f"messages.{self.index}.content.{block.index}"

    def format_merged_path(self, block: Block, after: bool = False) -> str:
        """Return the path of `block` in the merged messages, which errors use. `after` adds 1 to the block index."""
        return f"messages.{self.merged_index}.content.{self.merged_offset + block.index + after}"

    def list_thinking_blocks(self) -> list[tuple[MessageNode, Block]]:
        """Return every thinking block of the history with its node, oldest first."""
        return [
            (node, block) for node in self.list_nodes() for block in node.message.blocks if block.kind in THINKING_TYPES
        ]


def _restore_node(message: Message, *ancestors: MessageNode) -> MessageNode:
    """Return the node that `MessageNode.__reduce__` pickled. The last of `ancestors` is its parent."""
    return MessageNode(ancestors[-1], message)


EMPTY_HISTORY = MessageNode(None, Message("", (), 0, 0))


class NodeTable:
    """Creates one node for each pair of a parent and a message, so that equal histories are the same object."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[MessageNode, Message], MessageNode] = {}

    def append_messages(self, node: MessageNode, messages: Iterable[Message]) -> MessageNode:
        """Return the history `node` extended by `messages`."""
        nodes = self.nodes
        for message in messages:
            node = nodes.get(key := (node, message)) or nodes.setdefault(key, MessageNode(node, message))
        return node


class SystemPrompt(Struct, array_like=True, eq=False, gc=False):
    """The digested `system` field of a request."""

    digest: bytes
    blocks: tuple[Block, ...]
    token_count: int
    has_cache_control: bool  # whether any block has `cache_control`
    text_span: TextSpan | None = None


class Tool(Struct, array_like=True, gc=False):
    """One digested tool definition."""

    name: str
    index: int
    digest: bytes
    token_count: int
    deferred: bool
    cache_ttl: str = ""
    definition: Json | None = None  # set only with `serving=True`


class Toolset(Struct, array_like=True, eq=False, gc=False):
    """The digested `tools` field of a request."""

    digest: bytes  # of the tools that are not deferred, in any order
    tools: dict[str, Tool]
    token_count: int  # of the tools that are not deferred
    has_cache_control: bool
    text_span: TextSpan | None = None
    mcp_toolsets: dict[str, McpToolset] = {}  # by server name


class ParsedRequest(Struct):
    """A request body with its digested system prompt, tools and history."""

    body: RequestBody  # `body.messages` omits the messages before a checkpoint; `history` is complete
    system: SystemPrompt
    tools: Toolset
    history: MessageNode

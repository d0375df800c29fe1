"""Predicts which thinking blocks of a request fail the prefix check, so that a recovery affects no other block."""

from collections.abc import Iterator, Set
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_64_intdigest

from thinkbind.analysis.keys import compute_key
from thinkbind.analysis.ledger import Ledger
from thinkbind.binding.history import Block, ParsedRequest
from thinkbind.binding.models import Model, Rules
from thinkbind.binding.records import CompactionBinding, LookupFailure, ThinkingBinding
from thinkbind.binding.state import PREFIX_MISMATCH, MismatchKind, ValidationContext, ValidationState
from thinkbind.protocol.body import THINKING_TYPES, Json
from thinkbind.rewrite.thinking import BlockPosition, find_thinking_blocks

BlockId: TypeAlias = int  # the digest of a signature, which is long


class Prediction(NamedTuple):
    """The thinking blocks of one request that fail, or may fail. The API refuses none of the others."""

    stale: Set[BlockId]
    untraced: Set[BlockId]  # not seen issued
    uncertain: Set[BlockId]  # they fail only if an earlier untraced block is valid

    @property
    def possibly_stale_ids(self) -> Set[BlockId]:
        """The blocks that are not known to pass."""
        return self.stale | self.untraced | self.uncertain


def compute_block_id(signature: str) -> BlockId:
    """Return the id of the thinking block that has `signature`."""
    return xxh3_64_intdigest(signature.encode(errors="surrogatepass"))


def find_block_ids(body: Json) -> dict[BlockPosition, BlockId]:
    """Return the position and the id of each thinking block in the request `body`, in order."""
    signatures = find_thinking_blocks(body["messages"])
    return {position: compute_block_id(signature) for position, signature in signatures.items()}


class InspectedRequest:
    """A request as the caller made it, before any patch."""

    def __init__(self, body: Json, parsed: ParsedRequest, model: Model) -> None:
        self._parsed = parsed
        self._model = model
        self._block_ids = find_block_ids(body)

    def compute_context_keys(self) -> dict[BlockId, int]:
        """Return a key for each thinking block after the last compaction. Equal keys get equal verdicts from the API.

        A key covers the model, the system prompt, the tools, the block and all blocks before it.
        """
        tool_digests = sorted(tool.digest for tool in self._parsed.tools.tools.values())
        key = compute_key(self._model.id, self._parsed.system.digest, tool_digests)
        keys: dict[BlockId, int] = {}
        for position, block in self._iter_blocks():
            key = xxh3_64_intdigest(block.digest, key)
            if block.kind == "compaction":
                keys.clear()
            elif block.kind in THINKING_TYPES:
                keys[self._block_ids[position]] = key
        return keys

    def predict(self, ledger: Ledger, rules: Rules, removed_ids: Set[BlockId]) -> Prediction:
        """Validate the request as an enforced account would, if the blocks `removed_ids` were known to fail."""
        if self._model.prefix_check == "none":
            return Prediction(set(), set(), set())
        ids_by_digest = {
            block.digest: self._block_ids[position]
            for position, block in self._iter_blocks()
            if block.kind in THINKING_TYPES
        }
        removed_digests = frozenset(digest for digest, block_id in ids_by_digest.items() if block_id in removed_ids)

        def lookup_binding(block: Block) -> ThinkingBinding | CompactionBinding | LookupFailure:
            issued = None if block.digest in removed_digests else ledger.get_block(block.digest)
            # A baseline is a guess: the request that it came from may not have been checked.
            return issued.binding if issued and issued.reply_message else LookupFailure.UNSEEN

        parsed = self._parsed
        context = ValidationContext(
            self._model, None, True, parsed.system.digest, parsed.tools, known_stale_ids=removed_digests
        )
        state = ValidationState(rules, lookup_binding, context, {})
        for node in parsed.history.list_nodes():
            state.visit(node)
        untraced = {ids_by_digest[untraced.block.digest] for untraced in state.untraced} - removed_ids
        stale: set[BlockId] = set()
        uncertain: set[BlockId] = set()
        for mismatch in state.mismatches:
            if mismatch.reason == PREFIX_MISMATCH:
                is_certain = mismatch.kind is MismatchKind.PREFIX or not untraced
                (stale if is_certain else uncertain).add(ids_by_digest[mismatch.block.digest])
        return Prediction(stale, untraced, uncertain)

    def _iter_blocks(self) -> Iterator[tuple[BlockPosition, Block]]:
        for node in self._parsed.history.list_nodes():
            for block in node.message.blocks:
                yield (node.index, block.index), block

"""Builds the ledger's records of blocks: from the reply that issued them, or from the first request that sent them."""

from collections.abc import Iterator

from msgspec.structs import replace

from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.recorded import RecordedVerdict
from thinkbind.analysis.records import AnalyzedExchange, IssuedBlock
from thinkbind.analysis.report import INVALID_SIGNATURE
from thinkbind.analysis.results import Replay
from thinkbind.binding.digests import compute_thinking_id
from thinkbind.binding.history import MessageNode
from thinkbind.binding.records import BindingLookup, LookupFailure, RecentBlockDigests
from thinkbind.binding.state import ValidationState
from thinkbind.protocol.body import THINKING_TYPES

# The ids of blocks whose signature a logger has emptied. The real signature is unknown.
UNSIGNED_BLOCK_IDS = frozenset(compute_thinking_id(kind, "") for kind in THINKING_TYPES)
_NO_RECENT_BLOCKS = RecentBlockDigests()


def bind_reply_blocks(
    analyzed: AnalyzedExchange, node: MessageNode, state: ValidationState, knows_predecessor: bool = True
) -> list[IssuedBlock]:
    """Return the records of the signed blocks in the reply at `node`. `state` is advanced through the reply."""
    message = node.message
    account = analyzed.exchange.account
    blocks = []
    state.add_mcp_listings(message.mcp_listings)
    for block in message.blocks:
        if block.kind == "compaction" and block.status == "signed":
            blocks.append(IssuedBlock(state.build_compaction_binding(), block, analyzed.id, node.index, message))
        elif block.status == "signed":
            binding = state.build_thinking_binding(message.fallback_index == block.index - 1)
            # The ledger has the whole request, so it needs no digests of recent blocks to locate an edit.
            binding = replace(binding, account=account and account.id, recent_blocks=_NO_RECENT_BLOCKS)
            if not knows_predecessor or binding.predecessor in UNSIGNED_BLOCK_IDS:
                binding = replace(binding, predecessor=None, depth=None)
            blocks.append(IssuedBlock(binding, block, analyzed.id, node.index, message))
        state.add_reply_block(block)
    return blocks


def iter_rejected_signatures(
    analyzed: AnalyzedExchange, verdict: RecordedVerdict, ledger: Ledger
) -> Iterator[IssuedBlock]:
    """Yield a record for an unknown block whose signature the API rejected as invalid."""
    if verdict.is_refusal and verdict.failing[0].reason == INVALID_SIGNATURE:
        for node, block in verdict.blocks.values():
            if not ledger.get_block(block.digest):
                yield IssuedBlock(LookupFailure.INVALID, block, analyzed.id, node.index)


def iter_sealed_blocks(
    analyzed: AnalyzedExchange, replay: Replay, ledger: Ledger, lookup_binding: BindingLookup
) -> Iterator[IssuedBlock]:
    """Yield a record for each unknown block that thinkbind's own server issued in an earlier run."""
    for reply in replay.new_replies:
        for node, block in reply.list_sent_blocks():
            if block.kind in THINKING_TYPES and not ledger.get_block(block.digest):
                yield IssuedBlock(lookup_binding(block), block, analyzed.id, node.index)


def iter_baselines(
    analyzed: AnalyzedExchange, state: ValidationState, verdict: RecordedVerdict | None, ledger: Ledger
) -> Iterator[IssuedBlock]:
    """Yield a record for each untraced block. The request is its baseline unless the API rejected either."""
    if analyzed.exchange.has_assumed_thinking:
        return  # an assistant message without a logged reply may be a few-shot example, which never had thinking
    rejected_paths = verdict.paths if verdict else frozenset()
    for untraced in state.untraced:
        node, block = untraced.node, untraced.block
        known = ledger.get_block(block.digest)
        if known and (known.reply_message or known.binding is not LookupFailure.UNSEEN):
            continue
        is_accepted = analyzed.exchange.is_accepted and node.format_path(block) not in rejected_paths
        is_baseline = is_accepted and block.status == "signed"
        binding = untraced.baseline if is_baseline else LookupFailure.UNSEEN
        yield IssuedBlock(binding, block, analyzed.id, node.index, was_valid=is_baseline)

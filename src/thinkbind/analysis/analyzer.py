"""`TrafficAnalyzer`: runs the stages on each exchange, and passes their results to the ledger."""

from collections.abc import Container, Sequence

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.analysis import bindings, origins
from thinkbind.analysis.causes.thinking.classifier import find_lost_thinking
from thinkbind.analysis.classifier import EditClassifier
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.findings import FindingCollector
from thinkbind.analysis.keys import compute_unanswered_key
from thinkbind.analysis.ledger import Ledger, LedgerLimits
from thinkbind.analysis.origins import OriginMatching
from thinkbind.analysis.quotes import add_excerpt
from thinkbind.analysis.recorded import is_thinking_error, read_recorded_verdict
from thinkbind.analysis.records import (
    AnalyzedExchange,
    ExchangeGroup,
    ExchangeId,
    HistoryPosition,
    TrimState,
)
from thinkbind.analysis.replay import ReplayTracker
from thinkbind.analysis.report import Failing, Finding
from thinkbind.analysis.results import Replay
from thinkbind.analysis.retention import compute_trim_state, rate_loss, sample_retention
from thinkbind.analysis.text_store import SpooledTextStore, TextReader
from thinkbind.analysis.threads import expand_thread
from thinkbind.analysis.validation import ExchangeValidator, summarize_validation
from thinkbind.binding.history import MessageNode
from thinkbind.binding.models import Rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.records import BindingLookup
from thinkbind.binding.state import ValidationState
from thinkbind.flow import Response

_MAX_CACHE_BYTES = 32 * 2**20
_CACHE_SHARE = 16  # the parser's caches take about one part in this many of a bounded ledger's size


class AnalysisResult(Struct, frozen=True):
    """The result of analyzing one exchange."""

    analyzed: AnalyzedExchange
    conversation: ExchangeGroup
    findings: Sequence[Finding] = ()  # those that this request is the first to show
    lost_thinking: Finding | None = None  # set when the conversation starts to lose thinking, or falls below half
    failing: Sequence[Failing] = ()

    def list_edits(self) -> list[Finding]:
        """Return the edits in this request, new or not.

        In a conversation that mixes models with and without the prefix check, only what the API rejects is an edit.
        """
        return [
            accumulator.build_finding()
            for accumulator in self.conversation.accumulators.values()
            if accumulator.last_request_index == self.analyzed.index
            and accumulator.finding.severity == "error"
            and not (accumulator.is_latent and self.conversation.reaches_prefix_check)
        ]


class TrafficAnalyzer:
    """Analyzes exchanges one after another. It is not thread-safe.

    `text_store` keeps text for findings to quote; without one, no finding holds any of the user's text.
    `lookup_sealed_binding` opens the signatures of thinkbind's own server. Verdicts then come from the signatures, and
    the ledger only explains them. `limits` bound the memory, for a process that runs indefinitely.
    Pass `text_reader` instead of `text_store` for exchanges that were parsed elsewhere. Findings then get no excerpts
    until the caller adds them with `quotes`.
    """

    def __init__(
        self,
        rules: Rules,
        text_store: SpooledTextStore | None = None,
        lookup_sealed_binding: BindingLookup | None = None,
        limits: LedgerLimits | None = None,
        *,
        text_reader: TextReader | None = None,
    ) -> None:
        cache_bytes = min(_MAX_CACHE_BYTES, limits.max_bytes // _CACHE_SHARE) if limits else _MAX_CACHE_BYTES
        self.rules = rules
        self.text_store = text_store
        self.text_reader = text_reader or text_store
        self.parser = RequestParser(text_store=text_store, max_cache_bytes=cache_bytes)
        self.ledger = Ledger(limits)
        self._lookup_sealed_binding = lookup_sealed_binding
        self._validator = ExchangeValidator(rules, self.ledger, lookup_sealed_binding, cache_bytes // 2)
        self._replay_tracker = ReplayTracker(self.ledger, cache_bytes // 2)
        self._classifier = EditClassifier(self.ledger, self._validator.binding_validator, self.text_reader)

    def ignore_repair_insertions(self, digests: Container[bytes]) -> None:
        """Do not report the absence of the blocks with these `digests`, which repair had added, as an edit."""
        self._classifier.repair_insertions = digests

    def analyze(
        self,
        exchange: Exchange,
        index: int | None = None,
        *,
        is_reply_claimed: bool | None = None,
        origin_matching: OriginMatching = OriginMatching.EXACT,
        pending: bool = False,
    ) -> AnalysisResult:
        """Analyze `exchange`, which is at `index` in the log if the calls are in another order.

        `is_reply_claimed` says whether some request continues this one exactly, if the whole log is known.
        `origin_matching` applies if it has no response. In live traffic, a missing response means a disconnect.
        A `pending` exchange has not been sent yet: call `add_response` when its response is known.
        """
        ledger = self.ledger
        index = ledger.request_count if index is None else index
        ledger.select_scope(exchange)
        exchange = self._check_url_sources(expand_thread(exchange, ledger, self.parser))
        if exchange.unchecked_reason:
            analyzed = AnalyzedExchange(ExchangeId(index, index), exchange, HistoryPosition(), TrimState())
            result = AnalysisResult(analyzed, ledger.add_exchange(analyzed, exchange.history.list_nodes()))
        else:
            result, state = self._analyze_request(exchange, index, is_reply_claimed)
            if exchange.reply:
                self._add_reply(result.analyzed, MessageNode(exchange.history, exchange.reply.message), state)
            elif not pending:
                keys = [compute_unanswered_key(result.analyzed.position)]
                if exchange.is_reply_unknown and not exchange.is_compaction:
                    keys += origins.list_origin_keys(exchange.history, state.prefix, origin_matching)
                ledger.index_exchange(result.analyzed, keys)
        ledger.enforce_limits()
        return result

    def add_response(self, pending: AnalyzedExchange, response: Response) -> None:
        """Complete an exchange that was analyzed as `pending`. Raises `ApiError` for a malformed reply."""
        ledger = self.ledger
        exchange = pending.exchange.with_response(response)
        ledger.select_scope(exchange)
        if analyzed := ledger.get_exchange(pending.id):
            ledger.replace_exchange(analyzed, exchange)
            verdict = read_recorded_verdict(exchange)
            rejected_ids = verdict.block_ids if verdict else ()
            ledger.retract_baselines(
                issued
                for issued in analyzed.first_seen
                if exchange.status != 200 or issued.block.digest in rejected_ids
            )
            if is_thinking_error(exchange.error):
                ledger.record_binding_error(analyzed)
            if exchange.reply and not exchange.unchecked_reason:
                state = self._validator.validate(exchange, verdict).state
                # The next request is analyzed before the API says again which untraced blocks it drops.
                knows_predecessor = not state.context.known_stale_ids
                self._add_reply(
                    analyzed, MessageNode(exchange.history, exchange.reply.message), state, knows_predecessor
                )
        ledger.enforce_limits()

    def _analyze_request(
        self, exchange: Exchange, index: int, is_reply_claimed: bool | None
    ) -> tuple[AnalysisResult, ValidationState]:
        """Trace, validate and diagnose a request. Return the result, and the state that its reply is bound to."""
        ledger = self.ledger
        verdict = read_recorded_verdict(exchange)
        if ledger.has_unknown_replies:
            self._infer_origins(exchange)
        replay = self._replay_tracker.trace(exchange)
        parent = ledger.get_exchange(replay.last_origin) if replay.last_origin else None
        conversation_id = self._find_conversation_id(replay, knows_claims=is_reply_claimed is not None)
        model = self._validator.get_serving_model(exchange)
        analyzed = AnalyzedExchange(
            ExchangeId(index if conversation_id is None else conversation_id, index),
            exchange,
            replay.position,
            compute_trim_state(exchange, replay, parent),
            model_checks_prefix=model.prefix_check != "none",
            starts_history=parent is None or replay.new_replies[-1].has_changed_prefix,
            is_reply_claimed=bool(is_reply_claimed),
        )
        conversation = ledger.add_exchange(analyzed, replay.new_nodes)

        if verdict:
            ledger.add_unissued_blocks(analyzed, bindings.iter_rejected_signatures(analyzed, verdict, ledger))
        if lookup := self._lookup_sealed_binding:
            ledger.add_unissued_blocks(analyzed, bindings.iter_sealed_blocks(analyzed, replay, ledger, lookup))
        validated = self._validator.validate(exchange, verdict)
        state = validated.state
        if state.untraced:
            ledger.add_unissued_blocks(analyzed, bindings.iter_baselines(analyzed, state, verdict, ledger))

        collector = FindingCollector(
            ledger, self._classifier, analyzed, conversation, model, self.text_reader is not None
        )
        diagnosis = collector.diagnose(replay, validated, parent)
        for occurrence in diagnosis.occurrences:
            if self.text_store and occurrence.finding and occurrence.quote:
                add_excerpt(occurrence.finding, occurrence.quote, self.text_store)
        findings = ledger.record_diagnosis(analyzed, diagnosis)
        ledger.record_replay(analyzed, replay, sample_retention(analyzed, replay, parent, conversation))
        ledger.record_validation(analyzed, summarize_validation(exchange, replay, validated))
        if exchange.error and is_thinking_error(exchange.error):
            ledger.record_binding_error(analyzed)

        lost_thinking = None
        if (severity := rate_loss(conversation)) and conversation.reported_loss not in (severity, "error"):
            ledger.record_reported_loss(conversation, severity)
            lost_thinking = find_lost_thinking(conversation)
        return AnalysisResult(analyzed, conversation, findings, lost_thinking, validated.failing), state

    def _check_url_sources(self, exchange: Exchange) -> Exchange:
        """Mark a request as unchecked if thinkbind's own server refused it before fetching its URLs."""
        if self._lookup_sealed_binding and exchange.error and not exchange.url_digests:
            blocks = (block for node in exchange.history.iter_backward() for block in node.message.blocks)
            if any(reference.kind == "url" for block in blocks for reference in block.references):
                reason = f"it was refused before its URLs were fetched: {exchange.error}"
                has_thinking = bool(exchange.history.list_thinking_blocks())
                return replace(exchange, unchecked_reason=reason, has_unchecked_thinking=has_thinking)
        return exchange

    def _find_conversation_id(self, replay: Replay, knows_claims: bool) -> int | None:
        """Return the conversation that a request continues or retries, if there is one."""
        if not replay.new_replies:
            for retried in reversed(self.ledger.find_exchanges(compute_unanswered_key(replay.position))):
                conversation = self.ledger.get_conversation(retried.id.conversation_id)
                if conversation and conversation.turn_count == 1 and not retried.exchange.is_reply_unknown:
                    return conversation.id
            return None
        last_reply = replay.new_replies[-1]
        if last_reply.origin:
            # Joining the wrong one of several equal conversations would hide a loss in the other one's retention.
            return None if last_reply.is_ambiguous and not knows_claims else last_reply.origin.conversation_id
        for reply in reversed(replay.new_replies):
            for _, block in reply.list_sent_blocks():
                if block.status == "signed" and (issued := self.ledger.get_block(block.digest)):
                    return issued.origin.conversation_id
        if replay.last_origin:
            return replay.last_origin.conversation_id
        unanswered = self.ledger.find_exchanges(compute_unanswered_key(replay.position_before_last_reply))
        return unanswered[-1].id.conversation_id if unanswered else None

    def _infer_origins(self, exchange: Exchange) -> None:
        for node, block in origins.list_unattributed_replies(exchange.history, self.ledger):
            prefix = self._validator.validate_prefix(exchange, node.parent).prefix
            if origin := origins.find_origin(self.ledger, node.parent, prefix, block):
                state = self._validator.validate(origin.exchange, None).state
                self._add_reply(origin, MessageNode(origin.exchange.history, node.message), state)

    def _add_reply(
        self, analyzed: AnalyzedExchange, node: MessageNode, state: ValidationState, knows_predecessor: bool = True
    ) -> None:
        self.ledger.add_reply(analyzed, node, bindings.bind_reply_blocks(analyzed, node, state, knows_predecessor))

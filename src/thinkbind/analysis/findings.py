"""`FindingCollector`: turns what is wrong with one request into occurrences of causes.

One mistake is one finding, however many requests repeat it.
"""

from collections.abc import Iterable
from typing import Any

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.causes.edit import Edit
from thinkbind.analysis.causes.finding import build_finding
from thinkbind.analysis.causes.messages.classifier import find_changed_url
from thinkbind.analysis.causes.responses import classifier as responses
from thinkbind.analysis.causes.thinking import classifier as thinking
from thinkbind.analysis.classifier import EditClassifier
from thinkbind.analysis.cost import count_rewritten_cache
from thinkbind.analysis.ledger import Ledger
from thinkbind.analysis.recorded import infer_cause_from_error, is_thinking_error
from thinkbind.analysis.records import AnalyzedExchange, BlockFailure, ExchangeGroup, Quote
from thinkbind.analysis.report import INVALID_SIGNATURE, Effect, Severity
from thinkbind.analysis.results import Diagnosis, Occurrence, Replay, ResentReply
from thinkbind.analysis.validation import ValidatedExchange
from thinkbind.binding.models import Model
from thinkbind.binding.state import FATAL_MISMATCHES, PREFIX_MISMATCH, Mismatch, MismatchKind
from thinkbind.credentials import mask_credentials
from thinkbind.protocol.body import THINKING_TYPES
from thinkbind.rewrite.repairability import get_repair_option

_BUG_NOTE = "thinkbind saw no edit here, but the API is right; please report this as a bug in thinkbind"
_MAX_ERROR_LENGTH = 600


class FindingCollector:
    """Diagnoses one request. It reads the ledger and never changes it."""

    def __init__(
        self,
        ledger: Ledger,
        classifier: EditClassifier,
        analyzed: AnalyzedExchange,
        conversation: ExchangeGroup,
        model: Model,
        include_content: bool,
    ) -> None:
        self._ledger = ledger
        self._classifier = classifier
        self._analyzed = analyzed
        self._exchange = analyzed.exchange
        self._conversation = conversation
        self._model = model
        self._include_content = include_content
        self._occurrences: dict[Cause, Occurrence] = {}
        self._failures: list[tuple[bytes, BlockFailure]] = []

    def diagnose(self, replay: Replay, validated: ValidatedExchange, parent: AnalyzedExchange | None) -> Diagnosis:
        """Return the causes that the request shows. `parent` is the exchange whose reply it continues."""
        for reply in replay.new_replies:
            self._check_run(reply)
        if validated.mismatches:
            self._collect_edits(replay, validated)
            if parent and self._failures:
                self._count_cache_cost(parent)
        if validated.failing:
            self._collect_drops(validated)
        if validated.verdict:
            self._collect_unexplained_failures(replay, validated)
        elif self._exchange.status == 400:
            self._collect_refusal()
        for reply in () if self._exchange.has_assumed_thinking else replay.new_replies:
            self._check_visible_text(reply)
        if parent:
            self._compare_with_parent(parent, replay.new_replies[-1])
        return Diagnosis(list(self._occurrences.values()), self._failures)

    def _needs_finding(self, cause: Cause, is_latent: bool) -> bool:
        """Return whether `cause` is new in the conversation, or was latent and now is not."""
        known = self._occurrences.get(cause) or self._conversation.accumulators.get(cause)
        return known is None or (known.is_latent and not is_latent)

    def _add_finding(
        self, cause: Cause, severity: Severity, origin_index: int | None = None, is_latent: bool = False, **fields: Any
    ) -> None:
        if self._needs_finding(cause, is_latent):
            details = fields.pop("role", ""), fields.pop("is_user_text", False)
            fields["repair"] = get_repair_option(cause.value, self._model, self._exchange.route.platform, *details)
            finding = build_finding(cause, severity, self._analyzed, self._conversation, origin_index, **fields)
            self._occurrences[cause] = Occurrence(cause, finding, is_latent)

    def _count_blocks(self, cause: Cause, block_ids: Iterable[bytes] = (), is_latent: bool = False) -> None:
        """Count this request and `block_ids` for `cause`, unless they are latent and the finding is not."""
        known = self._occurrences.get(cause) or self._conversation.accumulators[cause]
        if known.is_latent or not is_latent:
            self._occurrences.setdefault(cause, Occurrence(cause, None, known.is_latent)).block_ids += block_ids

    def _add_warning(
        self,
        cause: Cause,
        path: str | None,
        block_ids: Iterable[bytes] = (),
        origin_index: int | None = None,
        **fields: Any,
    ) -> None:
        self._add_finding(cause, "warning", origin_index, is_latent=True, path=path, block=path, **fields)
        self._count_blocks(cause, block_ids, is_latent=True)

    def _quote_error(self) -> str | None:
        return mask_credentials(self._exchange.error)[:_MAX_ERROR_LENGTH] or None if self._include_content else None

    def _find_error_cause(self) -> Cause | None:
        """Return the cause of an error that the API would report for this request, if one was found."""
        return next((cause for cause, occurrence in self._occurrences.items() if not occurrence.is_latent), None)

    def _check_run(self, reply: ResentReply) -> None:
        if reply.origin and (split := thinking.find_split_run(reply)):
            path, block_ids = split
            kept = [block for _, block in reply.list_sent_blocks() if block.kind in THINKING_TYPES]
            kept_ids = {block.digest for block in kept}
            omitted = [block for block in reply.issued_blocks if block.digest not in kept_ids]
            is_refused = is_thinking_error(self._exchange.error)
            self._add_finding(
                Cause.THINKING_RUN_SPLIT,
                "error",
                reply.origin.request_index,
                path=f"messages.{reply.nodes[0].index}",
                block=path,
                effect="refused" if is_refused else None,
                pattern=thinking.describe_omitted_blocks(omitted, kept),
                api_said=self._quote_error() if is_refused and not self._exchange.account else None,
            )
            self._count_blocks(Cause.THINKING_RUN_SPLIT, block_ids)

    def _collect_edits(self, replay: Replay, validated: ValidatedExchange) -> None:
        stale = self._list_stale_blocks(validated)
        known_causes = [self._get_known_causes(mismatch) for mismatch in stale]
        new_mismatches = [mismatch for mismatch, causes in zip(stale, known_causes, strict=True) if causes is None]
        edits = []
        if new_mismatches:
            context = validated.state.context
            edits = self._classifier.classify(self._exchange, context, stale, new_mismatches, replay.new_replies)
        causes: tuple[Cause, ...] = ()
        for mismatch, known in zip(stale, known_causes, strict=True):
            if known is None:
                # A block that no edit affects fails because the one before it did.
                affecting = [edit for edit in edits if edit.affects(mismatch)] or ([] if causes else edits[:1])
                causes = tuple(self._add_edit(edit, mismatch, validated) for edit in affecting) or causes
                self._failures.append((mismatch.block.digest, BlockFailure(self._get_conditions(mismatch), causes)))
            else:
                causes = known
            for cause in causes:
                self._count_blocks(cause, (mismatch.block.digest,), _is_latent(mismatch))

    def _list_stale_blocks(self, validated: ValidatedExchange) -> list[Mismatch]:
        """Return the stale blocks, except those that the API is on record as accepting."""
        stale = [mismatch for mismatch in validated.mismatches if mismatch.kind]
        accepted = responses.list_accepted_mismatches(stale, validated.verdict) if validated.verdict else []
        # Where only a baseline changed, there was no verdict of ours to be wrong.
        if traced := [mismatch for mismatch in accepted if mismatch.binding and mismatch.binding.model]:
            self._add_warning(Cause.VERDICT_DIFFERS, traced[0].path, (mismatch.block.digest for mismatch in traced))
        accepted_ids = set(map(id, accepted))
        return [mismatch for mismatch in stale if id(mismatch) not in accepted_ids]

    def _get_conditions(self, mismatch: Mismatch) -> object:
        return self._conversation.id, mismatch.prefix, mismatch.kind, mismatch.reason

    def _get_known_causes(self, mismatch: Mismatch) -> tuple[Cause, ...] | None:
        """Return the causes of a block that has failed in the same way before."""
        issued = self._ledger.get_block(mismatch.block.digest)
        failure = issued and issued.failure
        return failure.causes if failure and failure.conditions == self._get_conditions(mismatch) else None

    def _add_edit(self, edit: Edit, mismatch: Mismatch, validated: ValidatedExchange) -> Cause:
        """Add the finding for `edit` if it is new, and return the cause under which `mismatch` is counted."""
        if edit.cause is Cause.PREDECESSOR_MISSING and Cause.THINKING_RUN_SPLIT in self._occurrences:
            return Cause.THINKING_RUN_SPLIT  # the gap is the missing part of the run
        is_latent = _is_latent(mismatch)
        if not self._needs_finding(edit.cause, is_latent):
            return edit.cause
        effect: Effect = "refused" if mismatch.kind in FATAL_MISMATCHES else validated.effect
        if is_latent:
            effect = "hidden" if mismatch.reason else "unchecked"
        fields: dict[str, Any] = {"path": edit.path}
        if validated.verdict and validated.verdict.failing and not self._exchange.account:
            fields["api_said"] = self._quote_error() or responses.format_recorded_failures(validated.verdict.failing)
        issued = self._ledger.get_block(mismatch.block.digest)
        origin_index = issued.origin.request_index if issued and issued.has_reliable_origin else None
        notes = [edit.note] if edit.note else []
        fields.update(block=mismatch.path, pattern=edit.pattern, effect=effect, notes=notes)
        fields.update(variant=edit.variant, role=edit.role, is_user_text=edit.is_user_text)
        self._add_finding(edit.cause, "error", origin_index, is_latent, **fields)
        if self._include_content:
            self._occurrences[edit.cause].quote = Quote(edit.build_excerpt, edit.label, edit.spans)
        return edit.cause

    def _count_cache_cost(self, parent: AnalyzedExchange) -> None:
        """Add the cache tokens that this request rewrote to the cause of its first new failure."""
        cause = next((cause for _, failure in self._failures for cause in failure.causes), None)
        if cause and (occurrence := self._occurrences.get(cause)):
            occurrence.parent_index = parent.index
            occurrence.cache_rewritten = count_rewritten_cache(parent.exchange, self._exchange)

    def _collect_drops(self, validated: ValidatedExchange) -> None:
        for cause, paths in responses.iter_drops(validated.failing):
            ids_by_path = {mismatch.path: mismatch.block.digest for mismatch in validated.mismatches}
            block_ids = (ids_by_path.get(path) or path.encode() for path in paths)
            self._add_warning(cause, paths[0], block_ids, effect="dropped")

    def _collect_unexplained_failures(self, replay: Replay, validated: ValidatedExchange) -> None:
        """Add the failures that the API reported and that we did not find."""
        verdict, error = validated.verdict, self._exchange.error
        assert verdict
        explained_paths = {mismatch.path for mismatch in validated.mismatches if mismatch.kind}
        for failing in verdict.failing:
            if failing.reason not in (INVALID_SIGNATURE, PREFIX_MISMATCH) or failing.path in explained_paths:
                continue
            located = verdict.blocks.get(failing.path)
            cause = self._find_error_cause() if failing.reason == PREFIX_MISMATCH else None
            if cause is None:
                cause = infer_cause_from_error(error) if error else Cause.HISTORY_EDITED
                notes = []
                if located and failing.reason == INVALID_SIGNATURE:
                    notes.append(thinking.describe_signature_damage(*located, replay.new_replies))
                elif located and (issued := self._ledger.get_block(located[1].digest)) and issued.is_traced:
                    notes.append(_BUG_NOTE)
                api_said = self._quote_error() or responses.format_recorded_failures(verdict.failing)
                self._add_finding(
                    cause,
                    "error",
                    path=failing.path,
                    block=failing.path,
                    effect=verdict.effect,
                    api_said=api_said,
                    notes=notes,
                )
            self._count_blocks(cause, [located[1].digest] if located else [])

    def _collect_refusal(self) -> None:
        """Add a 400 that names no failing signature. It is an error if it is about a thinking block."""
        error = self._exchange.error
        if not is_thinking_error(error):
            if not self._exchange.is_injected_fault:
                self._add_warning(Cause.REQUEST_REFUSED, None, api_said=self._quote_error())
        elif not self._find_error_cause():
            cause = infer_cause_from_error(error)
            reordered = self._occurrences.get(Cause.REPLY_REORDERED)
            fields: dict[str, Any] = {"api_said": self._quote_error()}
            if cause is Cause.THINKING_RUN_SPLIT and reordered:
                cause = Cause.REPLY_REORDERED
                if finding := reordered.finding:
                    fields.update(path=finding.path, block=finding.block, effect="refused")
            self._add_finding(cause, "error", **fields)
            self._count_blocks(cause, reordered.block_ids if reordered else ())

    def _check_visible_text(self, reply: ResentReply) -> None:
        for node, block in reply.list_sent_blocks():
            issued = self._ledger.get_block(block.digest) if block.kind == "thinking" and block.status else None
            if issued and issued.block.visible_text_digest != block.visible_text_digest:
                path = node.format_path(block)
                self._add_warning(Cause.THINKING_TEXT_CHANGED, path, [block.digest], issued.origin.request_index)

    def _compare_with_parent(self, parent: AnalyzedExchange, reply: ResentReply) -> None:
        if parent.exchange.user_profile_digest != self._exchange.user_profile_digest:
            self._add_warning(Cause.USER_PROFILE_CHANGED, None, origin_index=parent.index)
        # Without the fetched bytes, a changed URL may or may not be an edit.
        can_compare = reply.origin and not (reply.has_changed_prefix or self._exchange.url_digests)
        if can_compare and reply.issued_blocks and not self._find_error_cause():
            path = find_changed_url(parent.exchange.history, reply.nodes[0].parent)
            if path:
                self._add_warning(Cause.URL_CHANGED, path, origin_index=parent.index)


def _is_latent(mismatch: Mismatch) -> bool:
    """Return whether the API does not reject a stale block on this model."""
    return mismatch.reason != PREFIX_MISMATCH and mismatch.kind is not MismatchKind.INVALID

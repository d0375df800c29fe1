"""Validates a request: parses it, expands its thread, checks its parameters and history, and checks its bindings."""

from __future__ import annotations

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkbind.backends.base import Transcript
from thinkbind.binding.canonical import compute_digest
from thinkbind.binding.fold_cache import FoldCache
from thinkbind.binding.history import ParsedRequest, Reference
from thinkbind.binding.models import Model, Rules
from thinkbind.binding.parser import RequestParser
from thinkbind.binding.rejection import build_binding_error
from thinkbind.binding.runs import find_modified_run
from thinkbind.binding.state import ValidationContext, ValidationState
from thinkbind.binding.validator import BindingValidator, MismatchAction, choose_action, find_rejected_block
from thinkbind.protocol import betas
from thinkbind.protocol.body import Fallback, Json, decode_json
from thinkbind.protocol.dialects import DIALECTS, refine_route
from thinkbind.protocol.errors import build_modified_run_error
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.sealing import Sealer
from thinkbind.server.messages import compaction, threads
from thinkbind.server.messages.context import ModelContext, SourceContent
from thinkbind.server.messages.context_editing import ContextEdit, parse_edits
from thinkbind.server.messages.conversation_state import ConversationConfig, ConversationState
from thinkbind.server.messages.parameters import build_fallback_body, check_effort, check_parameters
from thinkbind.server.messages.request import IncomingRequest
from thinkbind.server.messages.sources import SourceResolver
from thinkbind.storage import Storage


class ValidatedRequest(Struct):
    """A request that the API accepts, evaluated for one model."""

    incoming: IncomingRequest
    expanded_body: bytes  # the request body, with the stored content of its thread
    request: ParsedRequest
    model: Model
    conversation: ConversationState
    edits: list[ContextEdit]
    url_contents: dict[Reference, SourceContent]
    state: ValidationState
    model_context: ModelContext
    has_cache_control: bool


class RequestValidator:
    """Turns an `IncomingRequest` into a `ValidatedRequest`, or raises the `ApiError` that the API would return.

    With `keep_going`, neither a prefix mismatch nor a modified run of thinking rejects the request.
    """

    def __init__(
        self,
        rules: Rules,
        sealer: Sealer,
        storage: Storage,
        sources: SourceResolver,
        parser: RequestParser,
        keep_going: bool = False,
    ) -> None:
        self.rules = rules
        self.sealer = sealer
        self.storage = storage
        self.sources = sources
        self._parser = parser
        self._keep_going = keep_going
        self._binding_validator = BindingValidator(rules, sealer.lookup_binding)
        self._conversation_cache = FoldCache[ConversationConfig, ConversationState]()
        self._key_generation = sealer.ring.generation

    async def validate_request(self, incoming: IncomingRequest) -> ValidatedRequest:
        """Parse and validate `incoming`. Raises `ApiError` if it is rejected."""
        expanded_body, request = await self.parse_request(incoming)
        return await self._validate_parsed(incoming, expanded_body, request)

    async def parse_request(self, incoming: IncomingRequest) -> tuple[bytes, ParsedRequest]:
        """Set `incoming.request`, and return the body, with its thread expanded, and the parsed request.

        Raises `ApiError`, and leaves `incoming.request` None, if the body is malformed or its thread is unavailable.
        """
        incoming.request = None  # an interceptor may have parsed the body and then replaced it
        route = incoming.route
        expanded_body = incoming.raw_body = DIALECTS[route.dialect].decode_request(incoming.raw_body, route)
        request = self._parser.parse(expanded_body)
        if route.platform != "anthropic":
            host = incoming.headers.get(b"host", b"").decode("latin-1")
            route = incoming.route = refine_route(route, request.body.model, host)
        if request.body.thread:
            expanded_body = await threads.expand_thread(self.storage, incoming, request.body)
            if expanded_body is not incoming.raw_body:
                request = self._parser.parse(expanded_body)
        body = request.body
        if PLATFORMS[route.platform].betas_in_body:
            body.model = route.model or body.model
            body.stream = body.stream if route.stream is None else route.stream
            incoming.betas |= frozenset(body.anthropic_beta or ())
        incoming.request = request
        return expanded_body, request

    async def validate_fallback(self, validated: ValidatedRequest, fallback: Fallback) -> ValidatedRequest:
        """Validate the request again with the model and the parameters of `fallback`."""
        model = self.rules.get_requested_model(fallback.model, validated.incoming.route.platform)
        request = replace(validated.request, body=build_fallback_body(validated.request.body, fallback, model))
        return await self._validate_parsed(validated.incoming, validated.expanded_body, request, is_fallback=True)

    async def validate_after_compaction(self, validated: ValidatedRequest, block: Json) -> ValidatedRequest:
        """Validate the request again with the reply's compaction `block` appended as an assistant message."""
        body = decode_json(validated.expanded_body)
        body["messages"].append({"role": "assistant", "content": [block]})
        expanded_body = msgspec.json.encode(body)
        return await self._validate_parsed(
            validated.incoming,
            expanded_body,
            replace(validated.request, history=self._parser.parse(expanded_body).history),
        )

    async def render_transcript(self, validated: ValidatedRequest) -> Transcript:
        """Return the transcript that the model reads, including the content of uploaded files."""
        files = await self.sources.read_files(validated.incoming.account.id, validated.conversation.sources)
        return validated.model_context.render_transcript(
            decode_json(validated.expanded_body), self.sealer, validated.url_contents | files
        )

    async def _validate_parsed(
        self, incoming: IncomingRequest, expanded_body: bytes, request: ParsedRequest, is_fallback: bool = False
    ) -> ValidatedRequest:
        body = request.body
        if incoming.substitute and not is_fallback:
            model = incoming.substitute.model
        else:
            model = self.rules.get_requested_model(body.model, incoming.route.platform)
        check_parameters(body, model, incoming, self.rules.settings)
        edits = parse_edits(body.context_management, model, incoming.betas) if body.context_management else []
        if body.thread and not is_fallback:
            threads.check_thread_parameters(incoming, body, edits)

        config = ConversationConfig(model, incoming.route.platform, incoming.betas, request.tools, self.rules)
        conversation = self._conversation_cache.fold(request.history, config, ConversationState.create)
        conversation.check_end(body, compacting=bool(body.compaction) and not incoming.route.counts_tokens)
        check_effort(body, model, conversation.message_efforts)
        if conversation.summary:
            compaction.verify_block(*conversation.summary, self.sealer)

        url_contents: dict[Reference, SourceContent] = {}
        source_tokens = 0
        if conversation.sources:
            url_contents, source_tokens = await self.sources.resolve_references(
                incoming.account.id, conversation.sources
            )
            incoming.url_digests = frozenset(
                (url.target, compute_digest(source.data)) for url, source in url_contents.items()
            )

        state = self._validate_bindings(incoming, request, model, checks_runs=not (is_fallback or self._keep_going))
        model_context = ModelContext(request, conversation, state.mismatches, edits, source_tokens)
        has_cache_control = (
            conversation.has_cache_control
            or request.system.has_cache_control
            or request.tools.has_cache_control
            or bool(body.cache_control)
        )
        return ValidatedRequest(
            incoming,
            expanded_body,
            request,
            model,
            conversation,
            edits,
            url_contents,
            state,
            model_context,
            has_cache_control,
        )

    def _validate_bindings(
        self, incoming: IncomingRequest, request: ParsedRequest, model: Model, checks_runs: bool
    ) -> ValidationState:
        """Check the thinking blocks of `request` and return the final state. Raises `ApiError` for a rejected block."""
        ring = self.sealer.ring
        ring.refresh()
        if ring.generation != self._key_generation:
            self._key_generation = ring.generation
            self._binding_validator.clear_cache()
        action = choose_action(
            model, request.body.mismatch_behavior, legacy_account=incoming.account.legacy, batch=incoming.is_batch
        )
        enforced = action is not MismatchAction.ALLOW
        context = ValidationContext(
            model, incoming.account, enforced, request.system.digest, request.tools, incoming.url_digests
        )
        state = self._binding_validator.validate(request.history, context)
        rejected = find_rejected_block(state.mismatches, action)
        if checks_runs and (path := find_modified_run(request.history, self.sealer.lookup_binding, model)):
            # A damaged signature makes its run look incomplete, so that error has priority.
            rejected = find_rejected_block(state.mismatches, MismatchAction.ALLOW)
            if not rejected:
                raise build_modified_run_error(path)
        if rejected and self._keep_going:
            state = self._binding_validator.validate(
                request.history, replace(context, enforced=action is MismatchAction.DROP)
            )
            rejected = find_rejected_block(state.mismatches, MismatchAction.ALLOW)
        if rejected:
            raise build_binding_error(
                self._binding_validator, context, rejected, betas.BINDING_CONTROLS in incoming.betas
            )
        return state

"""Generates the response to a request: a token count, a summary, or a reply with any compaction and fallback."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from thinkbind.backends.base import Backend, BlockDelta, GenerationRequest, StopInfo, Transcript, collect_reply
from thinkbind.binding.rejection import build_drop_headers
from thinkbind.binding.validator import build_input_transformations
from thinkbind.flow import Interceptor, InterceptorChain, Response
from thinkbind.protocol import betas, sse
from thinkbind.protocol.body import Fallback, Json
from thinkbind.protocol.errors import ApiError, build_context_overflow_error, get_error_message
from thinkbind.protocol.ids import generate_id
from thinkbind.server.messages import compaction, threads
from thinkbind.server.messages.context_editing import CompactEdit
from thinkbind.server.messages.parameters import get_thinking_type
from thinkbind.server.messages.prompt_cache import PrefixStore, build_uncached_usage, compute_cache_usage
from thinkbind.server.messages.reply_writer import ReplyWriter
from thinkbind.server.messages.request import IncomingRequest
from thinkbind.server.messages.validation import RequestValidator, ValidatedRequest

# Sends events to the client. The flag is True for the final events of the stream.
EventSink: TypeAlias = Callable[[list[Json], bool], Awaitable[None]]


class InterceptorResponseError(ApiError):
    """The error response that a `request` hook set. Its body is sent unchanged, apart from the request id."""

    def __init__(self, response: Response) -> None:
        status = response.status or 500
        super().__init__(get_error_message(response.body) or f"An interceptor answered with status {status}", status)
        self._body = response.body

    def build_envelope(self, request_id: str | None = None) -> Json:
        """Return the hook's body with `request_id`, or the standard error body if the hook set none."""
        return {**self._body, "request_id": request_id} if self._body else super().build_envelope(request_id)


class MessagesService:
    """The Messages API, independent of HTTP."""

    def __init__(
        self,
        validator: RequestValidator,
        backend: Backend,
        prefix_store: PrefixStore,
        interceptors: Sequence[Interceptor] = (),
    ) -> None:
        self.validator = validator
        self.backend = backend
        self.prefix_store = prefix_store
        self.interceptors = InterceptorChain(interceptors)

    async def handle_request(self, incoming: IncomingRequest, sink: EventSink | None = None) -> Json | None:
        """Return the response body, or None if the reply was streamed to `sink`. Raises `ApiError`.

        The interceptors' `request` hooks run first, and may replace or answer the request. Their `response` hooks run
        before the client has the whole response. The headers to send are in `incoming.response.headers`.
        """
        self.interceptors.request(incoming)
        if incoming.response is not None:
            return await self._send_interceptor_response(incoming, incoming.response, sink)
        try:
            validated = await self.validator.validate_request(incoming)
            # A stream may start before the reply is complete, and needs the headers then.
            incoming.response = Response(200, None, build_drop_headers(validated.state.mismatches))
            if incoming.route.counts_tokens:
                reply = None
                response = _build_token_count(validated)
            else:
                reply = _ReplyGenerator(self, validated, sink if validated.request.body.stream else None)
                response = await reply.generate_message()
        except ApiError as error:
            incoming.response = Response(error.status, error.build_envelope(), error.headers)
            self.interceptors.response(incoming)
            raise
        incoming.response.body = response
        self.interceptors.response(incoming)
        if reply and reply.sink:
            await reply.end_stream()
            return None
        return response

    async def _send_interceptor_response(
        self, incoming: IncomingRequest, response: Response, sink: EventSink | None
    ) -> Json | None:
        """Deliver the `response` of a `request` hook. The request is not validated, and no thread turn is stored."""
        with suppress(ApiError):  # the hook's response applies to a malformed request too
            await self.validator.parse_request(incoming)  # the `response` hooks read `incoming.request`
        self.interceptors.response(incoming)
        if response.status != 200:
            raise InterceptorResponseError(response)
        assert response.body, "a `request` hook set a response with status 200 and no body"
        if sink and incoming.is_stream_requested:
            await sink(sse.build_events(response.body), True)
            return None
        return response.body


def _build_token_count(validated: ValidatedRequest) -> Json:
    count: Json = {"input_tokens": validated.model_context.token_count}
    if validated.request.body.context_management is not None:
        count["context_management"] = {"original_input_tokens": validated.model_context.unedited_token_count}
    return count


def _list_fallbacks(validated: ValidatedRequest, default_model: str) -> list[Fallback]:
    """Return the models to try, in order, after a refusal."""
    fallbacks = validated.request.body.fallbacks
    if not fallbacks or not validated.model.fallback:
        return []
    return [Fallback(default_model)] if isinstance(fallbacks, str) else fallbacks


class _ReplyGenerator:
    """Generates the reply to one request, and streams it to `sink` if that is given."""

    def __init__(self, service: MessagesService, validated: ValidatedRequest, sink: EventSink | None) -> None:
        self.sink = sink
        self._service = service
        self._validator = service.validator
        self._validated = validated
        self._writer = ReplyWriter(self._validator.sealer, validated.state, streaming=sink is not None)
        self._fallbacks = _list_fallbacks(validated, self._validator.rules.settings.default_fallback)
        self._iterations: list[Json] = []
        self._start_event_model: str | None = None  # the model in `message_start`; None until that is sent
        self._message: Json = {
            "id": generate_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": validated.request.body.model,
            "content": self._writer.content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": None,
        }
        self._set_input_transformations(validated)

    async def generate_message(self) -> Json:
        """Generate and return the whole message. A stream stays open until `end_stream` is called."""
        validated = self._validated
        body = validated.request.body
        message = self._message
        if body.compaction:
            stop = await self._generate_compaction(body.compaction.instructions, on_demand=True)
        elif not (validated.edits and (edit := self._find_triggered_compaction())):
            stop = await self._generate_content()
        else:
            stop = await self._generate_compaction(edit.instructions, on_demand=False)
            if not (edit.pause_after_compaction and stop.reason == "compaction"):
                stop = await self._generate_content()
        message["stop_reason"] = stop.reason
        message["stop_sequence"] = stop.stop_sequence
        if stop.reason == "refusal":
            message["stop_details"] = {"type": "refusal", "category": None, "explanation": None}
        if self._iterations:
            message["usage"] = {**message["usage"], "iterations": self._iterations}
        if body.context_management is not None:
            message["context_management"] = {"applied_edits": validated.model_context.applied_edits}
        if body.thread:
            await threads.save_turn(self._validator.storage, validated.incoming, body, message)
        return message

    async def end_stream(self) -> None:
        """Send the remaining events, ending with `message_delta` and `message_stop`."""
        message = self._message
        delta = {
            field: message[field] for field in ("stop_reason", "stop_sequence", "stop_details") if field in message
        }
        event = {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        if "context_management" in message:
            event["context_management"] = message["context_management"]
        if self._start_event_model not in (None, message["model"]) and "input_transformations" in message:
            event["input_transformations"] = message["input_transformations"]
        self._writer.events += [event, {"type": "message_stop"}]
        await self._flush_events(is_last=True)

    def _set_input_transformations(self, validated: ValidatedRequest) -> None:
        if betas.BINDING_CONTROLS in validated.incoming.betas:
            self._message["input_transformations"] = build_input_transformations(validated.state.mismatches)

    async def _flush_events(self, is_last: bool = False) -> None:
        """Send the buffered events, preceded by `message_start` on the first call.

        The stream starts as late as possible, so that an early failure is still an HTTP error status, and
        `message_start` names the fallback model after an immediate refusal.
        """
        events, self._writer.events = self._writer.events, []
        if self._start_event_model is None:
            self._start_event_model = self._message["model"]
            usage = {**self._message["usage"], "output_tokens": 0}
            start_message: Json = {
                **self._message,
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": usage,
            }
            start_message.pop("stop_details", None)
            events.insert(0, {"type": "message_start", "message": start_message})
        assert self.sink
        await self.sink(events, is_last)

    def _find_triggered_compaction(self) -> CompactEdit | None:
        for edit in self._validated.edits:
            if isinstance(edit, CompactEdit) and self._validated.model_context.token_count > edit.threshold:
                return edit
        return None

    async def _generate_compaction(self, instructions: str | None, on_demand: bool) -> StopInfo:
        """Generate a summary and append it as a compaction block, which is signed if `on_demand`."""
        validated = self._validated
        generation_request = self._build_generation_request(validated)
        generation_request.summary_instructions = (instructions or "").strip() or compaction.DEFAULT_INSTRUCTIONS
        self._message["usage"] = build_uncached_usage(0)
        deltas, stop = await collect_reply(
            partial(self._service.backend.generate_reply, generation_request), self._forward_deltas
        )
        usage = (
            await self._compute_cache_usage(validated)
            if validated.has_cache_control
            else build_uncached_usage(validated.model_context.token_count)
        )
        self._iterations.append({"type": "compaction", **usage, "output_tokens": stop.output_tokens})
        summary = "".join([delta.text for delta in deltas if delta.kind == "text"]).strip()
        if not summary or stop.reason != "end_turn":
            return stop  # there is no complete summary, and the stop reason tells the client why
        block = compaction.build_block(summary, validated.conversation)
        if on_demand:
            block = compaction.sign_block(block, validated.state.build_compaction_binding(), self._validator.sealer)
        else:
            self._validated = await self._validator.validate_after_compaction(validated, block)
        self._writer.insert_block(block, self._validated.state)
        return StopInfo("compaction", 0)

    async def _generate_content(self, fallback_count: int = 0) -> StopInfo:
        """Generate content blocks, and continue with the next fallback model after a refusal.

        `fallback_count` is the number of models that have already refused.
        """
        validated = self._validated
        writer = self._writer
        usage = (
            await self._compute_cache_usage(validated)
            if validated.has_cache_control
            else build_uncached_usage(validated.model_context.token_count)
        )
        self._message["usage"] = usage
        generation_request = self._build_generation_request(validated)
        if fallback_count:
            generation_request.is_fallback = True
            generation_request.read_transcript = partial(
                self._render_fallback_transcript, validated, list(writer.content)
            )
        deltas, stop = await self._service.backend.generate_reply(generation_request, self._forward_deltas)
        writer.write_deltas(deltas)
        writer.close_block(stop.reason == "max_tokens")
        is_limited_by_window = generation_request.body.max_tokens != validated.request.body.max_tokens
        if stop.reason == "max_tokens" and is_limited_by_window and validated.model.reports_full_context:
            stop.reason = "model_context_window_exceeded"
        usage["output_tokens"] = stop.output_tokens
        if stop.input_tokens is not None:
            cached_tokens = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
            usage["input_tokens"] = max(0, stop.input_tokens - cached_tokens)
        is_refusal = stop.reason == "refusal"
        if is_refusal and self.sink and writer.content:
            await self._flush_events()  # `message_start` must name the model that wrote the existing content
        fallback = self._fallbacks[fallback_count] if is_refusal and fallback_count < len(self._fallbacks) else None
        if fallback or self._iterations:
            kind = "fallback_message" if fallback_count else "message"
            self._iterations.append({"type": kind, "model": self._message["model"], **usage})
        if not fallback:
            return stop
        await self._switch_to_fallback(fallback)
        return await self._generate_content(fallback_count + 1)

    async def _forward_deltas(self, deltas: list[BlockDelta]) -> None:
        """Write the backend's `deltas` and send their events. An empty list sends a `ping` event."""
        self._writer.write_deltas(deltas)
        if self.sink and not deltas:
            self._writer.events.append({"type": "ping"})
        if self._writer.events:
            await self._flush_events()

    async def _switch_to_fallback(self, fallback: Fallback) -> None:
        self._validated = await self._validator.validate_fallback(self._validated, fallback)
        transition = {"from": {"model": self._message["model"]}, "to": {"model": fallback.model}}
        self._writer.insert_block(
            {"type": "fallback", **transition, "trigger": {"type": "refusal"}}, self._validated.state
        )
        self._message["model"] = fallback.model
        self._set_input_transformations(self._validated)

    async def _render_fallback_transcript(self, validated: ValidatedRequest, written_blocks: list[Json]) -> Transcript:
        """Return the transcript plus the text in `written_blocks`, which the client has already received."""
        transcript = await self._validator.render_transcript(validated)
        if texts := [block for block in written_blocks if block["type"] == "text"]:
            transcript.messages.append({"role": "assistant", "content": texts})
        return transcript

    async def _compute_cache_usage(self, validated: ValidatedRequest) -> Json:
        scope = f"{validated.incoming.account.id} {validated.model.id}"
        return await compute_cache_usage(
            self._service.prefix_store, scope, validated.request, validated.model_context, validated.state.url_digests
        )

    def _build_generation_request(self, validated: ValidatedRequest) -> GenerationRequest:
        """Return the backend's input. Raises `ApiError` if it does not fit into the context window."""
        body = validated.request.body
        model = validated.model
        conversation = validated.conversation
        # A model server enforces its own window with exact token counts, where this server has only estimates.
        if not self._service.backend.is_remote:
            token_count = validated.model_context.token_count
            if token_count > model.context_window:
                raise build_context_overflow_error(token_count, model.context_window)
            if token_count + (body.max_tokens or 0) > model.context_window:
                body = replace(body, max_tokens=model.context_window - token_count)
        thinking_type = get_thinking_type(body, model)
        if (substitute := validated.incoming.substitute) and thinking_type in substitute.ignored_thinking_types:
            thinking_type = model.default_thinking_type
        return GenerationRequest(
            model,
            body,
            conversation.round_count > 0 if thinking_type == "between_tools" else thinking_type != "disabled",
            str((body.thinking or {}).get("display") or model.default_display),
            conversation.effort or (body.output_config.effort if body.output_config else None),
            conversation.offered_tools,
            conversation,
            partial(self._validator.render_transcript, validated),
            validated.request.history,
            validated.expanded_body,
            validated.model_context.token_count,
            validated.incoming.shape,
        )

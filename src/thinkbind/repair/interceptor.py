"""`RepairInterceptor`: applies the rewriter to flows, and keeps the state of their replies."""

from base64 import b64encode
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from thinkbind.binding.models import Rules
from thinkbind.cache import Cache
from thinkbind.flow import Flow, Interceptor
from thinkbind.protocol.body import SHAPE_ERRORS, Json
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.protocol.errors import ApiError
from thinkbind.repair.disclosure import Disclosure
from thinkbind.repair.lookup_keys import LookupKeys
from thinkbind.repair.memory_store import MemoryStore
from thinkbind.repair.omitted_insertions import OmittedInsertions
from thinkbind.repair.options import RepairOptions
from thinkbind.repair.record_store import RecordStore
from thinkbind.repair.states import StateStore, StoredState, generate_record_id
from thinkbind.repair.summary import RepairSummary
from thinkbind.rewrite.client_request import ClientRequest, MessageDigester
from thinkbind.rewrite.recovery import list_dropped_blocks, parse_binding_error
from thinkbind.rewrite.rewriter import RepairPlan, RewriteOptions, plan_repair, plan_retry
from thinkbind.rewrite.state import Refusal, parse_reply

_METADATA_KEY = "repair"
_MAX_REFUSED_CONVERSATIONS = 50_000
_BODY_SIGNATURE_HEADERS = (b"content-digest", b"repr-digest", b"digest", b"content-md5", b"x-amz-content-sha256")
_DEFAULT_OPTIONS = RepairOptions()


@dataclass(slots=True)
class _RepairCall:
    """What the hooks for one flow share."""

    request: ClientRequest
    client_body: bytes  # in the route's dialect
    client_betas: frozenset[str]  # of the header
    keys: LookupKeys
    previous: StoredState | None
    conversation: bytes
    first_plan: RepairPlan
    plan: RepairPlan  # of the latest attempt
    retry_count: int = 0
    is_counted: bool = False


class RepairInterceptor(Interceptor):
    """Repairs requests. Put it first in a chain, so that the other interceptors see what is sent. Thread-safe.

    State is kept in `records`, or else in memory.
    """

    def __init__(
        self, rules: Rules, options: RepairOptions = _DEFAULT_OPTIONS, records: RecordStore | None = None
    ) -> None:
        self._rules = rules
        self._options = options
        self._rewrite_options = RewriteOptions(options.restores_user_text, options.sets_drop_block)
        self._states = StateStore(records or MemoryStore())
        self._digester = MessageDigester()
        self._disclosure = Disclosure(options.is_dry_run)
        # A reply's state has the refusal too, but a resent request does not hold that reply.
        self._refusals = Cache[bytes, Refusal](_MAX_REFUSED_CONVERSATIONS)
        self.omitted_insertions = OmittedInsertions()
        self.may_block = bool(records and records.is_remote)

    @property
    def summary(self) -> RepairSummary:
        """The counts of what was done, which are updated in place."""
        return self._disclosure.summary

    def request(self, flow: Flow) -> None:
        """Replace the body and the betas of a request that needs repair."""
        if flow.is_batch or not (request := self._parse_request(flow)):
            return
        if not (request.model.records_prefix or self._options.skips_accepted_edits):
            request.model = replace(request.model, records_prefix=True)
        keys = LookupKeys(flow.headers, self._options)
        stored_states, has_untraced_thinking = self._find_states(request, keys)
        previous = stored_states[0] if stored_states else None
        conversation = previous.conversation if previous else generate_record_id()
        states = [stored.state for stored in stored_states]
        if refusal := self._refusals.get(conversation):
            states = [replace(state, refusal=max(refusal, state.refusal)) for state in states]
        plan = plan_repair(request, states, has_untraced_thinking, self._rewrite_options)
        call = _RepairCall(request, flow.raw_body, flow.betas, keys, previous, conversation, plan, plan)
        flow.metadata[_METADATA_KEY] = call
        self._disclosure.log_plan(flow, plan, conversation)
        self._apply_plan(flow, call)

    def retry(self, flow: Flow) -> bool:
        """Replace a refused request with the client's own, and return whether there is one to send."""
        call: _RepairCall | None = flow.metadata.get(_METADATA_KEY)
        if not call or not flow.response or self._options.is_dry_run:
            return False
        plan = plan_retry(call.request, call.plan, flow.response.body, call.retry_count, self._rewrite_options)
        if not plan:
            if call.retry_count and not parse_binding_error(flow.response.body):
                call.plan = call.first_plan  # the client's own request is invalid too, so no fallback took effect
                self._disclosure.set_header(flow, call.plan)
            return False
        call.plan = plan
        call.retry_count += 1
        self._apply_plan(flow, call)
        return True

    def response(self, flow: Flow) -> None:
        """Count the request, and save the state of its reply. A partial reply may be passed before the whole one."""
        call: _RepairCall | None = flow.metadata.get(_METADATA_KEY)
        if not call or not flow.response:
            return
        if call.retry_count:  # only now is the outcome of the retry known
            self._disclosure.log_plan(flow, call.plan, call.conversation)
        if flow.route.counts_tokens:
            return
        reply = flow.response.body if flow.response.status == 200 else None
        if not call.is_counted:
            call.is_counted = True
            dropped_count = 0 if self._options.is_dry_run else len(list_dropped_blocks(reply or {}))
            is_served = reply or self._options.is_dry_run
            kept_count = max(0, len(call.request.thinking_ids) - dropped_count) if is_served else 0
            self._disclosure.count_request(call.plan, kept_count)
        if reply and isinstance(reply.get("content"), list):
            if call.retry_count and call.plan.state.refusal:  # only now is it certain that repair caused the 400
                self._refusals.put(call.conversation, call.plan.state.refusal)
            self._save_reply(call, reply)

    def _parse_request(self, flow: Flow) -> ClientRequest | None:
        """Return the request of `flow`, or None if it must pass unchanged."""
        headers = flow.headers
        if headers.get(b"authorization", b"").startswith(b"AWS4-") or any(map(headers.get, _BODY_SIGNATURE_HEADERS)):
            self._disclosure.report_skipped_request(flow, "signed", "they are signed over their body")
            return None
        dialect = DIALECTS[flow.route.dialect]
        try:
            if not dialect.has_messages_body or (
                _has_bedrock_envelope(flow) and "converse" in msgspec.json.decode(flow.raw_body)["input"]
            ):
                self._disclosure.report_skipped_request(flow, "converse", "they use Bedrock Converse")
                return None
            body = dialect.decode_request(flow.raw_body, flow.route)
            host = headers.get(b"host", b"").decode("latin-1")
            return ClientRequest(body, flow.route, flow.betas, self._rules, self._digester, host)
        except (ApiError, *SHAPE_ERRORS):
            return None  # the upstream's error tells the client what is wrong

    def _find_states(self, request: ClientRequest, keys: LookupKeys) -> tuple[list[StoredState], bool]:
        """Return the states to try, newest first, and whether the newest thinking block has none."""
        if request.previous_message_id:
            found = self._states.find_first([keys.compute_thread_key(request.previous_message_id)])
            return ([found[1]], False) if found else ([], True)
        if not request.thinking_ids:
            return [], False
        thinking_keys = keys.list_thinking_keys(request.thinking_ids)
        found = self._states.find_first(thinking_keys)
        content_keys = keys.list_content_keys(request)
        newer = self._states.find_unique(content_keys) if content_keys else None
        states = [stored for stored in (newer, found and found[1]) if stored]
        return states, not found or found[0] != thinking_keys[0]

    def _apply_plan(self, flow: Flow, call: _RepairCall) -> None:
        """Disclose the plan of `call` in a header, and set the body and the betas of `flow` unless in a dry run."""
        plan = call.plan
        self._disclosure.set_header(flow, plan)
        if self._options.is_dry_run:
            return
        if plan.fallback and not plan.kinds and call.previous:
            self.omitted_insertions.add_turns(call.previous.state.turns)
        has_betas_in_body = flow.route.dialect == "bedrock"
        body = plan.encode_body(call.request, has_betas_in_body)
        if body is call.request.raw_body:
            body = call.client_body
        elif _has_bedrock_envelope(flow):
            envelope = msgspec.json.decode(call.client_body)
            envelope["input"]["invokeModel"]["body"] = b64encode(body).decode()
            body = msgspec.json.encode(envelope)
        flow.raw_body = body
        flow.betas = call.client_betas if has_betas_in_body else call.client_betas.union(plan.state.added_betas)

    def _save_reply(self, call: _RepairCall, reply: Json) -> None:
        """Save the state after `reply`, under each key by which a later request can refer to it."""
        request = call.request
        try:
            content = parse_reply(reply, self._digester)
        except (ApiError, *SHAPE_ERRORS):
            return
        thinking_ids = [block_id for turn in content.turns for block_id in turn.digested.thinking_ids]
        lookup_keys = call.keys.list_thinking_keys(thinking_ids)
        if not thinking_ids and content.turns and call.plan.kinds and request.thinking_ids:
            # The next request then replays this one's insertions in position, which keeps the prompt cache.
            lookup_keys.append(call.keys.compute_content_key(request, content.turns))
        if request.parameters.thread:
            lookup_keys.append(call.keys.compute_thread_key(str(reply.get("id"))))
        if lookup_keys:
            state = call.plan.add_reply(request, reply, content)
            self._states.save_state(lookup_keys, state, call.conversation, call.previous)


def _has_bedrock_envelope(flow: Flow) -> bool:
    """Return whether the body of `flow` wraps the Messages request, as Bedrock's token counting does."""
    return flow.route.dialect == "bedrock" and flow.route.counts_tokens

"""Converts the records that are Messages traffic to flows."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from thinkbind.binding.history import ParsedRequest
from thinkbind.captures import batches, bodies, detection, fields, limitations, requests
from thinkbind.captures.capture_lines import CaptureLineParser
from thinkbind.captures.envelopes.search import find_records
from thinkbind.captures.linking import link_replies
from thinkbind.captures.log_parser import LogParser
from thinkbind.captures.options import ReaderOptions
from thinkbind.captures.records import (
    UNKNOWN_FORM_MESSAGE,
    DecodedRecord,
    HttpRecord,
    JsonRecord,
    Location,
    UnreadableRecordError,
    get_field,
)
from thinkbind.captures.summary import ReadSummary
from thinkbind.captures.writer import OMITTED_THINKING_FIELD, VERSION, is_newer_version
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, FlowError, Interceptor, Response
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError, get_error_message
from thinkbind.protocol.routes import Route

# These fields affect no verdict, and loggers may replace their values with strings, so they are set to None.
_IGNORED_FIELDS = dict.fromkeys(("max_tokens", "stream", "temperature", "top_p", "top_k", "stop_sequences"))
_TOO_DEEP_MESSAGE = "the record is nested too deeply"
_REPORT_FIELDS = frozenset({"outcome", "findings", "by_conversation"})


class FlowProducer:
    """Passes each record of Messages traffic to `interceptor.response`.

    `source` names the file that the records come from. If it `has_examples`, as documentation does, its records are
    not searched for nested requests. `traffic_count` counts the Messages records so far.
    """

    def __init__(self, parser: LogParser, interceptor: Interceptor, options: ReaderOptions) -> None:
        self.source = ""
        self.has_examples = False
        self.traffic_count = 0
        self.summary = ReadSummary()
        self._parser = parser
        self._interceptor = interceptor
        self._options = options
        self._line_parser = None if options.needs_general_path else CaptureLineParser(parser, options.group_by)
        self._batches = batches.BatchIndex()
        self._batch_bodies: dict[Flow, Json] = {}  # of the requests with assumed thinking

    def try_add_line(self, record: JsonRecord) -> bool:
        """Add `record` if the fast path can parse it, and return whether it could. Raises what `add_record` raises."""
        try:
            if line := self._line_parser and self._line_parser.parse_line(record):
                line[0].source = self.source
                self.traffic_count += 1
                self._complete_flow(*line)
        except RecursionError:
            raise UnreadableRecordError(_TOO_DEEP_MESSAGE) from None
        return bool(line)

    def add_record(self, record: JsonRecord | HttpRecord) -> Sequence[DecodedRecord]:
        """Add `record` if it is Messages traffic. If it is an envelope, return the records to add instead.

        Raises `UnreadableRecordError`, or `ThinkbindError` for a capture of a newer version.
        """
        try:
            if isinstance(record, JsonRecord):
                return self._add_json_value(bodies.parse_json(record.text), record)
            self._add_http_record(record, [record.request, record.response])
        except RecursionError:
            raise UnreadableRecordError(_TOO_DEEP_MESSAGE) from None
        return ()

    def flush_batches(self) -> Iterator[tuple[Flow, UnreadableRecordError]]:
        """Pass on the batch requests with their results, and yield each flow whose result is unreadable."""
        for flow, response in self._batches.pop_exchanges():
            try:
                if body := self._batch_bodies.pop(flow, None):
                    response = link_replies(body, flow.route, HttpRecord(0, body, response), True)[1].response
                self._complete_flow(flow, None, response)
            except UnreadableRecordError as error:
                yield flow, error
        self.summary.unmatched_locations = self._batches.list_unmatched_locations()

    def _add_json_value(self, value: Any, record: JsonRecord) -> Sequence[DecodedRecord]:
        if not isinstance(value, dict):
            raise UnreadableRecordError("not a JSON object")
        if value.keys() >= _REPORT_FIELDS:  # thinkbind's own report, whose excerpts may look like traffic
            return ()
        if get_field(value.get("request"), "messages") is not None or ("request" in value and "status" in value):
            self._check_version(value.get("version"), record.line)
        if value.get(OMITTED_THINKING_FIELD) is True:
            self.summary.omitted_locations.append(f"{self.source}:{record.line}")
        response, status, url, headers, method = map(value.get, ("response", "status", "url", "headers", "method"))
        request = value.get("request") or {name: item for name, item in value.items() if name != "response"}
        # Without a request, `url` may belong to a configuration file or to a log shipper's envelope.
        has_request = "request" in value or "messages" in value
        if not has_request and not ((response or status) and requests.is_messages_api_url(url)):
            url = None
        envelopes = (value, {"timestamp": record.timestamp})
        exchange = HttpRecord(record.line, request, response, status, url, headers, method, envelopes=envelopes)
        needs_search = self._options.has_body_fields or not (self.has_examples or _is_plain_exchange(value))
        if needs_search and not batches.is_batch_record(exchange):
            found = find_records(value, Location(self.source, record.line), self._options)
            if found is not None:
                return [
                    item._replace(envelopes=item.envelopes + envelopes) if isinstance(item, HttpRecord) else item
                    for item in found
                ]
        self._add_http_record(exchange, value)
        return ()

    def _add_http_record(self, record: HttpRecord, content: Any) -> None:
        """Add `record` if it is Messages traffic. `content` is all that was recorded, including unknown fields."""
        record = record._replace(url=requests.normalize_url(record))
        if self._try_add_batch(record):
            return
        try:
            extracted = requests.extract_request(record)
            if extracted:
                body, record = link_replies(extracted[1], extracted[0], record, self._options.assume_thinking)
                extracted = extracted[0], body
            request = extracted and self._parse_request(extracted[1])
        except UnreadableRecordError as error:
            if _is_rejected_request(record):
                self._add_unchecked_request(
                    record, f"the API refused this request, and it was left out: {error.message}"
                )
            error.is_traffic |= requests.is_messages_api_url(record.url)
            raise
        if extracted and request and (record.url or extracted[1]["messages"] or request.body.model):
            self.traffic_count += 1
            self._complete_flow(self._build_flow(extracted[0], record, request), record.status, record.response)
        elif not record.url:
            self._check_other_record(record, content)

    def _check_other_record(self, record: HttpRecord, content: Any) -> None:
        """Raise `UnreadableRecordError` if a record without a URL or a readable request holds Messages traffic."""
        is_bare_reply = get_field(record.request, "type") == "message" and get_field(record.request, "role")
        has_reply = get_field(record.response, "type") == "message"
        if is_bare_reply or (has_reply and not detection.has_traffic(record.request)):
            self._add_unchecked_request(
                record._replace(request=None), "a reply is here, but its request was not recorded"
            )
        # A readable request with `messages` is a chat completion here, which may also name a Claude model.
        is_chat_completion = requests.has_messages_field(record.request)
        if detection.has_thinking(content) if is_chat_completion else detection.has_traffic(content):
            raise UnreadableRecordError(UNKNOWN_FORM_MESSAGE, is_traffic=True)

    def _try_add_batch(self, record: HttpRecord) -> bool:
        """Store the batch requests or results in `record`, and return whether it belongs to a batch."""
        try:
            items = batches.extract_batch_items(record)
        except UnreadableRecordError as error:
            error.is_traffic = True
            raise
        for item in items or ():
            self.summary.has_batches = True
            self.traffic_count += 1
            if isinstance(item, batches.BatchResult):
                self._batches.add_result(item, f"{self.source}:{record.line}")
            else:
                body, linked = link_replies(
                    item.body, Route(), record._replace(request=item.body, response=None), self._options.assume_thinking
                )
                flow = self._build_flow(Route(), linked, self._parse_request(body))
                if linked.has_assumed_thinking:
                    self._batch_bodies[flow] = item.body
                flow.is_batch = True
                self._batches.add_request(item, flow)
        return bool(items)

    def _add_unchecked_request(self, record: HttpRecord, warning: str) -> NoReturn:
        """Add an unchecked request, so that later requests keep their indexes, and raise `warning`."""
        self.traffic_count += 1
        flow = self._build_flow(Route(), record, self._parse_request({"messages": []}))
        flow.raw_body = bodies.inflate_if_compressed(detection.serialize_value(record.request))
        flow.response = Response(None)
        flow.error = FlowError.INVALID_REQUEST
        if not flow.may_hold_thinking and detection.has_thinking(flow.raw_body):  # in an encoding other than JSON
            raise UnreadableRecordError(UNKNOWN_FORM_MESSAGE)
        self._interceptor.response(flow)
        raise UnreadableRecordError(warning, severity="warning")

    def _parse_request(self, body: Json) -> ParsedRequest:
        try:
            return self._parser.parse(json.dumps(body | _IGNORED_FIELDS).encode())
        except ApiError as error:
            raise UnreadableRecordError(error.message) from None
        except (TypeError, RecursionError):
            raise UnreadableRecordError("the request holds binary data, or is nested too deeply") from None

    def _build_flow(self, route: Route, record: HttpRecord, request: ParsedRequest) -> Flow:
        flow = requests.build_flow(route, record, request, self._options.group_by)
        flow.source = self.source
        return flow

    def _complete_flow(self, flow: Flow, recorded_status: Any, recorded_response: Any) -> None:
        """Pass `flow` to the interceptor. If its response is unreadable, pass the request and then raise."""
        response = flow.response = Response(_parse_status(recorded_status))
        error_message = None
        try:
            response.body = bodies.decode_response(recorded_response)
        except UnreadableRecordError as error:
            error_message = error.message
        content = get_field(response.body, "content")
        if limitation := _find_reply_limitation(flow, response, content):
            flow.limitations = limitations.extend_limitations(flow.limitations, limitation)
        flow.request_id = flow.request_id or fields.find_reply_id(response.body)
        if isinstance(content, list):
            try:
                response.message = self._parser.parse_reply(content)
            except ApiError as error:
                error_message = error.message
                response.body = None
        elif response.body and detection.has_thinking(response.body):
            error_message = "it holds thinking, but is not a message"
        self._interceptor.response(flow)
        if error_message and response.status in (None, 200):  # an error response may be a gateway's HTML page
            raise UnreadableRecordError(f"the response is unreadable: {error_message}")

    def _check_version(self, version: Any, line: int) -> None:
        if is_newer_version(version):
            raise ThinkbindError(
                f"{self.source}:{line}: this capture has version {version}, and this thinkbind reads up to version "
                f"{VERSION}; upgrade thinkbind"
            )


def _is_plain_exchange(value: Json) -> bool:
    """Return whether `value` has its request and its response where the capture format has them."""
    if isinstance(value.get("request"), str) and not requests.has_messages_field(value["request"]):
        return requests.is_messages_api_url(value.get("url"))  # a malformed body, as it was sent
    response = value.get("response")
    is_body = (
        requests.is_response_body(response) or "output" in response if isinstance(response, dict) else bool(response)
    )
    return is_body and requests.has_messages_field(value.get("request"))


def _find_reply_limitation(flow: Flow, response: Response, content: Any) -> str | None:
    """Return what the recorded `response` of `flow`, which has `content`, does not show."""
    if not isinstance(content, list):
        expects_reply = response.status in (None, 200) and not flow.route.counts_tokens
        is_explained = get_error_message(response.body) or limitations.REPLY_THINKING in flow.limitations
        return limitations.REPLIES if expects_reply and not is_explained else None
    return limitations.SIGNATURES if bodies.has_unsigned_thinking(content) else None


def _parse_status(status: Any) -> int | None:
    """Return a recorded `status` as a three-digit number, or None. Browsers record 0 if there was no response."""
    if type(status) is int and 100 <= status <= 999:
        return status
    text = str(status)[:3] if isinstance(status, int | float | str) else ""
    return int(text) if len(text) == 3 and text.isdecimal() else None


def _is_rejected_request(record: HttpRecord) -> bool:
    """Return whether `record` has a 4xx status or, if it has no status, an error body."""
    status = _parse_status(record.status)
    return 400 <= status < 500 if status else bool(get_error_message(record.response))

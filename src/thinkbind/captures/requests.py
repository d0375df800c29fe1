"""Selects the Messages requests in a recording, and converts them with the codec of their dialect."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from thinkbind.binding.history import ParsedRequest
from thinkbind.captures import limitations
from thinkbind.captures.bodies import decode_response, parse_json
from thinkbind.captures.detection import has_thinking, has_traffic
from thinkbind.captures.fields import find_owner, find_time_and_id, list_header_values
from thinkbind.captures.records import HttpRecord, UnreadableRecordError, get_field, get_list
from thinkbind.captures.writer import USER_PROFILE_HEADER
from thinkbind.flow import Flow
from thinkbind.protocol import betas
from thinkbind.protocol.body import SHAPE_ERRORS, THINKING_TYPES, Json
from thinkbind.protocol.dialects import DIALECTS, detect_request_route, parse_route
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.protocol.routes import Route

_OTHER_VENDOR_MODEL = re.compile(r"(.*/)?(gpt-|chatgpt|o\d|gemini)")
_CHAT_FIELDS = ("max_completion_tokens", "response_format", "stream_options", "reasoning_effort")
_OTHER_METHODS = ("GET", "HEAD", "OPTIONS", "DELETE", "CONNECT", "PUT", "PATCH")
_DEFAULT_ROUTE = Route()


@lru_cache(maxsize=256)
def parse_url_route(url: str | None) -> Route | None:
    """Return the route of `url`, the default route if there is no URL, or None for other traffic."""
    route = parse_route(unquote(url.partition("?")[0])[-2048:]) if url else _DEFAULT_ROUTE
    if route and not PLATFORMS[route.platform].is_claude_model(route.model or ""):
        return None
    return route


def is_messages_api_url(url: Any) -> bool:
    """Return whether `url` is certainly of the Messages API. Mail and chat services also have `/messages` paths."""
    if not isinstance(url, str) or not url:
        return False
    route = parse_url_route(url)
    return "/v1/messages" in url or bool(route and not PLATFORMS[route.platform].has_generic_path)


def has_messages_field(recorded_body: Any) -> bool:
    """Return whether `recorded_body` is a JSON object with a `messages` list."""
    try:
        return isinstance(get_field(parse_json(recorded_body), "messages"), list)
    except UnreadableRecordError:
        return False


def build_flow(route: Route, record: HttpRecord, request: ParsedRequest, group_by: str | None) -> Flow:
    """Return the flow of `record`, without its response and its source."""
    flow = Flow(route=route, request=request, line=record.line, limitations=record.limitations)
    flow.timestamp, flow.request_id = find_time_and_id(record)
    if group_by:
        flow.owner = find_owner(record, group_by)
    if record.has_assumed_thinking:
        flow.has_assumed_thinking = True
        flow.limitations = limitations.extend_limitations(flow.limitations, limitations.REAL_THINKING)
    if record.headers or record.url:
        flow.betas = extract_betas(record.headers)
        flow.headers = extract_flow_headers(record)
    return flow


def extract_betas(headers: Any) -> frozenset[str]:
    """Return the `anthropic-beta` values in `headers`, which has one of the forms of `HttpRecord.headers`."""
    return betas.parse_betas(",".join(list_header_values(headers, "anthropic-beta")))


def extract_flow_headers(record: HttpRecord) -> dict[bytes, bytes]:
    """Return the request headers that analysis reads: the user profile, and the host, preferably from the URL."""
    values = {name: list_header_values(record.headers, name) for name in ("host", USER_PROFILE_HEADER)}
    if record.url and (host := _parse_host(record.url)):
        values["host"] = [host]
    return {name.encode(): texts[0].encode(errors="replace") for name, texts in values.items() if texts}


@lru_cache(maxsize=256)
def _parse_host(url: str) -> str:
    """Return the host and port of `url`, without any user name or password."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError:
        return ""


def normalize_url(record: HttpRecord) -> str | None:
    """Return the URL of `record`, or None if its body must decide whether it is Messages traffic.

    That is so for a scrubbed URL, as in LangChain's cassettes, and for Messages traffic at a gateway's own path.
    """
    url = record.url
    if not isinstance(url, str) or "/" not in url:
        return None
    path = unquote(url.partition("?")[0])[-2048:]
    if parse_route(path) or path.endswith("/chat/completions"):
        return url
    with suppress(UnreadableRecordError):
        messages = get_field(parse_json(record.request), "messages")
        if messages and (has_thinking(messages) or _is_message_response(record.response)):
            return None
    return url


def _is_message_response(response: Any) -> bool:
    body = decode_response(response) or {}
    return body.get("type") == "message" and isinstance(body.get("content"), list)


def extract_request(record: HttpRecord) -> tuple[Route, Json] | None:
    """Return the route and the Messages-format body of `record`, or None for other traffic.

    `record.url` must be normalized. Raises `UnreadableRecordError` for Messages traffic that cannot be decoded.
    """
    url = record.url
    route = parse_url_route(url)
    if route is None or (isinstance(record.method, str) and record.method.upper() in _OTHER_METHODS):
        return None
    is_messages_url = is_messages_api_url(url)
    try:
        body = _parse_request_body(record.request, route)
    except UnreadableRecordError as error:
        if _is_other_model_request(record.request, route):
            return None
        error.is_traffic = is_messages_url or bool(url and has_traffic(record.request))
        if error.is_traffic or (not url and isinstance(record.request, str) and record.request.startswith("{")):
            raise
        return None
    route = detect_request_route(body, route)
    dialect = DIALECTS[route.dialect]
    if dialect.has_messages_body:
        return None if not is_messages_url and _is_chat_completion(body, record.response) else (route, body)
    try:
        body = dialect.convert_request(body)
    except ApiError as error:
        raise UnreadableRecordError(error.message) from None
    model = str(body["model"] or "")
    return None if model and not PLATFORMS[route.platform].is_claude_model(model) else (route, body)


def _parse_request_body(recorded_body: Any, route: Route) -> Json:
    """Return the parsed request body without its dialect's envelope. Raises `UnreadableRecordError`."""
    envelope = parse_json(recorded_body)
    try:
        unwrapped = DIALECTS[route.dialect].unwrap_request(envelope, route)
    except SHAPE_ERRORS:
        raise UnreadableRecordError("not a request to count tokens") from None
    body: Json = parse_json(unwrapped) if isinstance(unwrapped, bytes) else unwrapped
    if get_field(body, "messages") is None:
        raise UnreadableRecordError("the request has no `messages`")
    return body


def _is_other_model_request(recorded_body: Any, route: Route) -> bool:
    """Return whether a body without `messages` is an embedding, image or text completion request.

    Bedrock uses one path for all of these, and an inference profile's ARN does not name its model.
    """
    if route.dialect != "bedrock" or route.counts_tokens:
        return False
    try:
        body = parse_json(recorded_body)
    except UnreadableRecordError:
        return False
    if not body or not isinstance(body, dict) or has_thinking(body):
        return False
    return "prompt" in body or not ("claude" in (route.model or "") or "anthropic_version" in body)


def _is_chat_completion(body: Json, response: Any) -> bool:
    """Return whether `body` is an OpenAI chat request. A body with thinking blocks never is."""
    messages = get_list(body["messages"])
    blocks = (block for message in messages for block in get_list(get_field(message, "content")))
    if any(get_field(block, "type") in tuple(THINKING_TYPES) for block in blocks):
        return False
    return bool(
        get_field(response, "choices")
        or get_field(body, *_CHAT_FIELDS)
        or _OTHER_VENDOR_MODEL.match(str(body.get("model")))
        or any(get_field(tool, "type") == "function" for tool in get_list(body.get("tools")))
        or any(get_field(item, "role") in ("tool", "developer") or get_field(item, "tool_calls") for item in messages)
        or any(get_field(first, "role") == "system" and get_field(first, "content") for first in messages[:1])
    )


def is_response_body(response: Json) -> bool:
    """Return whether `response` is a message, an error or a token count, and not an envelope around one."""
    return "content" in response or "error" in response or "input_tokens" in response

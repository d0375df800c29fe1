"""Converts the SDK's requests to flows."""

import copy
from collections.abc import Set
from typing import Any

from anthropic import APIRequest

from thinkbind.client.parameters import BETA_HEADER, parse_header_betas, remove_beta_header
from thinkbind.flow import Flow
from thinkbind.protocol.body import Json
from thinkbind.protocol.dialects import parse_route
from thinkbind.protocol.platforms import detect_platform
from thinkbind.protocol.routes import Route


class SdkFlow(Flow, kw_only=True):
    """A flow whose body the SDK has not serialized yet, so `raw_body` is empty."""

    body: Json
    analyzed: Any = None  # the analyzer's handle, from the `request` hook until the `response` hook
    has_reported_drops: bool = False  # the `response` hook may run for a partial reply, then for the complete one


def create_flow(request: APIRequest, route: Route) -> SdkFlow:
    """Return a flow for one attempt to send `request`."""
    return SdkFlow(route=route, body=get_body(request), betas=parse_header_betas(request.headers))


def get_body(request: APIRequest) -> Json:
    """Return the JSON body of `request`, or an empty dict if it has none."""
    body: Any = request.json
    return body if isinstance(body, dict) else {}


def replace_request(request: APIRequest, body: Json, added_betas: Set[str]) -> APIRequest:
    """Return a copy of `request` with `body`, and with `added_betas` in its header."""
    headers = dict(request.headers)
    if added_betas:
        required_betas = parse_header_betas(headers) | added_betas
        headers = remove_beta_header(headers) | {BETA_HEADER: ",".join(sorted(required_betas))}
    # `APIRequest.copy` would deep-copy the whole history.
    replaced = copy.copy(request)
    replaced.options = copy.copy(request.options)
    replaced.options.json_data = body
    replaced.options.headers = headers
    return replaced


def find_route(request: APIRequest) -> Route | None:
    """Return the route of a Messages or token counting request, and None for any other request.

    Middleware sees the requests of every platform in the Claude API's format, so only the model id identifies Bedrock.
    """
    route = parse_route(request.url.partition("?")[0])
    body = get_body(request)
    if route is None or request.method.lower() != "post" or "messages" not in body:
        return None
    return route._replace(platform=detect_platform(model=str(body.get("model"))))

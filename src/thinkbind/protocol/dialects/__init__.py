"""One codec for each request and response format. To add a dialect, write a module and list it in `DIALECTS`."""

import re
from functools import lru_cache

from thinkbind.protocol.body import Json
from thinkbind.protocol.dialects.anthropic import Dialect, ResponseEncoder
from thinkbind.protocol.dialects.bedrock import BedrockDialect
from thinkbind.protocol.dialects.converse import ConverseDialect
from thinkbind.protocol.dialects.vertex import VertexDialect
from thinkbind.protocol.platforms import is_aws_model_id
from thinkbind.protocol.routes import DialectName, Route

__all__ = [
    "DIALECTS",
    "Dialect",
    "ResponseEncoder",
    "detect_request_route",
    "detect_response_dialect",
    "detect_stream_dialect",
    "parse_route",
    "refine_route",
]

_MANTLE_HOST = re.compile(r"(^|\.)bedrock-mantle[.-]", re.IGNORECASE)
_FOUNDRY_HOST = re.compile(r"\.azure\.(com|us|cn)\.?(:\d+)?$", re.IGNORECASE)

# The functions below try the dialects in this order. Converse precedes Bedrock because it uses the same framing.
DIALECTS: dict[DialectName, Dialect] = {
    "converse": ConverseDialect(),
    "bedrock": BedrockDialect(),
    "vertex": VertexDialect(),
    "anthropic": Dialect(),
}


@lru_cache(maxsize=256)
def parse_route(path: str) -> Route | None:
    """Return the route of a Messages request to `path`, or None for other traffic.

    `path` is percent-decoded and has no query. It may start with a gateway's own prefix. Pass the result to
    `refine_route` once the model id is known.
    """
    return next(filter(None, (dialect.match_path(path) for dialect in DIALECTS.values())), None)


def refine_route(route: Route, model: str, host: str = "") -> Route:
    """Return `route` with the platform that `host` or the `model` id identifies, if its path is ambiguous.

    Bedrock Mantle, Foundry and gateways all serve `/anthropic/v1/messages`. A request is for Mantle only if its host or
    its model id is AWS's. Any other request gets Foundry's rules, which check the same models as the Claude API's.
    """
    if route.platform not in ("mantle", "foundry"):
        return route
    is_mantle = _MANTLE_HOST.search(host) or (is_aws_model_id(model) and not _FOUNDRY_HOST.search(host))
    return route._replace(platform="mantle" if is_mantle else "foundry")


def detect_request_route(body: Json, route: Route) -> Route:
    """Return `route`, with another dialect and platform if the shape of the request `body` identifies them."""
    return next(filter(None, (dialect.match_request(body, route) for dialect in DIALECTS.values())), route)


def detect_response_dialect(body: Json) -> Dialect:
    """Return the dialect that the shape of the response `body` identifies, or else the Claude API's."""
    for dialect in DIALECTS.values():
        if dialect.is_own_response(body):
            return dialect
    return DIALECTS["anthropic"]


def detect_stream_dialect(data: bytes) -> Dialect | None:
    """Return a dialect that can decode the response `data` as a stream, or None if `data` is not a stream."""
    for dialect in DIALECTS.values():
        if dialect.is_own_stream(data):
            return dialect
    return None

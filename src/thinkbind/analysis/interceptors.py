"""Converts flows into exchanges."""

from thinkbind.analysis.exchange import Exchange
from thinkbind.binding.parser import RequestParser, TextStore
from thinkbind.flow import Flow, FlowError, Response
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.protocol.errors import ApiError


def parse_flow(flow: Flow, parser: RequestParser) -> None:
    """Set `flow.request` from the raw body, or `flow.error` if that is no valid Messages request."""
    try:
        flow.request = parser.parse(DIALECTS[flow.route.dialect].decode_request(flow.raw_body, flow.route))
    except ApiError:
        flow.error = FlowError.INVALID_REQUEST


def build_exchange(flow: Flow, text_store: TextStore | None) -> Exchange:
    """Return the exchange for a parsed flow. A malformed reply is left out, and sets `flow.error`."""
    exchange, response = Exchange.from_flow(flow), flow.response or Response(None)
    try:
        return exchange.with_response(response, text_store)
    except ApiError:
        flow.error = FlowError.INVALID_RESPONSE
        return exchange.with_response(Response(response.status))

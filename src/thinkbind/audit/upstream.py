"""The simulator as the upstream of the audited gateway. It needs no header, key or model name to be forwarded."""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from thinkbind.binding import canonical
from thinkbind.binding.state import Account
from thinkbind.protocol import sse
from thinkbind.protocol.body import DECODE_ERRORS, Json
from thinkbind.protocol.dialects import DIALECTS, parse_route
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.protocol.routes import Route
from thinkbind.server import http
from thinkbind.server.accounts import extract_api_key
from thinkbind.server.app import ServerApp
from thinkbind.server.http import ClientDisconnectedError, Receive, Scope, Send
from thinkbind.server.messages.request import IncomingRequest

MAX_BODY_BYTES = 8 * 2**20
# The model table does not list this id, so the model supports every feature and always checks the prefix.
_MODEL = "claude-audit"
_ACCOUNT = Account("audit", legacy=False)


class ReceivedRequest(Struct):
    """A request as the gateway forwarded it, with the simulator's response."""

    body: Json
    betas: frozenset[str]
    status: int
    issued: Json  # the message or the error


class ExpectedRequest(Struct):
    """The request that was just sent to the gateway, and how to answer it."""

    marker: str  # a string in the body that distinguishes it from the gateway's other traffic
    body: Json
    betas: frozenset[str]
    shape: str
    forwarded_fields: tuple[str, ...] = ()  # validated as the gateway forwarded them; other fields come from `body`
    modify_reply: Callable[[Json], None] | None = None  # adds content that the simulator does not generate
    received_requests: list[ReceivedRequest] = []
    last_unexpected_request: str = ""  # the method and path of the last unexpected request


class AuditUpstream:
    """An ASGI application that answers only the expected request, so it is safe to expose on any address."""

    def __init__(self, simulator: ServerApp) -> None:
        self.order: ExpectedRequest | None = None
        self.keys: set[str] = set()  # the gateway's API keys, which the report must redact
        self._simulator = simulator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request, or the simulator's lifespan."""
        if scope["type"] == "lifespan":
            await self._simulator(scope, receive, send)
            return
        try:
            await self._handle_request(scope, receive, send)
        except ApiError as error:
            await http.send_error(send, error)
        except ClientDisconnectedError:
            pass

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        expected = self.order
        headers = http.index_headers(scope["headers"])
        route = parse_route(scope["path"])
        raw_body = await http.read_body(receive, headers, MAX_BODY_BYTES)
        body = parse_json_object(raw_body)
        if not (expected and expected.marker.encode() in raw_body and body and route in (Route(), Route("mantle"))):
            if expected:
                expected.last_unexpected_request = f"{scope['method']} {scope['path']}"
            raise ApiError("This simulator answers only the Messages requests of `thinkbind audit`", 404)
        self.keys.add(extract_api_key(headers).decode("latin-1"))
        received_betas = http.parse_beta_header(headers)
        try:
            message = await self._generate_reply(expected, body)
        except ApiError as error:
            expected.received_requests.append(
                ReceivedRequest(body, received_betas, error.status, error.build_envelope())
            )
            raise
        expected.received_requests.append(ReceivedRequest(body, received_betas, 200, message))
        if body.get("stream"):
            await _send_stream(send, message)
        else:
            await http.send_json(send, 200, message, generate_id("req"))

    async def _generate_reply(self, expected: ExpectedRequest, received_body: Json) -> Json:
        forwarded = {field: received_body.get(field) for field in expected.forwarded_fields}
        incoming = IncomingRequest(
            raw_body=msgspec.json.encode(expected.body | forwarded | {"model": _MODEL, "stream": False}),
            account=_ACCOUNT,
            betas=expected.betas,
            route=Route(),
            shape=expected.shape,
        )
        message = await self._simulator.service.handle_request(incoming)
        assert message is not None
        message["model"] = received_body.get("model")
        if expected.modify_reply:
            expected.modify_reply(message)
        return message


def parse_json_object(data: bytes) -> Json:
    """Return the JSON object in `data`, or an empty dict if `data` is anything else."""
    try:
        value = canonical.decode_canonical_json(data)
    except DECODE_ERRORS:
        return {}
    return value if isinstance(value, dict) else {}


async def _send_stream(send: Send, message: Json) -> None:
    """Send `message` as a stream, with one HTTP chunk for each event."""
    dialect = DIALECTS["anthropic"]
    await http.start_response(send, 200, http.build_stream_headers(dialect.stream_content_type, generate_id("req")))
    for event in sse.build_events(message):
        await http.send_chunk(send, dialect.encode_events([event]), is_last=False)
    await http.send_chunk(send, b"", is_last=True)

"""`Flow` and `Interceptor`: the one interface through which traffic reaches analysis, recording and rewriting.

The server, the proxy, `Guard` and the capture reader each create one `Flow` for a Messages request, and call the
hooks of an `Interceptor` with it: `request`, then `response`. `error` reports a flow that cannot be fully checked.
"""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

from msgspec import Struct

from thinkbind.binding.history import Message, ParsedRequest
from thinkbind.binding.state import Account
from thinkbind.protocol.body import Json, RequestBody, decode_json
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.routes import Route

_THINKING_MARKERS = re.compile(
    rb'"(?:signature|redacted_thinking|reasoningContent|previous_message_id)\\?"|"thinking"\s*[,}]'
)


def may_hold_thinking(raw_body: bytes) -> bool:
    """Return whether a request body seems to hold a thinking block or to continue a thread, without parsing it."""
    return bool(_THINKING_MARKERS.search(raw_body))


class FlowError(Enum):
    """The reason why a flow was not fully checked. The value is a metric label."""

    BACKLOG = "backlog"
    INTERNAL_ERROR = "fault"
    INCOMPLETE_REQUEST = "incomplete"
    INVALID_REQUEST = "unreadable"
    INVALID_RESPONSE = "unreadable_reply"
    UNKNOWN_THREAD = "unknown_thread"

    @property
    def description(self) -> str:
        """The reason as a clause that follows "N of the requests were not checked:"."""
        return _ERROR_DESCRIPTIONS[self]


_ERROR_DESCRIPTIONS = {
    FlowError.BACKLOG: "the analysis had no room for them",
    FlowError.INTERNAL_ERROR: "the analysis failed, which is a bug in thinkbind",
    FlowError.INCOMPLETE_REQUEST: "they ended before their body had passed",
    FlowError.INVALID_REQUEST: "they are not valid Messages requests",
    FlowError.INVALID_RESPONSE: "their replies could not be read",
    FlowError.UNKNOWN_THREAD: "they continue a thread whose start was not seen",
}


class Response(Struct):
    """A response in the Messages format, whatever the dialect, with a stream assembled into its message."""

    status: int | None  # None if it was not recorded, or if no response arrived
    body: Json | None = None  # a message, a token count or an error
    headers: Mapping[bytes, bytes] = {}  # lowercase names
    message: Message | None = None  # the digested content of `body`, if the producer has computed it


class Flow(Struct, kw_only=True, eq=False):
    """One Messages request and its response."""

    route: Route
    raw_body: bytes = b""  # in the route's dialect; empty if the producer passes only `request`
    betas: frozenset[str] = frozenset()
    path: str = "/v1/messages"
    headers: Mapping[bytes, bytes] = {}  # lowercase names; may hold credentials, so never log or store them
    request: ParsedRequest | None = None  # set by whichever producer or interceptor parses the body
    response: Response | None = None
    error: FlowError | None = None
    added_headers: dict[bytes, bytes] = {}  # for the response; a `request` hook sets them, since a stream starts early
    metadata: dict[str, Any] = {}  # what an interceptor passes from one of its hooks to the next

    # Where the request comes from.
    source: str = ""  # a capture's path
    line: int | None = None  # in that capture
    tenant_id: str = ""  # a keyed hash of the client's credentials
    request_id: str = ""  # the API's id of the request, if the source has it
    timestamp: float | None = None  # in Unix seconds
    owner: str = ""  # the value of --group-by or --label-header

    # Only a partial log format sets these.
    limitations: frozenset[str] = frozenset()  # what the format cannot show
    has_assumed_thinking: bool = False

    # Only thinkbind's own server knows these.
    account: Account | None = None
    is_batch: bool = False
    url_digests: frozenset[tuple[str, bytes]] = frozenset()  # each fetched URL with the digest of its content

    @property
    def may_hold_thinking(self) -> bool:
        """Whether `raw_body` seems to hold a thinking block or to continue a thread, even if it cannot be parsed."""
        return may_hold_thinking(self.raw_body)

    @property
    def is_stream_requested(self) -> bool:
        """Whether the path or `raw_body` asks for a stream. `request` may be None, so it is not used."""
        if self.route.counts_tokens:
            return False
        if self.route.stream is not None:
            return self.route.stream
        try:
            return bool(decode_json(self.raw_body, RequestBody).stream)
        except ApiError:
            return False


class Interceptor:
    """Base class of everything that observes or changes traffic. Each hook does nothing by default."""

    may_block = False  # if true, the hooks do I/O and are thread-safe, and the proxy calls them in worker threads

    def request(self, flow: Flow) -> None:
        """Handle a request before it is served or forwarded.

        Assign `flow.raw_body` or `flow.betas` to replace the request. Assign `flow.response` to answer it.
        """

    def retry(self, flow: Flow) -> bool:
        """Handle a 400 or 422 that the client has not received yet. Only the proxy and `Guard` call this hook.

        To send another request instead, assign `flow.raw_body` or `flow.betas` and return True.
        """
        return False

    def response(self, flow: Flow) -> None:
        """Handle a flow whose `response` is set, also if a `request` hook set it."""

    def error(self, flow: Flow) -> None:
        """Handle a flow whose `error` is set. The proxy may call this hook from any thread."""


class InterceptorChain(Interceptor):
    """Calls the hooks of several interceptors in order."""

    def __init__(self, interceptors: Iterable[Interceptor] = ()) -> None:
        self.interceptors = list(interceptors)
        self.may_block = any(interceptor.may_block for interceptor in self.interceptors)

    def request(self, flow: Flow) -> None:
        """Call each `request` hook until one answers the request."""
        for interceptor in self.interceptors:
            if flow.response is None:
                interceptor.request(flow)

    def retry(self, flow: Flow) -> bool:
        """Call each `retry` hook until one replaces the request."""
        return any(interceptor.retry(flow) for interceptor in self.interceptors)

    def response(self, flow: Flow) -> None:
        """Call each `response` hook."""
        for interceptor in self.interceptors:
            interceptor.response(flow)

    def error(self, flow: Flow) -> None:
        """Call each `error` hook."""
        for interceptor in self.interceptors:
            interceptor.error(flow)

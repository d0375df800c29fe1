"""The records that a capture format yields, and their size limit."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from thinkbind.analysis.report import Severity

MAX_RECORD_BYTES = 256 * 2**20
TOO_LARGE_MESSAGE = f"a record is larger than {MAX_RECORD_BYTES >> 20} MB"
TOO_DEEP_MESSAGE = "JSON is nested too deeply"
UNKNOWN_FORM_MESSAGE = "this holds Messages traffic in a form that thinkbind cannot read"
MESSAGES_PATH = "/v1/messages"  # the URL of a record that its format identifies as Messages traffic
NOT_A_CAPTURE_MESSAGE = "not a capture: expected JSON Lines, JSON, HAR, a YAML cassette or a supported log, in UTF-8"


class JsonRecord(Struct, gc=False):
    """The unparsed JSON of an exchange in thinkbind's capture format, or of a bare request body.

    Parsing is left to `RequestParser`, which skips the resent part of the history.
    """

    line: int
    text: bytes
    timestamp: Any = None  # from the line's prefix


class HttpRecord(NamedTuple):
    """An exchange from another recorder. A body is bytes, text, parsed JSON, or None if it was not recorded."""

    line: int
    request: Any
    response: Any = None
    status: Any = None
    url: Any = None
    headers: Any = None  # of the request: a mapping, or a list of mappings with a `name` and a `value`
    method: Any = None
    request_id: Any = None
    timestamp: Any = None  # ISO 8601 text, or a Unix time in any common unit
    envelopes: tuple[Any, ...] = ()  # the recorded objects around the exchange, innermost first
    limitations: frozenset[str] = frozenset()  # what the format cannot show
    signature_scope: str = ""  # if set, thinking blocks without a signature get a stand-in that is valid in this scope
    is_reply_thinking_omitted: bool = False
    has_assumed_thinking: bool = False
    is_thread_omitted: bool = False  # the format lacks the `thread` parameter; `request` is a parsed body
    is_span: bool = False  # several instrumentation libraries may each record the call
    is_provisional: bool = False  # a later record may repeat the request, with its reply


class UnreadableRecordError(Exception):
    """Unreadable input. A format yields it for one record, and raises it if the rest of the file is unreadable.

    `message` must not quote the file's content. `is_traffic` is True if the input is known to be Messages traffic.
    """

    def __init__(
        self, message: str, line: int | None = None, severity: Severity = "error", is_traffic: bool = False
    ) -> None:
        super().__init__(message)
        self.message = message
        self.line = line
        self.severity = severity
        self.is_traffic = is_traffic


DecodedRecord: TypeAlias = HttpRecord | UnreadableRecordError
Record: TypeAlias = JsonRecord | DecodedRecord


def join_chunks(chunks: Iterable[bytes]) -> bytearray:
    """Return the concatenation of `chunks`. Raises `UnreadableRecordError` above `MAX_RECORD_BYTES`."""
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_RECORD_BYTES:
            raise UnreadableRecordError(TOO_LARGE_MESSAGE)
    return data


def get_field(value: Any, *names: str) -> Any:
    """Return the value of the first of `names` that is not None in `value`, or None if `value` is not a dict."""
    if type(value) is dict:
        for name in names:
            if (member := value.get(name)) is not None:
                return member
    return None


def get_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise an empty list."""
    return value if isinstance(value, list) else []


def get_dict(value: Any) -> dict[str, Any]:
    """Return `value` if it is a dict, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


class Location(NamedTuple):
    """The position of a record in the input."""

    source: str
    line: int

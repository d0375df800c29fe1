"""The faults that the simulator can inject instead of a reply."""

from enum import Enum

from thinkbind.protocol.errors import ApiError, build_context_overflow_error

FAULT_HEADER = b"thinkbind-fault"
# Clients that honor these headers retry at once, which keeps a test short.
_RETRY_HEADERS = {b"retry-after": b"0", b"retry-after-ms": b"10"}
_MIN_PLAUSIBLE_WINDOW = 50_000


class Fault(Enum):
    """A kind of fault. The value is its name in `--fault` and in a script."""

    OVERFLOW = "overflow"
    RATE_LIMIT = "429"
    OVERLOADED = "529"
    CUT_STREAM = "cut_stream"
    ERROR_EVENT = "error_event"
    MAX_TOKENS = "max_tokens"
    REFUSAL = "refusal"

    @property
    def is_stop_reason(self) -> bool:
        """Whether the fault is a complete reply with an unusual stop reason, as opposed to an error."""
        return self in (Fault.MAX_TOKENS, Fault.REFUSAL)

    @property
    def interrupts_stream(self) -> bool:
        """Whether a streamed request gets the start of a reply before the error."""
        return self in (Fault.CUT_STREAM, Fault.ERROR_EVENT)


class ConnectionCutError(ApiError):
    """Makes the server close the connection instead of completing the response."""


def build_fault_error(fault: Fault, token_count: int, context_window: int, is_streamed: bool) -> ApiError:
    """Return the error for `fault`, for a request of `token_count` tokens. `fault` is no stop reason."""
    if fault is Fault.OVERFLOW and token_count >= _MIN_PLAUSIBLE_WINDOW:
        # An agent may read both numbers to decide how much to remove, so they agree with its own estimate.
        error = build_context_overflow_error(token_count, token_count * 3 // 4)
    elif fault is Fault.OVERFLOW:
        error = build_context_overflow_error(context_window + token_count, context_window)
    elif fault is Fault.RATE_LIMIT:
        error = ApiError("This request would exceed your organization's rate limit.", 429, headers=_RETRY_HEADERS)
    elif fault is Fault.CUT_STREAM:
        error = ConnectionCutError("The connection was closed before the reply was complete", 500)
    elif fault is Fault.ERROR_EVENT and not is_streamed:
        error = ApiError("Internal server error", 500, headers=_RETRY_HEADERS)
    else:
        error = ApiError("Overloaded", 529, headers=_RETRY_HEADERS)
    error.headers = {**error.headers, FAULT_HEADER: fault.value.encode()}
    return error

"""Converts a model server's failures to API errors, without quoting its responses."""

import logging
import re

from thinkbind.backends.openai.config import ModelConfig
from thinkbind.protocol.errors import ApiError

INCOMPLETE_REPLY_MESSAGE = "sent an incomplete reply"

_logger = logging.getLogger("thinkbind")

# Errors that the client can fix, keyed by the model servers' wording. llama.cpp reports some with status 500.
_CLIENT_ERRORS_BY_PATTERN = {
    rb"exceed_context_size|context_length_exceeded|maximum context length|maximum model length"
    rb"|is longer than the model.{1,6}s context length|exceeds the maximum allowed length": (
        "prompt is too long: with `max_tokens`, it exceeds the model's context window"
    ),
    rb"image input is not supported|not a multimodal model": "This model does not support images",
    rb"does not support tools|tools param requires|tool choice requires": "This model does not support tools",
}
_OVERLOADED = ("is overloaded or still loading", 529)
# Maps the model server's status to a description and the status for the client.
_ERRORS_BY_STATUS = {
    400: ("refused the request", 400),
    401: ("refused thinkbind's key", 500),
    403: ("refused thinkbind's key", 500),
    404: ("has no such model or route", 500),
    408: ("timed out", 504),
    413: ("refused the request as too large", 413),
    422: ("refused the request", 400),
    429: ("rate-limited the request", 429),
    503: _OVERLOADED,
    504: ("timed out", 504),
    529: _OVERLOADED,
}


def report_failure(config: ModelConfig, problem: str, status: int = 500) -> ApiError:
    """Log `problem` as a warning about the model server, and return the `ApiError` for the client."""
    _logger.warning("%s, for the model %r, %s", config.url, config.name, problem)
    return ApiError(f"The model's server {problem}", status)


def translate_error_response(config: ModelConfig, status: int, response_body: bytes) -> ApiError:
    """Return the `ApiError` for a model server's error response. `response_body` is matched but never quoted."""
    if status in (400, 422, 500):
        for pattern, message in _CLIENT_ERRORS_BY_PATTERN.items():
            if re.search(pattern, response_body):
                return ApiError(message)
    problem, client_status = _ERRORS_BY_STATUS.get(status, ("failed", 500))
    return report_failure(config, f"{problem} (status {status}); see its log for details", client_status)

"""The API's error envelope, and functions that build and parse the texts of binding errors."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from thinkbind.protocol.betas import BINDING_CONTROLS

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """An error response of the API, with its HTTP `status`, an optional error `code` and extra response `headers`.

    Header names are lowercase.
    """

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, headers: Mapping[bytes, bytes] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.headers = headers or {}

    def build_envelope(self, request_id: str | None = None) -> dict[str, Any]:
        """Return the JSON body of the error response."""
        error_type = _ERROR_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        error: dict[str, Any] = {"type": error_type, "message": self.message}
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error, "request_id": request_id}


def build_extra_input_error(path: str) -> ApiError:
    """Return the API's error for the field at `path` when it is sent without its beta."""
    return ApiError(f"{path}: Extra inputs are not permitted")


def build_missing_beta_error(feature: str, beta: str) -> ApiError:
    """Return the error for a `feature` that is used without `beta`."""
    return ApiError(f"{feature} requires the `{beta}` value in the `anthropic-beta` header.")


BINDING_ERROR_TEXT = "The block is bound to a different conversation"
MODIFIED_RUN_TEXT = "in the latest assistant message cannot be modified"
FINAL_BLOCK_TEXT = "The final block in an assistant message cannot be `thinking`."
PREFIX_MISMATCH_HEADER = b"anthropic-thinking-prefix-mismatch"

# The closing sentence of a binding error, keyed by whether the system prompt, the tools and the messages differ.
SECTIONS_DIFFER = {
    (True, False, False): "The `system` prompt differs from the one this block was created with.",
    (False, True, False): "The `tools` list differs from the one this block was created with.",
    (True, True, False): "The `system` prompt and the `tools` list both differ from when this block was created.",
    (False, True, True): "The `tools` list and the earlier `messages` both differ from when this block was created.",
    (True, False, True): "The `system` prompt and the earlier `messages` both differ from when this block was created.",
    (True, True, True): (
        "The `system` prompt, the `tools` list and the earlier `messages` all differ from when this block was created."
    ),
}
CONTENT_CHANGED = "Content before this block differs from when it was created, first at `{}`."
CONTENT_REWRITTEN = "Content before this block was rewritten since it was created, first at `{}`."
CONTENT_MISSING = "Content that preceded this block when it was created is missing from this request, starting at `{}`."
CONTENT_INSERTED = "This request has content before this block that was not present when it was created, first at `{}`."
CONTENT_OLDER = "A message older than `{}` differs from when this block was created."
PREDECESSOR_MISSING = "The `thinking` block that preceded this one when it was created is missing from this request."


def build_signature_error(path: str, kind: str = "thinking") -> ApiError:
    """Return the error for an invalid signature in the block of type `kind` at `path`."""
    return ApiError(f"{path}: Invalid `{'signature' if kind == 'thinking' else 'data'}` in `{kind}` block")


def build_mismatch_error(path: str, has_beta: bool, closing_sentence: str) -> ApiError:
    """Return the error for a prefix mismatch at `path`. It names the binding controls beta unless `has_beta`."""
    parts = (
        f"{build_signature_error(path).message}. {BINDING_ERROR_TEXT}. Remove the block, or set "
        '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".',
        "" if has_beta else build_missing_beta_error("That setting", BINDING_CONTROLS).message,
        closing_sentence,
    )
    return ApiError(" ".join(filter(None, parts)), headers=build_mismatch_headers(path))


def build_mismatch_headers(path: str) -> dict[bytes, bytes]:
    """Return the response header that names `path` as the first block that failed the prefix check."""
    return {PREFIX_MISMATCH_HEADER: f"block={path}".encode()}


def build_modified_run_error(path: str) -> ApiError:
    """Return the error for the thinking block at `path`, whose run is incomplete or adjacent to another run."""
    return ApiError(
        f"{path}: `thinking` or `redacted_thinking` blocks {MODIFIED_RUN_TEXT}. "
        "These blocks must remain as they were in the original response."
    )


def build_context_overflow_error(token_count: int, context_window: int) -> ApiError:
    """Return the error for an input of `token_count` tokens that exceeds `context_window`."""
    return ApiError(f"prompt is too long: {token_count} tokens > {context_window} maximum")


class RejectedBlock(NamedTuple):
    """The thinking block that an error names. `message` and `block` are indexes into the merged messages."""

    message: int
    block: int
    is_prefix_mismatch: bool  # the signature is valid, but for a different conversation


_BLOCK_ERROR = re.compile(
    r"messages\.(\d{1,9})\.content\.(\d{1,9})"
    r"(?:: Invalid `(?:signature|data)` in `(?:redacted_)?thinking` block"
    r"|\.thinking\.signature: Field required|\.thinking: each thinking block must contain thinking)"
)


def parse_rejected_block(text: str) -> RejectedBlock | None:
    """Return the thinking block that the error `text` names, or None if it names none."""
    match = _BLOCK_ERROR.search(text)
    return RejectedBlock(int(match[1]), int(match[2]), BINDING_ERROR_TEXT in text) if match else None


def get_error_message(response: object) -> str:
    """Return the message of an error body in the API's or Bedrock's envelope, or an empty string."""
    if not isinstance(response, dict):
        return ""
    error = response.get("error")
    text = (error if isinstance(error, dict) else response).get("message")
    return text if isinstance(text, str) else ""

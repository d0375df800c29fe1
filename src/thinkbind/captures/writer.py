"""Writes a capture: JSON Lines with one exchange on each line, with file mode 0600 and without credentials."""

import logging
import os
import threading
import time
from pathlib import Path

import msgspec
from msgspec import Raw

from thinkbind.binding.canonical import compute_digest
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Interceptor
from thinkbind.protocol.body import DECODE_ERRORS, Json

VERSION = 1
OMITTED_THINKING_FIELD = "omitted_thinking"
USER_PROFILE_HEADER = "anthropic-user-profile-id"
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_log = logging.getLogger("thinkbind")


class CaptureWriter(Interceptor):
    """Appends each completed flow to the file at `path`. Raises `ThinkbindError` if `path` is not writable.

    With `truncate=True`, the first exchange replaces the file's content, so a command that sends no request leaves an
    old recording intact. Each line is one append, so several processes can share the file.
    """

    def __init__(self, path: Path, truncate: bool = False) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._has_logged_failure = False
        self._needs_truncation = False
        self._needs_newline = False
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            if path.is_file():  # not a pipe or a device
                path.chmod(0o600)
                self._needs_truncation = truncate
                self._needs_newline = not truncate and _has_unterminated_line(path)
        except OSError as error:
            raise ThinkbindError(f"cannot write {path}: {error.strerror}") from None

    def response(self, flow: Flow) -> None:
        """Append `flow` to the capture. Only the first write error is logged."""
        if line := _encode_line(flow):
            with self._lock:
                try:
                    self._append_line(line)
                except OSError as error:
                    if not self._has_logged_failure:
                        _log.error("cannot write %s: %s", self._path, error.strerror)
                    self._has_logged_failure = True

    def _append_line(self, line: bytes) -> None:
        if self._needs_truncation:
            os.ftruncate(self._descriptor, 0)
            self._needs_truncation = False
        unwritten = memoryview(b"\n" + line if self._needs_newline else line)
        while unwritten:
            unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            self._needs_newline = bool(unwritten)  # stays set if the disk fills in the middle of the line

    def close(self) -> None:
        """Close the file."""
        os.close(self._descriptor)


def _encode_line(flow: Flow) -> bytes | None:
    """Return the capture line for `flow`, or None if its body is not a JSON object and holds no thinking."""
    assert flow.response
    request = _redact_request(flow.raw_body)
    if request is None and not flow.may_hold_thinking:
        return None
    headers = {"anthropic-beta": ",".join(sorted(flow.betas))} if flow.betas else {}
    if user_profile := flow.headers.get(USER_PROFILE_HEADER.encode()):
        headers[USER_PROFILE_HEADER] = compute_digest(user_profile).hex()
    record: Json = {
        "request": request,
        "headers": headers,
        "status": flow.response.status or 200,
        "response": flow.response.body,
        "url": flow.path.partition("?")[0],
        "version": VERSION,
    }
    request_id = flow.request_id or flow.response.headers.get(b"request-id", b"").decode("latin-1")
    metadata = {"timestamp": flow.timestamp or round(time.time(), 3), "request_id": request_id, "owner": flow.owner}
    record.update((name, value) for name, value in metadata.items() if value)
    if request is None:
        record[OMITTED_THINKING_FIELD] = True
    return msgspec.json.encode(record) + b"\n"


def _redact_request(body: bytes) -> Raw | None:
    """Return `body` on one line and without secrets, or None if it cannot be parsed to remove them."""
    try:
        fields = _decode_fields(body.decode())
        if "mcp_servers" in fields:
            servers = msgspec.json.decode(fields["mcp_servers"], type=list[Json] | None) or []
            # The URL and the token of an MCP server are secrets.
            redacted_servers = [{"type": server.get("type"), "name": server.get("name")} for server in servers]
            body = msgspec.json.encode({**fields, "mcp_servers": redacted_servers})
    except DECODE_ERRORS:
        return None
    return Raw(body.replace(b"\n", b" ").replace(b"\r", b" "))


def _has_unterminated_line(path: Path) -> bool:
    """Return whether the file ends without a newline, as after a crash. That would corrupt the next appended line."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read(1) not in (b"", b"\n")


def is_newer_version(version: object) -> bool:
    """Return whether the `version` field of a line is that of a later capture format."""
    return isinstance(version, int) and version > VERSION

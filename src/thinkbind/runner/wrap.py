"""Runs one command behind a repairing proxy on loopback, with the user's own credentials.

Any local user can connect to a loopback port. So the base URL ends with a random path, which only the command's
environment holds, and a request without that path is neither repaired nor forwarded.
"""

import logging
import os
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from thinkbind.flow import Interceptor
from thinkbind.protocol.errors import ApiError
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.runner.environment import build_proxy_environment
from thinkbind.runner.process import run_command
from thinkbind.server import hosting
from thinkbind.server.http import Application, Receive, Scope, Send, send_error
from thinkbind.urls import get_authority, parse_base_url

_DEFAULT_UPSTREAM = "https://api.anthropic.com"
_BASE_PATH_RANDOM_BYTES = 16
_MISSING_BASE_PATH_MESSAGE = "refused a request whose URL does not start with the command's THINKBIND_URL"
_log = logging.getLogger("thinkbind")


class _ErrorCollector(logging.Handler):
    """Keeps the distinct errors and upstream failures. Printing them would corrupt a full-screen agent's display."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or getattr(record, "fields", {}).get("event") == "upstream_failed":
            self.messages[record.getMessage().partition("\n")[0]] = None


def create_upstream(url: str | None, proxy_url: str | None) -> Upstream:
    """Return the upstream that the command would use: by default from `ANTHROPIC_BASE_URL` and `HTTPS_PROXY`."""
    source = "--upstream" if url else "ANTHROPIC_BASE_URL"
    url = url or os.environ.get("ANTHROPIC_BASE_URL") or _DEFAULT_UPSTREAM
    parts = parse_base_url(url, source, _DEFAULT_UPSTREAM)
    is_loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
    if not (proxy_url or is_loopback or proxy_bypass_environment(get_authority(parts))):
        proxy_url = getproxies_environment().get(parts.scheme)
        if proxy_url and "://" not in proxy_url:
            proxy_url = f"http://{proxy_url}"
    return Upstream(url, proxy_url)


def run_wrapped(command: Sequence[str], upstream: Upstream, repair: RepairInterceptor) -> tuple[int, list[str]]:
    """Run `command`, and return its exit status and the lines that say what repair did."""
    errors = _ErrorCollector()
    logging.getLogger().addHandler(errors)
    app: Application = Proxy(upstream, AnalysisWorker(Interceptor(), max_buffered_bytes=0), [repair])
    if not urlsplit(upstream.url).path:
        app = _add_version_prefix(app)
    base_path = f"/{secrets.token_hex(_BASE_PATH_RANDOM_BYTES)}"
    app = _require_base_path(app, base_path)
    listener = hosting.create_listener("127.0.0.1", 0)
    upstream.check_no_loop(listener)
    try:
        with hosting.serve_in_background(app, listener) as url:
            environment = build_proxy_environment(url + base_path, upstream.url, os.environ)
            result = run_command(
                command, environment, lambda _: None, redirects_stdout=False, terminates_descendants=False
            )
    finally:
        logging.getLogger().removeHandler(errors)
    lines = [*errors.messages, *repair.summary.format_lines()]
    if not (repair.summary.requests or lines):
        lines.append("no Messages request arrived; the command may not read ANTHROPIC_BASE_URL")
    return result.status, lines


def _require_base_path(app: Application, base_path: str) -> Application:
    """Return `app` mounted at `base_path`. A request for any other path gets a 403."""
    prefix = f"{base_path}/".encode()

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            if not secrets.compare_digest((scope["raw_path"] + b"/")[: len(prefix)], prefix):
                _log.error(_MISSING_BASE_PATH_MESSAGE)
                await send_error(send, ApiError(f"thinkbind wrap {_MISSING_BASE_PATH_MESSAGE}", 403))
                return
            scope["path"] = scope["path"][len(base_path) :] or "/"
            scope["raw_path"] = scope["raw_path"][len(base_path) :] or b"/"
        await app(scope, receive, send)

    return handle_request


def _add_version_prefix(app: Application) -> Application:
    """Return `app` with `/v1` put before `/messages`. Vercel's client expects the base URL to end with it."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in ("/messages", "/messages/count_tokens"):
            scope["path"] = f"/v1{scope['path']}"
            scope["raw_path"] = scope["path"].encode()
        await app(scope, receive, send)

    return handle_request

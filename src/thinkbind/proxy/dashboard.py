"""The monitoring application: the metrics and the report page, on a port apart from the proxy's clients."""

import asyncio
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from thinkbind.proxy.monitor import Monitor
from thinkbind.proxy.worker import AnalysisWorker

_SECURITY_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def create_dashboard(monitor: Monitor, worker: AnalysisWorker, allowed_hosts: Sequence[str] | None) -> Starlette:
    """Return the monitoring application. `allowed_hosts` restricts the Host header, against DNS rebinding."""

    async def get_page(_: Request) -> Response:
        page = await asyncio.wrap_future(worker.submit_query(monitor.render_page))
        return HTMLResponse(page, headers=_SECURITY_HEADERS)

    async def get_metrics(_: Request) -> Response:
        return Response(monitor.metrics.render_text(), media_type=CONTENT_TYPE_LATEST, headers=_SECURITY_HEADERS)

    routes = [
        Route("/", get_page),
        Route("/metrics", get_metrics),
        Route("/healthz", lambda _: PlainTextResponse("ok\n")),
        Route("/favicon.ico", lambda _: Response(status_code=204)),
    ]
    host_check = Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return Starlette(routes=routes, middleware=[host_check])

"""Runs an ASGI application on uvicorn: in the foreground, in worker processes, or in a background thread."""

import asyncio
import gc
import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

import uvicorn

from thinkbind.errors import ThinkbindError
from thinkbind.server.http import Application as Application
from thinkbind.server.http_protocol import HttpProtocol

_BACKLOG_TIMEOUT_SECONDS = 30


class _BackgroundServer(uvicorn.Server):
    """A server that stops without delay. uvicorn's polling and sleeping would add up to 0.2 seconds to each run."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stop_requested = Future[None]()

    async def main_loop(self) -> None:
        await asyncio.wrap_future(self.stop_requested)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
        else:
            for server in self.servers:
                server.close()
            await self.lifespan.shutdown()


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Raises `ThinkbindError`."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ThinkbindError(f"cannot listen on {host}:{port}: {cause}") from None


def is_loopback(listener: socket.socket) -> bool:
    """Return whether `listener` is bound to a loopback address."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_listener_url(listener: socket.socket) -> str:
    """Return the base URL of `listener`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_forever(create_app: Callable[[], Application], listener: socket.socket, workers: int = 1) -> None:
    """Serve until SIGINT or SIGTERM. With several `workers`, `create_app` is pickled and called in each process."""
    config = _build_config(partial(_create_app_and_tune_gc, create_app), shutdown_timeout_seconds=10, workers=workers)
    with suppress(KeyboardInterrupt):
        if workers == 1:
            uvicorn.Server(config).run([listener])
        else:
            from uvicorn.supervisors import Multiprocess

            Multiprocess(config, sockets=[listener]).run()


@contextmanager
def serve_in_background(app: Application, listener: socket.socket) -> Iterator[str]:
    """Serve `app` in a thread, and yield its URL. Connections wait in the listen backlog until the thread is ready."""
    server = _BackgroundServer(_build_config(lambda: app, shutdown_timeout_seconds=1))
    thread = threading.Thread(target=server.run, args=([listener],), name="thinkbind", daemon=True)
    url = get_listener_url(listener)
    thread.start()
    try:
        yield url
    finally:
        if thread.is_alive():
            _wait_for_backlog(listener)
        server.stop_requested.set_result(None)
        thread.join()
        listener.close()


def _build_config(
    create_app: Callable[[], Application], shutdown_timeout_seconds: int, workers: int = 1
) -> uvicorn.Config:
    return uvicorn.Config(
        create_app,
        factory=True,
        workers=workers,
        interface="asgi3",
        lifespan="on",
        http=HttpProtocol,
        ws="none",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=shutdown_timeout_seconds,
    )


def _create_app_and_tune_gc(create_app: Callable[[], Application]) -> Application:
    """Create the application, and make garbage collections rare: the caches hold many objects and no cycles."""
    app = create_app()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    return app


def _wait_for_backlog(listener: socket.socket) -> None:
    """Wait until the server has accepted every queued connection, so that their requests are analyzed too.

    Connections are accepted in order, so this opens one more and waits until the server closes it.
    """
    address = listener.getsockname()[:2]
    with suppress(OSError), socket.create_connection(address, _BACKLOG_TIMEOUT_SECONDS) as sentinel:
        sentinel.shutdown(socket.SHUT_WR)
        sentinel.recv(1)

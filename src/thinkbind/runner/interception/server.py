"""Accepts the connections of the proxy port and of the TLS port."""

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import SocketListener, SocketStream, TaskGroup

from thinkbind.runner.interception.channel import CONNECTION_ERRORS
from thinkbind.runner.interception.connection import ClientConnection
from thinkbind.runner.interception.context import ProxyContext
from thinkbind.runner.interception.egress import EgressConnector

_SHUTDOWN_TIMEOUT_SECONDS = 0.5
_ACCEPT_RETRY_SECONDS = 0.05
_log = logging.getLogger("thinkbind")

_Handler = Callable[[ClientConnection, SocketStream], Awaitable[None]]


def run_server(
    context: ProxyContext, proxy_listener: socket.socket, tls_listener: socket.socket, stop_receiver: socket.socket
) -> None:
    """Serve both listeners until `stop_receiver` is readable."""
    connector = EgressConnector(context.bundle_paths["SSL_CERT_FILE"])

    async def serve_connection(handler: _Handler, stream: SocketStream) -> None:
        try:
            with suppress(*CONNECTION_ERRORS):
                async with stream:
                    await handler(ClientConnection(context, connector), stream)
        except Exception as error:  # the other connections continue; the error's text may quote a credential
            _log.error("an intercepted connection failed with %s: a bug in thinkbind", type(error).__name__)

    async def accept_connections(listener: socket.socket, handler: _Handler, connections: TaskGroup) -> None:
        async with await SocketListener.from_socket(listener) as acceptor:
            while True:
                try:
                    connections.start_soon(serve_connection, handler, await acceptor.accept())
                except OSError:  # for example, no file descriptor is free
                    await anyio.sleep(_ACCEPT_RETRY_SECONDS)

    async def serve_until_stopped() -> None:
        async with anyio.create_task_group() as connections:
            async with anyio.create_task_group() as acceptors:
                acceptors.start_soon(accept_connections, proxy_listener, ClientConnection.serve_proxy, connections)
                acceptors.start_soon(accept_connections, tls_listener, ClientConnection.serve_tls, connections)
                await anyio.wait_readable(stop_receiver)
                acceptors.cancel_scope.cancel()
            # A request that was sent just before the command exited still has to reach the session.
            connections.cancel_scope.deadline = anyio.current_time() + _SHUTDOWN_TIMEOUT_SECONDS

    anyio.run(serve_until_stopped)

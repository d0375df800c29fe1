"""Relays TCP connections from listening sockets in the sandbox's network namespace to ports of the host."""

import selectors
import socket
import threading
import time
from contextlib import suppress

_BUFFER_BYTES = 256 * 1024
_DRAIN_TIMEOUT_SECONDS = 5


class PortForwarder:
    """Relays connections in background threads until `close` is called."""

    def __init__(self) -> None:
        self._close_sender, self._close_receiver = socket.socketpair()
        self._acceptors: list[threading.Thread] = []
        self._relays: dict[threading.Thread, socket.socket] = {}  # each active relay, with its socket to the host

    def forward_port(self, listener: socket.socket, host_port: int) -> None:
        """Relay the connections of `listener` to `host_port` on 127.0.0.1. The forwarder closes `listener`."""
        acceptor = threading.Thread(target=self._accept_connections, args=(listener, host_port), daemon=True)
        acceptor.start()
        self._acceptors.append(acceptor)

    def close(self) -> None:
        """Deliver the data that clients have sent, including on connections not yet accepted, and close all sockets."""
        self._close_sender.close()
        for acceptor in self._acceptors:
            acceptor.join()
        self._close_receiver.close()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        for relay, server in self._relays.copy().items():
            relay.join(max(0, deadline - time.monotonic()))
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self, listener: socket.socket, host_port: int) -> None:
        with listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            selector.register(self._close_receiver, selectors.EVENT_READ)
            while any(key.fileobj is listener for key, _ in selector.select()):
                try:
                    client = listener.accept()[0]
                    server = socket.socket()
                except OSError:  # out of file descriptors: refuse further connections
                    return
                relay = threading.Thread(target=self._relay_connection, args=(client, server, host_port), daemon=True)
                self._relays[relay] = server
                relay.start()

    def _relay_connection(self, client: socket.socket, server: socket.socket, host_port: int) -> None:
        with client, server, suppress(OSError):
            server.connect(("127.0.0.1", host_port))
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upload = threading.Thread(target=_copy_stream, args=(client, server), daemon=True)
            upload.start()
            _copy_stream(server, client)
            upload.join()
        del self._relays[threading.current_thread()]


def _copy_stream(source: socket.socket, destination: socket.socket) -> None:
    """Copy from `source` to `destination` until end of file or an error, then send end of file."""
    with suppress(OSError):
        while data := source.recv(_BUFFER_BYTES):
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)

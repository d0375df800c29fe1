"""Interception: brings a command's requests for the model endpoints to a session, whatever base URL it uses.

The command gets proxy variables that point at a loopback HTTP proxy, and trusts a certificate authority that is made
for one run. The proxy terminates TLS for the hosts in a `HostTable`, and tunnels all other connections unread.
"""

import json
import os
import selectors
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from thinkbind.runner.interception.certificates import CertificateAuthority
from thinkbind.runner.interception.context import ConnectionLog, ProxyContext
from thinkbind.runner.interception.hosts import HostTable
from thinkbind.runner.interception.trust import write_bundles
from thinkbind.runner.interception.user_proxy import UserProxy
from thinkbind.server.hosting import create_listener
from thinkbind.urls import parse_base_url

__all__ = ["ConnectionLog", "Interception", "start_interception"]

_LOOPBACK_HOSTS = "localhost,127.0.0.1,::1"


class Interception:
    """The ports, files and environment variables of a running interception."""

    def __init__(self, context: ProxyContext, directory: Path, proxy_port: int, tls_port: int) -> None:
        self.proxy_port = proxy_port  # the HTTP proxy on 127.0.0.1
        self.tls_port = tls_port  # accepts TLS directly, and reads the host name from SNI
        self.host_names: list[str] = context.hosts.list_literal_names()
        self.directory = directory  # holds every file that the variables name
        self.log: ConnectionLog = context.log
        self._context = context
        self._preload_path = self._write_node_preload() if context.allow_tunnels else None

    def build_environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return `variables`, changed so that a command uses the proxy and trusts the certificate authority."""
        context = self._context
        userinfo = f"{context.proxy_credentials}@" if context.proxy_credentials else ""
        proxy_url = f"http://{userinfo}127.0.0.1:{self.proxy_port}"
        # The proxy applies the user's NO_PROXY itself. In the command, an entry could exempt an intercepted host.
        overrides = {"http_proxy": proxy_url, "https_proxy": proxy_url, "no_proxy": _LOOPBACK_HOSTS}
        overrides |= {name.upper(): value for name, value in overrides.items()}
        overrides |= {name: str(path) for name, path in context.bundle_paths.items()}
        overrides["NODE_USE_ENV_PROXY"] = "1"
        if self._preload_path:
            option = f"--require {json.dumps(str(self._preload_path), ensure_ascii=False)}"
            overrides["NODE_OPTIONS"] = f"{variables.get('NODE_OPTIONS', '')} {option}".lstrip()
        return {**context.user_proxy.build_grpc_variables(), **variables, **overrides}

    def _write_node_preload(self) -> Path:
        """Write the module that redirects the TLS connections of Node clients that ignore proxy variables."""
        config = {"tlsPort": self.tls_port, "patterns": self._context.hosts.list_address_patterns()}
        source = Path(__file__).with_name("preload.cjs").read_text(encoding="utf-8")
        path = self.directory / "preload.cjs"
        path.write_text(f"{source}\nredirectConnections({json.dumps(config)});\n", encoding="utf-8")
        return path


@contextmanager
def start_interception(
    target_url: str, extra_hosts: Sequence[str] = (), *, upstream_url: str | None = None, allow_tunnels: bool = True
) -> Iterator[Interception]:
    """Serve an intercepting proxy in a background thread, in front of the session at the plain HTTP `target_url`.

    It intercepts the model endpoints and `extra_hosts`, or else only the host of `upstream_url`. Without
    `allow_tunnels`, it refuses every request that is not for the session. The user's own proxy and root certificates
    are those of this process's environment. Raises `ThinkbindError` for an invalid entry in `extra_hosts`.
    """
    hosts = HostTable(extra_hosts, upstream_url)
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="thinkbind-", ignore_cleanup_errors=True))
        )
        authority = CertificateAuthority()
        user_proxy = UserProxy()
        needs_credentials = allow_tunnels and user_proxy.has_credentials()
        context = ProxyContext(
            target_url=parse_base_url(target_url, "target_url", "http://127.0.0.1:8787"),
            hosts=hosts,
            authority=authority,
            bundle_paths=write_bundles(directory, authority.certificate_pem, os.environ),
            user_proxy=user_proxy,
            proxy_credentials=f"thinkbind:{os.urandom(16).hex()}" if needs_credentials else None,
            allow_tunnels=allow_tunnels,
        )
        proxy_listener = stack.enter_context(create_listener("127.0.0.1", 0))
        tls_listener = stack.enter_context(create_listener("127.0.0.1", 0))
        interception = Interception(context, directory, proxy_listener.getsockname()[1], tls_listener.getsockname()[1])
        stop_receiver, stop_sender = map(stack.enter_context, socket.socketpair())
        arguments = (context, proxy_listener, tls_listener, stop_receiver)
        thread = threading.Thread(target=_serve_on_demand, args=arguments, name="thinkbind-interception", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop_sender.send, b"\0")
        yield interception


def _serve_on_demand(
    context: ProxyContext, proxy_listener: socket.socket, tls_listener: socket.socket, stop_receiver: socket.socket
) -> None:
    """Serve until `stop_receiver` is readable. The server is imported only if a client connects."""
    with selectors.DefaultSelector() as selector:
        for readable in (proxy_listener, tls_listener, stop_receiver):
            selector.register(readable, selectors.EVENT_READ)
        if all(key.fileobj is stop_receiver for key, _ in selector.select()):
            return
    from thinkbind.runner.interception.server import run_server

    run_server(context, proxy_listener, tls_listener, stop_receiver)

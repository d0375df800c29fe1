"""The configuration and the state that all connections of one interception share."""

from pathlib import Path
from urllib.parse import SplitResult

from msgspec import Struct, field

from thinkbind.runner.interception.certificates import CertificateAuthority
from thinkbind.runner.interception.hosts import HostTable
from thinkbind.runner.interception.user_proxy import UserProxy


class ConnectionLog(Struct):
    """The host names of the connections that did not reach the session. Read it after the interception has ended."""

    other_hosts: set[str] = set()  # not intercepted, so tunnelled or refused
    other_vendor_hosts: set[str] = set()  # intercepted, with a request that was not for Claude
    failed_handshake_hosts: set[str] = set()


class ProxyContext(Struct, kw_only=True):
    """The arguments of the proxy server."""

    target_url: SplitResult
    hosts: HostTable
    authority: CertificateAuthority
    bundle_paths: dict[str, Path]  # by the name of the environment variable
    user_proxy: UserProxy
    # `USER:PASSWORD`, if the user's proxy has credentials. Other local users could otherwise use them through ours.
    proxy_credentials: str | None
    allow_tunnels: bool
    log: ConnectionLog = field(default_factory=ConnectionLog)

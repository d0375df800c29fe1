"""`UserProxy`: the proxy settings that the user had before thinkbind replaced them."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

from thinkbind.runner.interception.hosts import is_loopback_host


class UserProxy:
    """The proxies of this process's environment or, on macOS and Windows, of the system."""

    def __init__(self) -> None:
        settings = getproxies()
        self._no_proxy = settings.get("no", "")
        self._urls = {
            scheme: url if "://" in url else f"http://{url}"
            for scheme in ("http", "https")
            if (url := settings.get(scheme) or settings.get("all"))
        }

    def has_credentials(self) -> bool:
        """Return whether a proxy URL has a user name or a password."""
        return any("@" in url for url in self._urls.values())

    def select_url(self, scheme: str, host: str, port: int) -> str | None:
        """Return the URL of the proxy for a `scheme` request to `host` and `port`, or None for a direct connection."""
        url = self._urls.get(scheme)
        return None if not url or is_loopback_host(host) or self._is_exempt(host, port) else url

    def build_grpc_variables(self) -> dict[str, str]:
        """Return the variables that keep gRPC on its original route, since thinkbind's proxy does not serve HTTP/2.

        Google's clients use gRPC for Gemini, on the host that also serves Claude.
        """
        if url := self._urls.get("https"):
            return {"grpc_proxy": url, "no_grpc_proxy": f"{self._no_proxy},localhost,127.0.0.1".lstrip(",")}
        return {"no_grpc_proxy": "googleapis.com,localhost,127.0.0.1"}

    def _is_exempt(self, host: str, port: int) -> bool:
        """Return whether NO_PROXY covers `host`. urllib does not match `*.domain`, a network, or `*` in a list."""
        for entry in self._no_proxy.lower().replace(",", " ").split():
            if entry.startswith("*") and host.endswith(entry[1:]):
                return True
            with suppress(ValueError):
                if ip_address(host) in ip_network(entry.strip("[]"), strict=False):
                    return True
        return bool(proxy_bypass(f"{host}:{port}"))


def is_socks_url(proxy_url: str) -> bool:
    """Return whether `proxy_url` names a SOCKS proxy."""
    return proxy_url.lower().startswith("socks")

"""Parses the URLs that users give for an upstream, a gateway, a model server or an egress proxy."""

from urllib.parse import SplitResult, urlsplit

from thinkbind.errors import ThinkbindError

_LOCAL_HOSTS = {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}


def parse_base_url(text: str, location: str, example: str) -> SplitResult:
    """Return the base URL in `text`, without a trailing slash.

    Raises a `ThinkbindError` that starts with `location`. It never quotes `text`, which may hold a password.
    """
    url = _parse_http_url(text)
    if not url:
        raise ThinkbindError(f"{location}: expected a base URL such as {example}")
    if "@" in url.netloc or url.query or url.fragment:
        raise ThinkbindError(f"{location}: the URL may have a path, but no credentials, query or fragment")
    return url._replace(path=url.path.rstrip("/"))


def parse_proxy_url(text: str, location: str) -> SplitResult:
    """Return the URL of an egress proxy, which may hold credentials. Errors are as in `parse_base_url`."""
    url = _parse_http_url(text)
    if not url or url.path.strip("/") or url.query or url.fragment:
        raise ThinkbindError(
            f"{location}: expected a URL such as http://USER:PASSWORD@proxy.internal:3128, "
            "with no path and with special characters in the credentials percent-encoded"
        )
    return url


def get_address(url: SplitResult) -> tuple[str, int]:
    """Return the host and the port of `url`."""
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def get_authority(url: SplitResult) -> str:
    """Return the host and any port of `url` in ASCII, without credentials."""
    return url.netloc.rpartition("@")[2].encode("idna").decode()


def is_same_endpoint(address: tuple[str, int], listen_address: tuple[str, int]) -> bool:
    """Return whether `address` reaches `listen_address`, judging by the host names and without a DNS lookup."""
    hosts = {address[0], listen_address[0]}
    return address[1] == listen_address[1] and (len(hosts) == 1 or hosts <= _LOCAL_HOSTS)


def _parse_http_url(text: str) -> SplitResult | None:
    """Return the parts of `text`, or None if it is not an http or https URL with a valid host and port."""
    try:
        url = urlsplit(text.strip())
        get_authority(url)
        has_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return None
    return url if has_address and url.path.isascii() and len(text.split()) == 1 else None

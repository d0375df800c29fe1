"""Fetches URL sources, from public addresses only, with limits on count, size and time."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from thinkbind.protocol.errors import ApiError
from thinkbind.server.messages.context import SourceContent

MAX_URLS = 600
MAX_SOURCE_BYTES = 32 * 2**20
MAX_TOTAL_BYTES = 128 * 2**20
MAX_REDIRECTS = 5
TIMEOUT_SECONDS = 30
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class _FetchError(Exception):
    """A fetch was blocked or failed. The message is sent to the client."""


def is_public_address(host: str) -> bool:
    """Return whether the IP address `host`, or the IPv4 address embedded in it, is a global unicast address."""
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast and not address.is_reserved


class _PublicAddressResolver(AbstractResolver):
    """A resolver that rejects non-public addresses, except for `private_hosts`.

    It checks the addresses that the client then connects to, on every redirect, which prevents DNS rebinding.
    """

    def __init__(self, private_hosts: Iterable[str], resolver: AbstractResolver) -> None:
        self._private_hosts = {host.lower().strip("[]") for host in private_hosts}
        self._resolver = resolver

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        """Return the addresses of `host`. Raises `_FetchError` if one of them is not allowed."""
        results = await self._resolver.resolve(host, port, family)
        self._check_addresses(host, [result["host"] for result in results])
        return results

    async def check_literal_host(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        """Check a host that is an IP literal, as client middleware, because aiohttp does not resolve such hosts."""
        host = request.url.raw_host or ""
        if ":" in host or host.replace(".", "").isdigit():
            self._check_addresses(host, [host])
        return await send(request)

    def _check_addresses(self, host: str, addresses: list[str]) -> None:
        if host.lower() not in self._private_hosts and not all(map(is_public_address, addresses)):
            raise _FetchError(f"{host} is not a public address; `--fetch-host` allows a private host")

    async def close(self) -> None:
        """Close the underlying resolver."""
        await self._resolver.close()


class UrlFetcher:
    """An HTTP client for URL sources. It connects only to public addresses and to `private_hosts`."""

    def __init__(self, private_hosts: Iterable[str] = (), resolver: AbstractResolver | None = None) -> None:
        checked_resolver = _PublicAddressResolver(private_hosts, resolver or aiohttp.ThreadedResolver())
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=checked_resolver, limit=32),
            middlewares=[checked_resolver.check_literal_host],
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def fetch_urls(self, urls: list[str]) -> list[SourceContent]:
        """Fetch `urls` concurrently and return their content in order. Raises `ApiError` if any fetch fails."""
        if len(urls) > MAX_URLS:
            raise ApiError(f"A request may hold at most {MAX_URLS} URL sources")
        remaining_bytes = [MAX_TOTAL_BYTES]  # one counter that all tasks decrement
        tasks = [asyncio.ensure_future(self._fetch_url(url, remaining_bytes)) for url in urls]
        try:
            return await asyncio.wait_for(asyncio.gather(*tasks), TIMEOUT_SECONDS)
        except _FetchError as error:
            reason = str(error)
        except asyncio.TimeoutError:
            reason = f"timed out after {TIMEOUT_SECONDS} seconds"
        except (aiohttp.ClientError, ValueError, socket.gaierror) as error:
            reason = type(error).__name__  # `str(error)` contains the URL, which may contain a token
        finally:
            for task in tasks:
                task.cancel()
        raise ApiError(f"Unable to download the file: {reason}. Please verify the URL and try again.")

    async def _fetch_url(self, url: str, remaining_bytes: list[int]) -> SourceContent:
        if URL(url).scheme not in ("http", "https"):
            raise _FetchError("only http and https URLs are fetched")
        async with self._session.get(url, max_redirects=MAX_REDIRECTS + 1) as response:
            if response.status != 200:
                raise _FetchError(f"{response.url.host} returned status {response.status}")
            data = bytearray()
            async for chunk in response.content.iter_chunked(2**16):
                data += chunk
                remaining_bytes[0] -= len(chunk)
                if len(data) > MAX_SOURCE_BYTES or remaining_bytes[0] < 0:
                    raise _FetchError(
                        f"the size limit is {MAX_SOURCE_BYTES >> 20} MB per source "
                        f"and {MAX_TOTAL_BYTES >> 20} MB in total"
                    )
            return SourceContent(response.content_type, bytes(data))

    async def close(self) -> None:
        """Close the HTTP session."""
        await self._session.close()

"""Resolves a request's URLs and file ids to their content."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from thinkbind.binding.digests import estimate_document_tokens
from thinkbind.binding.history import Reference
from thinkbind.protocol.errors import ApiError
from thinkbind.server.messages.context import SourceContent
from thinkbind.storage import Storage

if TYPE_CHECKING:
    from aiohttp.abc import AbstractResolver

    from thinkbind.server.messages.fetching import UrlFetcher

_MAX_DOCUMENT_TOKENS = 200_000


class SourceResolver:
    """Fetches URL sources and reads uploaded files. The HTTP client is imported and created on first use."""

    def __init__(
        self, storage: Storage, private_hosts: Iterable[str] = (), resolver: AbstractResolver | None = None
    ) -> None:
        self._storage = storage
        self._private_hosts = private_hosts
        self._resolver = resolver
        self._fetcher: UrlFetcher | None = None

    async def resolve_references(
        self, account_id: str, references: Iterable[Reference]
    ) -> tuple[dict[Reference, SourceContent], int]:
        """Fetch the URLs among `references`, and check that the files exist. Raises `ApiError` if either fails.

        Return the URLs' content, and the estimated token count of all URLs and files that are not images.
        """
        unique_references = list(dict.fromkeys(references))
        fetched: dict[Reference, SourceContent] = {}
        if urls := [reference for reference in unique_references if reference.kind == "url"]:
            if self._fetcher is None:
                from thinkbind.server.messages.fetching import UrlFetcher

                self._fetcher = UrlFetcher(self._private_hosts, self._resolver)
            fetched = dict(zip(urls, await self._fetcher.fetch_urls([url.target for url in urls]), strict=True))
        sizes = [(source.media_type, len(source.data)) for source in fetched.values()]
        if file_ids := [reference.target for reference in unique_references if reference.kind == "file"]:
            files = await self._storage.run_in_thread(self._storage.files.find_files, account_id, file_ids)
            if missing_id := next((file_id for file_id in file_ids if file_id not in files), None):
                raise ApiError(f"File not found: {missing_id}", 404)
            sizes += [(file.mime_type, file.size) for file in files.values()]
        return fetched, sum(
            min(estimate_document_tokens(media_type, size), _MAX_DOCUMENT_TOKENS)
            for media_type, size in sizes
            if not media_type.startswith("image/")
        )

    async def read_files(self, account_id: str, references: Iterable[Reference]) -> dict[Reference, SourceContent]:
        """Return the content of the uploaded files among `references`."""
        return {
            reference: SourceContent(
                *await self._storage.run_in_thread(self._storage.files.read_file, account_id, reference.target)
            )
            for reference in set(references)
            if reference.kind == "file"
        }

    async def close(self) -> None:
        """Close the HTTP client, if it was created."""
        if self._fetcher:
            await self._fetcher.close()

"""Processes stored batches in the background, concurrently with other servers that share the database."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import msgspec
from sqlalchemy import Row

from thinkbind.protocol import betas
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.protocol.routes import Route
from thinkbind.server.accounts import Accounts
from thinkbind.server.messages.generation import InterceptorResponseError, MessagesService
from thinkbind.server.messages.request import IncomingRequest
from thinkbind.storage.batches import EXPIRY_SECONDS, LEASE_SECONDS, BatchItemResult

_POLL_INTERVAL_SECONDS = 2
_log = logging.getLogger("thinkbind")


class BatchRunner:
    """A background task that leases batch items and runs them through `MessagesService`."""

    def __init__(self, service: MessagesService, accounts: Accounts) -> None:
        self._service = service
        self._accounts = accounts
        self._storage = service.validator.storage
        self._wake_event = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def schedule_processing(self) -> None:
        """Start the task if it is not running, and make it look for pending items now."""
        self._wake_event.set()
        self._task = self._task or asyncio.ensure_future(self._process_batches())

    async def close(self) -> None:
        """Cancel the task and wait for it to exit."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _process_batches(self) -> None:
        while True:
            self._wake_event.clear()
            made_progress = False
            try:
                for batch in await self._storage.run_in_thread(self._storage.batches.list_unfinished):
                    made_progress |= await self._advance_batch(batch)
            except ApiError as error:
                _log.warning("batch processing is delayed: %s", error.message)
            except Exception:
                _log.exception("batch processing is delayed: a bug in thinkbind")
            if not made_progress:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._wake_event.wait(), _POLL_INTERVAL_SECONDS)

    async def _advance_batch(self, batch: Row[Any]) -> bool:
        """Process some items, so that batches are served round-robin. Return False if none was leased."""
        run_in_thread = self._storage.run_in_thread
        store = self._storage.batches
        if batch.canceled or time.time() > batch.created + EXPIRY_SECONDS:
            await run_in_thread(store.save_results, batch.id, [], "canceled" if batch.canceled else "expired")
            return False
        items = await run_in_thread(store.lease_items, batch.id, 4 if self._service.backend.is_remote else 200)
        if not items:
            return False
        results_future = asyncio.gather(*(self._process_item(batch, item) for item in items))
        try:
            while (await asyncio.wait([results_future], timeout=LEASE_SECONDS / 3))[1]:
                await run_in_thread(store.renew_lease, batch.id, [item.position for item in items])
        finally:
            results_future.cancel()
        await run_in_thread(store.save_results, batch.id, [result for result in results_future.result() if result])
        return True

    async def _process_item(self, batch: Row[Any], item: Row[Any]) -> BatchItemResult | None:
        """Return the result of one item, or None if it has to be retried."""
        try:
            account = self._accounts.get_by_id(batch.account, batch.legacy_account)
            incoming = IncomingRequest(
                raw_body=item.data,
                account=account,
                betas=betas.parse_betas(batch.betas),
                route=Route(),
                shape=batch.shape,
                is_batch=True,
            )
            result = {"type": "succeeded", "message": await self._service.handle_request(incoming)}
        except ApiError as error:
            if error.status == 503 and not isinstance(error, InterceptorResponseError):
                return None  # the database is unavailable; the item is retried when its lease expires
            result = {"type": "errored", "error": error.build_envelope(generate_id("req"))}
        except Exception:
            _log.exception("an item of %s failed: a bug in thinkbind", batch.id)
            result = {
                "type": "errored",
                "error": ApiError("Internal server error", 500).build_envelope(generate_id("req")),
            }
        return BatchItemResult(item.position, str(result["type"]), msgspec.json.encode(result))

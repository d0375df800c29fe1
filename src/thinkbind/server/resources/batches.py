"""The Message Batches API."""

from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from thinkbind.protocol.body import Json, decode_json
from thinkbind.protocol.errors import ApiError
from thinkbind.server.http import index_headers, read_body
from thinkbind.server.resources.batch_runner import BatchRunner
from thinkbind.server.resources.common import Page, build_json_response, convert_to_datetime
from thinkbind.storage import Storage
from thinkbind.storage.batches import EXPIRY_SECONDS, PROCESSING, Batch

MAX_BATCH_BYTES = 256 * 2**20
MAX_ITEMS = 100_000
_RESULTS_PER_QUERY = 500


class _BatchItem(Struct):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: Raw


class _CreateBatchBody(Struct):
    requests: Annotated[list[_BatchItem], Meta(min_length=1, max_length=MAX_ITEMS)]


def _serialize_batch(request: Request, batch: Batch) -> Json:
    row = batch.row
    # Until the batch ends, the API counts every item as processing.
    counts = batch.counts if row.ended else {PROCESSING: batch.counts.total()}
    outcomes = (PROCESSING, "succeeded", "errored", "canceled", "expired")
    return {
        "id": row.id,
        "type": "message_batch",
        "processing_status": "ended" if row.ended else "canceling" if row.canceled else "in_progress",
        "request_counts": {outcome: counts.get(outcome, 0) for outcome in outcomes},
        "created_at": convert_to_datetime(row.created),
        "expires_at": convert_to_datetime(row.created + EXPIRY_SECONDS),
        "ended_at": convert_to_datetime(row.ended),
        "cancel_initiated_at": convert_to_datetime(row.canceled),
        "archived_at": None,
        "results_url": _build_results_url(request, row.id) if row.ended else None,
    }


def _build_results_url(request: Request, batch_id: str) -> str:
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
    return f"{scheme}://{request.url.netloc}/v1/messages/batches/{batch_id}/results"


def _parse_batch_requests(data: bytes) -> dict[str, bytes]:
    """Return the request body of each item by its `custom_id`. Raises `ApiError`."""
    items = decode_json(data, _CreateBatchBody).requests
    requests: dict[str, bytes] = {}
    for index, item in enumerate(items):
        if item.custom_id in requests:
            raise ApiError(f"requests.{index}.custom_id: `{item.custom_id}` is used twice")
        requests[item.custom_id] = bytes(item.params)
    return requests


def create_routes(storage: Storage, runner: BatchRunner) -> list[Route]:
    """Return the routes under `/messages/batches`."""

    async def create_batch(request: Request) -> Response:
        headers = index_headers(request.scope["headers"])
        requests = _parse_batch_requests(await read_body(request.state.metered_receive, headers, MAX_BATCH_BYTES))
        betas = headers.get(b"anthropic-beta", b"").decode("latin-1")
        shape = headers.get(b"thinkbind-shape", b"").decode("latin-1")
        batch = await storage.run_in_thread(storage.batches.add_batch, request.state.account, betas, shape, requests)
        runner.schedule_processing()
        return build_json_response(request, _serialize_batch(request, batch))

    async def list_batches(request: Request) -> Response:
        page = Page.from_request(request)
        page_batches = await storage.run_in_thread(storage.batches.list_page, request.state.account.id, *page)
        return build_json_response(
            request, page.build_list_body([_serialize_batch(request, batch) for batch in page_batches])
        )

    async def get_batch(request: Request) -> Response:
        batch = await storage.run_in_thread(
            storage.batches.get_batch, request.state.account.id, request.path_params["id"]
        )
        if not batch.row.ended:
            runner.schedule_processing()
        return build_json_response(request, _serialize_batch(request, batch))

    async def cancel_batch(request: Request) -> Response:
        batch = await storage.run_in_thread(
            storage.batches.cancel_batch, request.state.account.id, request.path_params["id"]
        )
        runner.schedule_processing()
        return build_json_response(request, _serialize_batch(request, batch))

    async def delete_batch(request: Request) -> Response:
        batch_id = request.path_params["id"]
        await storage.run_in_thread(storage.batches.delete_batch, request.state.account.id, batch_id)
        return build_json_response(
            request, {"id": batch_id, "message_batch_id": batch_id, "type": "message_batch_deleted"}
        )

    async def get_results(request: Request) -> Response:
        batch = await storage.run_in_thread(
            storage.batches.get_batch, request.state.account.id, request.path_params["id"]
        )
        if not batch.row.ended:
            raise ApiError(f"Batch {batch.row.id} has not ended yet")
        headers = {"request-id": request.state.request_id}
        return StreamingResponse(iter_result_lines(batch), headers=headers, media_type="application/x-jsonl")

    async def iter_result_lines(batch: Batch) -> AsyncIterator[bytes]:
        for start in range(0, batch.counts.total(), _RESULTS_PER_QUERY):
            rows = await storage.run_in_thread(storage.batches.list_results, batch.row.id, start, _RESULTS_PER_QUERY)
            yield msgspec.json.Encoder().encode_lines(
                {"custom_id": row.custom_id, "result": Raw(row.data) if row.data else {"type": row.outcome}}
                for row in rows
            )

    return [
        Route("/messages/batches", create_batch, methods=["POST"]),
        Route("/messages/batches", list_batches),
        Route("/messages/batches/{id}", get_batch),
        Route("/messages/batches/{id}", delete_batch, methods=["DELETE"]),
        Route("/messages/batches/{id}/cancel", cancel_batch, methods=["POST"]),
        Route("/messages/batches/{id}/results", get_results),
    ]

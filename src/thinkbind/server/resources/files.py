"""The Files API."""

from pathlib import PurePosixPath
from typing import Any

from sqlalchemy import Row
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError
from thinkbind.server.http import build_too_large_error
from thinkbind.server.resources.common import Page, build_json_response, convert_to_datetime
from thinkbind.server.resources.forms import FormPart, MultipartForm
from thinkbind.storage import Storage
from thinkbind.storage.database import SECONDS_PER_DAY, encode_cursor

MAX_FILE_BYTES = 500 * 2**20
_MAX_IDS = 100
_FORM_OVERHEAD_BYTES = 2**16
_LIFETIME_RANGE = range(3600, 90 * SECONDS_PER_DAY + 1)  # seconds


def _serialize_file(file: Row[Any]) -> Json:
    return {
        "id": file.id,
        "type": "file",
        "filename": file.filename,
        "mime_type": file.mime_type,
        "size_bytes": file.size,
        "created_at": convert_to_datetime(file.created),
        "expires_at": convert_to_datetime(file.expires),
        "downloadable": False,
    }


def _parse_lifetime(part: FormPart | None) -> int:
    """Return the value of the `expires_in_seconds` field, or 30 days if `part` is None."""
    if part is None:
        return 30 * SECONDS_PER_DAY
    part.content.seek(0)
    seconds = part.content.read(20)
    if not (seconds.isdigit() and int(seconds) in _LIFETIME_RANGE):
        raise ApiError(
            f"expires_in_seconds: Input should be a number from {_LIFETIME_RANGE[0]} to {_LIFETIME_RANGE[-1]}"
        )
    return int(seconds)


async def _read_form(request: Request, form: MultipartForm) -> None:
    """Write the body of `request` to `form`. Raises `ApiError` (413) if it exceeds the size limit."""
    content_length = int(request.headers.get("content-length", 0))
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if max(content_length, received_bytes) > MAX_FILE_BYTES + _FORM_OVERHEAD_BYTES:
            raise build_too_large_error(MAX_FILE_BYTES)
        form.write(chunk)


def build_routes(storage: Storage) -> list[Route]:
    """Return the routes that upload, list, retrieve, download and delete files."""

    async def upload_file(request: Request) -> Response:
        try:
            with MultipartForm(request.headers.get("content-type", "")) as form:
                await _read_form(request, form)
                if not (file := form.parts.get(b"file")):
                    raise ApiError("file: Field required")
                filename = PurePosixPath(file.filename).name or "unnamed"
                media_type = file.media_type or "application/octet-stream"
                lifetime_seconds = _parse_lifetime(form.parts.get(b"expires_in_seconds"))
                stored = await storage.run_in_thread(
                    storage.files.add_file,
                    request.state.account.id,
                    filename,
                    media_type,
                    file.content,
                    lifetime_seconds,
                )
        except ValueError:
            raise ApiError("The request body is not valid multipart/form-data") from None
        except OSError as error:
            raise ApiError(f"The server cannot hold the upload: {error.strerror}", 507) from None
        return build_json_response(request, _serialize_file(stored))

    async def list_files(request: Request) -> Response:
        page = Page.from_request(request)
        account_id = request.state.account.id
        query = request.query_params
        if ids := list(dict.fromkeys(query.getlist("ids[]") + query.getlist("ids"))):
            if len(ids) > _MAX_IDS or "page" in query or "limit" in query:
                raise ApiError(f"ids: give at most {_MAX_IDS}, and neither `page` nor `limit`")
            page = Page(_MAX_IDS, None, None)
            rows = list((await storage.run_in_thread(storage.files.find_files, account_id, ids)).values())
        else:  # an upload belongs to no scope
            rows = (
                [] if "scope_id" in query else await storage.run_in_thread(storage.files.list_page, account_id, *page)
            )
        next_page = encode_cursor(rows[page.limit - 1]) if len(rows) > page.limit and not page.before else None
        return build_json_response(
            request, {**page.build_list_body([_serialize_file(file) for file in rows]), "next_page": next_page}
        )

    async def retrieve_file(request: Request) -> Response:
        file = await storage.run_in_thread(storage.files.get_file, request.state.account.id, request.path_params["id"])
        return build_json_response(request, _serialize_file(file))

    async def download_file(request: Request) -> Response:
        await retrieve_file(request)
        raise ApiError("Uploaded files cannot be downloaded; only files that a tool created can")

    async def delete_file(request: Request) -> Response:
        await storage.run_in_thread(storage.files.delete_file, request.state.account.id, request.path_params["id"])
        return build_json_response(request, {"id": request.path_params["id"], "type": "file_deleted"})

    return [
        Route("/files", upload_file, methods=["POST"]),
        Route("/files", list_files),
        Route("/files/{id}", retrieve_file),
        Route("/files/{id}", delete_file, methods=["DELETE"]),
        Route("/files/{id}/content", download_file),
    ]

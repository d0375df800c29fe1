"""Helpers that the resource routes share: JSON responses, timestamps and pagination."""

from datetime import datetime, timezone
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError

_MAX_PAGE_SIZE = 1000


def build_json_response(request: Request, document: Json) -> Response:
    """Return a 200 response with `document` as its JSON body and the id of `request` as a header."""
    headers = {"request-id": request.state.request_id}
    return Response(msgspec.json.encode(document), headers=headers, media_type="application/json")


def convert_to_datetime(seconds: float | None) -> datetime | None:
    """Return the UTC datetime of a Unix timestamp, or None for None."""
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)


class Page(NamedTuple):
    """The pagination parameters of a list request."""

    limit: int
    after: str | None
    before: str | None

    @classmethod
    def from_request(cls, request: Request) -> "Page":
        """Parse the query of `request`. Raises `ApiError` if `limit` is invalid."""
        query = request.query_params
        limit = query.get("limit", "20")
        if not (limit.isdecimal() and len(limit) < 5 and 1 <= int(limit) <= _MAX_PAGE_SIZE):
            raise ApiError(f"limit: Input should be a number from 1 to {_MAX_PAGE_SIZE}")
        return cls(int(limit), query.get("after_id") or query.get("page"), query.get("before_id"))

    def build_list_body(self, entries: list[Json]) -> Json:
        """Return the list response for `entries`.

        `entries` starts nearest to the cursor, and has more than `limit` elements if there is another page.
        """
        data = entries[: self.limit][:: -1 if self.before else 1]
        has_more = len(entries) > self.limit
        first_id = data[0]["id"] if data else None
        last_id = data[-1]["id"] if data else None
        next_page = last_id if has_more else None
        return {"data": data, "has_more": has_more, "first_id": first_id, "last_id": last_id, "next_page": next_page}

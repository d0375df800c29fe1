"""The lines that the Python SDK writes with `ANTHROPIC_LOG=debug`. They hold requests, but no response bodies."""

import re

from thinkbind.captures.records import HttpRecord, JsonRecord, get_dict
from thinkbind.protocol.body import Json

REQUEST_MARKER = re.compile(r"Request\soptions:")
_RESPONSE_LINE = re.compile(r'HTTP Response: \w+ (\S+) "(\d{3})|Encountered \S*Exception$')
_REQUEST_ID = re.compile(r"'request-id'[:,] '([\w-]+)'")


class SdkDebugLog:
    """Joins each request with the status line that follows it, unless concurrent requests make that ambiguous."""

    def __init__(self) -> None:
        self._pending: HttpRecord | None = None
        self._in_flight_count = 0

    def add_request(self, options: Json, line: JsonRecord) -> list[HttpRecord]:
        """Add the request with these `options`, and return the records that are complete."""
        body = options.get("json_data")
        if isinstance(body, dict):
            body = body | get_dict(options.get("extra_json"))
        record = HttpRecord(
            line.line,
            body,
            url=options["url"],
            headers=options.get("headers"),
            method=options.get("method"),
            timestamp=line.timestamp,
        )
        self._in_flight_count += 1
        if self._in_flight_count > 1:
            return [*self.pop_records(), record]
        self._pending = record
        return []

    def read_line(self, text: str) -> list[HttpRecord]:
        """Process a line that has no request, and return the record that it completes, if there is one."""
        if not (self._in_flight_count and (match := _RESPONSE_LINE.search(text.rstrip()))):
            return []
        self._in_flight_count -= 1
        if self._pending and match[1]:
            request_id = _REQUEST_ID.search(text)
            self._pending = self._pending._replace(
                url=match[1], status=match[2], request_id=request_id and request_id[1]
            )
        return self.pop_records()

    def pop_records(self) -> list[HttpRecord]:
        """Remove and return the request that awaits its status line, if there is one."""
        records = [self._pending] if self._pending else []
        self._pending = None
        return records

"""Parses the multipart form of an upload.

Starlette's parser decodes a part without a filename as text, but the SDK sends binary content that way.
"""

from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from python_multipart.multipart import MultipartParser, parse_options_header

_MAX_PARTS = 16
_IN_MEMORY_BYTES = 2**20


class FormPart(NamedTuple):
    """One field of a form. `content` is spooled to a temporary file if it is large."""

    filename: str
    media_type: str
    content: IO[bytes]


class MultipartForm(ExitStack):
    """An incremental multipart/form-data parser. Call `write` with each chunk of the body, then read `parts`.

    Raises `ValueError` for a malformed form. Closing it deletes the content of the parts.
    """

    def __init__(self, content_type: str) -> None:
        super().__init__()
        self.parts: dict[bytes, FormPart] = {}  # empty until the closing boundary, so a truncated form stores nothing
        self._started_parts: list[tuple[bytes, FormPart]] = []
        self._headers: dict[bytes, bytes] = {}
        self._header_name = bytearray()
        self._header_value = bytearray()
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise ValueError("the content type has no boundary parameter")
        self.write = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_data,
                "on_end": lambda: self.parts.update(self._started_parts),
            },
        ).write

    def _end_header(self) -> None:
        self._headers[bytes(self._header_name.lower())] = bytes(self._header_value)
        self._header_name = bytearray()
        self._header_value = bytearray()

    def _begin_part(self) -> None:
        if len(self._started_parts) == _MAX_PARTS:
            raise ValueError(f"the form has more than {_MAX_PARTS} parts")
        headers, self._headers = self._headers, {}
        options = parse_options_header(headers.get(b"content-disposition"))[1]
        content = self.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES))  # noqa: SIM115
        part = FormPart(options.get(b"filename", b"").decode(), headers.get(b"content-type", b"").decode(), content)
        self._started_parts.append((options.get(b"name", b""), part))

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self._started_parts[-1][1].content.write(data[start:end])

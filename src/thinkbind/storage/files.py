"""Uploaded files. They are stored in chunks, so an upload does not have to fit in memory."""

import os
import time
from typing import IO, Any

import sqlalchemy as sql
from sqlalchemy import Row

from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.storage.database import Database, build_owner_filter, replace_nul
from thinkbind.storage.schema import file_chunks as chunks
from thinkbind.storage.schema import files

_CHUNK_BYTES = 2**20


def _build_not_found_error(file_id: str) -> ApiError:
    return ApiError(f"File not found: {file_id}", 404)


class FileStore:
    """The database operations on uploaded files. All methods block."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_file(
        self, account_id: str, filename: str, mime_type: str, content: IO[bytes], lifetime_seconds: int
    ) -> Row[Any]:
        """Store `content` as a new file that expires in `lifetime_seconds`, and return its row."""
        now = time.time()
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        values = {
            "id": generate_id("file"),
            "account": account_id,
            "size": size,
            "created": now,
            "expires": now + lifetime_seconds,
        }
        insert = sql.insert(files).values(**values, filename=replace_nul(filename), mime_type=replace_nul(mime_type))
        with self._database.begin_transaction() as connection:
            row = connection.execute(insert.returning(files)).one()
            self._database.reserve_bytes(connection, size)
            for position, data in enumerate(iter(lambda: content.read(_CHUNK_BYTES), b"")):
                connection.execute(sql.insert(chunks), {"owner": row.id, "position": position, "data": data})
        return row

    def find_files(self, account_id: str, file_ids: list[str]) -> dict[str, Row[Any]]:
        """Return the rows of the account's files among `file_ids`, by id. Unknown ids are omitted."""
        query = sql.select(files).where(
            build_owner_filter(files, account_id), files.c.id.in_(map(replace_nul, file_ids))
        )
        with self._database.begin_transaction(writing=False) as connection:
            return {row.id: row for row in connection.execute(query)}

    def get_file(self, account_id: str, file_id: str) -> Row[Any]:
        """Return the row of the account's file `file_id`. Raises `ApiError` with status 404 if there is none."""
        if row := self.find_files(account_id, [file_id]).get(file_id):
            return row
        raise _build_not_found_error(file_id)

    def read_file(self, account_id: str, file_id: str) -> tuple[str, bytes]:
        """Return the media type and the content of the account's file `file_id`."""
        query = sql.select(chunks.c.data).where(chunks.c.owner == file_id).order_by(chunks.c.position)
        mime_type = self.get_file(account_id, file_id).mime_type
        with self._database.begin_transaction(writing=False) as connection:
            return mime_type, b"".join(connection.scalars(query))

    def list_page(self, account_id: str, limit: int, after: str | None, before: str | None) -> list[Row[Any]]:
        """Return up to `limit + 1` of the account's files, in the order of `Database.list_page`."""
        return self._database.list_page(files, account_id, limit, after, before)

    def delete_file(self, account_id: str, file_id: str) -> None:
        """Delete the account's file `file_id`. Raises `ApiError` with status 404 if there is none."""
        with self._database.begin_transaction() as connection:
            if not self._database.delete_rows(connection, files, build_owner_filter(files, account_id, file_id)):
                raise _build_not_found_error(file_id)

"""Converts a Parquet table to JSON Lines, so that row N is read as line N. pyarrow is an optional dependency."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec

from thinkbind.captures.records import UnreadableRecordError

_BATCH_ROW_COUNT = 64  # one row may hold megabytes
_BUFFER_BYTES = 2**20
_encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines


def iter_json_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the rows of the seekable Parquet `file` as chunks of JSON Lines. Raises `UnreadableRecordError`."""
    try:
        import pyarrow  # type: ignore[import-untyped]
        from pyarrow import parquet
    except ImportError:
        raise UnreadableRecordError("reading Parquet needs `pip install 'thinkbind[parquet]'`") from None
    try:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for batch in table.iter_batches(_BATCH_ROW_COUNT, use_threads=False):
            columns = [_convert_column(column, pyarrow) for column in batch.columns]
            names = batch.schema.names
            yield _encode_lines(dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    except (pyarrow.ArrowException, OSError, ValueError, TypeError, OverflowError):
        raise UnreadableRecordError("the Parquet file is damaged, encrypted or has an unsupported type") from None


def _convert_column(column: Any, pyarrow: Any) -> list[Any]:
    """Return the values of `column`. A timestamp becomes UTC in microseconds, and binary UTF-8 becomes text."""
    if pyarrow.types.is_timestamp(column.type):
        column = column.cast(pyarrow.timestamp("us"), safe=False)
    return [
        value.decode(errors="replace")
        if isinstance(value, bytes) and value.startswith((b"{", b"[", b"event:"))
        else value
        for value in column.to_pylist(maps_as_pydicts="lossy")
    ]

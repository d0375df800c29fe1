"""Amazon Bedrock's model invocation logs."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from thinkbind.captures import remote
from thinkbind.captures.bodies import parse_json
from thinkbind.captures.chunks import CHUNK_BYTES
from thinkbind.captures.messages.building import build_error, is_claude_call
from thinkbind.captures.records import HttpRecord, Location, UnreadableRecordError, get_field, join_chunks
from thinkbind.protocol.body import Json


def can_decode(value: Json) -> bool:
    """Return whether `value` is an invocation log record."""
    return value.get("schemaType") == "ModelInvocationLog" or ("modelId" in value and "operation" in value)


def decode_records(value: Json, location: Location) -> Iterator[HttpRecord]:
    """Yield the exchange in `value`, with the bodies that are stored in separate files."""
    model = value["modelId"]
    operation = str(value.get("operation"))
    if not is_claude_call(model) or not operation.startswith(("Invoke", "Converse")):
        return
    request = _load_body(value.get("input"), "input", location)
    if request is None and value.get("errorCode"):
        return
    if request is None:
        raise UnreadableRecordError("the record has no request body; enable text data delivery", is_traffic=True)
    response = _load_body(value.get("output"), "output", location) or build_error(value.get("errorCode"))
    url = f"/model/{quote(model, safe='')}/{'converse' if operation.startswith('Converse') else 'invoke'}"
    yield HttpRecord(location.line, request, response, url=url)


def _load_body(section: Any, name: str, location: Location) -> Any:
    """Return the body of the record's `input` or `output`: inline, from a local copy of the bucket, or from S3."""
    field = f"{name}BodyS3Path"
    body = get_field(section, f"{name}BodyJson")
    if body is not None or not (url := get_field(section, field)):
        return body
    if not url.startswith("s3://"):  # a log must not direct the reader to other hosts or local files
        raise UnreadableRecordError(f"`{field}` is not an s3:// URL", is_traffic=True)
    copy_path = Path(location.source).parent / "data" / PurePosixPath(url).name
    try:
        with copy_path.open("rb") if copy_path.is_file() else remote.open_url(url) as file:
            return parse_json(bytes(join_chunks(iter(lambda: file.read(CHUNK_BYTES), b""))))
    except OSError as error:
        raise UnreadableRecordError(f"`{field}`: cannot read the file: {error.strerror}", is_traffic=True) from None
    except UnreadableRecordError as error:
        raise UnreadableRecordError(f"`{field}`: {error.message}", is_traffic=True) from None

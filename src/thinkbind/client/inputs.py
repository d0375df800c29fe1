"""Validates the user's input and copies it as plain JSON.

Validation comes first because a stored value is sent with every later request. Each `name` parameter labels the
value in the `ThinkbindError` that invalid input raises.
"""

import base64
import contextlib
import json
import mimetypes
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import msgspec

from thinkbind.errors import ThinkbindError
from thinkbind.journal.events import Event, QueueEvent, StartEvent, UpdateEvent
from thinkbind.protocol import shapes
from thinkbind.protocol.body import MAX_NESTING, THINKING_TYPES, Json, check_nesting
from thinkbind.protocol.errors import ApiError
from thinkbind.rewrite.directives import ActiveDirectives, is_reminder, remove_cache_control
from thinkbind.rewrite.messages import build_text_block, find_compaction_block

Content: TypeAlias = str | Iterable[Any]  # text, or blocks: mappings, the SDK's objects and strings

MAX_ATTACHMENT_BYTES = 32 * 2**20
_IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def copy_as_json(value: Any, name: str) -> Any:
    """Return a deep copy of `value` as plain JSON, so that mutating the original later cannot edit the history."""
    try:
        text = json.dumps(value, default=_convert_to_json, ensure_ascii=False, allow_nan=False)
        copied = msgspec.json.decode(text.encode(errors="replace"))
        check_nesting(copied)
    except RecursionError:
        raise ThinkbindError(f"{name}: nested more than {MAX_NESTING} levels deep") from None
    except (TypeError, ValueError) as error:
        raise ThinkbindError(f"{name}: {error}") from None
    return copied


def _convert_to_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterator):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


class ReadOnlyDict(dict[str, Any]):
    """A dict that rejects mutation, and can still be printed, compared and serialized. Its copies are plain dicts."""

    def _reject_mutation(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a conversation's history is read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def make_read_only(value: Any) -> Any:
    """Return a deep copy of the JSON `value` with read-only dicts, and tuples instead of lists."""
    if isinstance(value, dict):
        return ReadOnlyDict({name: make_read_only(member) for name, member in value.items()})
    return tuple(map(make_read_only, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _translate_api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ThinkbindError(error.message) from None


def validate_text(text: str, name: str) -> str:
    """Return `text`, which must be a string that is not blank."""
    if not isinstance(text, str) or not text.strip():
        raise ThinkbindError(f"{name} must be a string that is not blank")
    return str(copy_as_json(text, name))


def validate_count(number: int, name: str) -> int:
    """Return `number`, which must be an integer of 0 or more."""
    if not isinstance(number, int) or number < 0:
        raise ThinkbindError(f"{name} must be an integer of 0 or more, not {number!r}")
    return number


def parse_blocks(content: Content, name: str) -> list[Json]:
    """Return `content` as a list of blocks. A string becomes a text block."""
    parts = copy_as_json(content, name)
    blocks = []
    for index, part in enumerate(parts if isinstance(parts, list) else [parts]):
        block = build_text_block(validate_text(part, name)) if isinstance(part, str) else part
        with _translate_api_errors():
            shapes.require_fields(block, {"type": str}, f"{name}.{index}")
        blocks.append(block)
    return blocks


def parse_reply(message: Any) -> Json:
    """Return the SDK's `message` as JSON. It is validated because a malformed reply would corrupt the journal."""
    reply: Json = copy_as_json(message, "the reply")
    with _translate_api_errors():
        shapes.require_fields(reply, {"content": list}, "the reply")
        for index, block in enumerate(reply["content"]):
            shapes.require_fields(block, {"type": str}, path := f"the reply.content.{index}")
            if block["type"] == "tool_use":
                shapes.require_fields(block, {"id": str, "name": str, "input": dict}, path)
    return reply


def parse_user_blocks(content: Content, name: str) -> list[Json]:
    """Return `content` as the blocks of a user message. Assistant-only blocks and URL sources are rejected."""
    blocks = parse_blocks(content, name)
    with _translate_api_errors():
        shapes.check_message({"role": "user", "content": blocks}, blocks, name)
    for block in blocks:
        if block["type"] in (*THINKING_TYPES, "tool_use", "compaction"):
            raise ThinkbindError(f"{name}: only a reply may hold a `{block['type']}` block")
        if _has_url_source(block):
            raise ThinkbindError(f"{name}: the bytes behind a URL can change; send the bytes or a file id")
    return blocks


def _has_url_source(block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    source = block.get("source")
    content = block.get("content")
    if isinstance(source, dict):
        return source.get("type") == "url" or _has_url_source(source)
    return isinstance(content, list) and any(map(_has_url_source, content))


def parse_tool_definition(tool: Any, name: str) -> Json:
    """Return the JSON definition of `tool`, which is a mapping or one of the SDK's tool objects."""
    definition: Json = copy_as_json(tool, name)
    with _translate_api_errors():
        shapes.require_fields(definition, {}, name)
        if definition.get("defer_loading"):
            definition = remove_cache_control(definition)  # the API refuses the two together
        shapes.check_tool(definition, name)
    return definition


def read_attachment(file: str | os.PathLike[str]) -> Json:
    """Return an image or document block with the current content of `file`."""
    path = Path(file)
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_ATTACHMENT_BYTES + 1)
    except OSError as error:
        raise ThinkbindError(f"{path}: {error.strerror}") from None
    if not 0 < len(data) <= MAX_ATTACHMENT_BYTES:
        raise ThinkbindError(f"{path}: an attachment's size must be from 1 byte to {MAX_ATTACHMENT_BYTES >> 20} MB")
    media_type = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path.name)[0]
    if media_type in (*_IMAGE_MEDIA_TYPES, "application/pdf"):
        source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
    else:
        try:
            source = {"type": "text", "media_type": "text/plain", "data": data.decode("utf-8-sig")}
        except UnicodeDecodeError:
            raise ThinkbindError(f"{path}: attach a PNG, JPEG, GIF or WebP image, a PDF, or UTF-8 text") from None
    if media_type in _IMAGE_MEDIA_TYPES:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": copy_as_json(path.name, "file")}


def build_initial_events(
    model: str, system: Content | None, tools: Iterable[Any], messages: Iterable[Any]
) -> list[Event]:
    """Return the first events of a journal. The directives in the imported `messages` stay in effect."""
    prompt = parse_blocks(system, "system") if system else []
    declared = [parse_tool_definition(tool, f"tools.{index}") for index, tool in enumerate(tools)]
    history = [_parse_message(message, f"messages.{index}") for index, message in enumerate(messages)]
    del history[: max((index for index, message in enumerate(history) if find_compaction_block(message)), default=0)]
    if history and history[0]["role"] == "system" and history[0]["content"]:
        raise ThinkbindError("messages.0: give the first system prompt as `system`")
    active = ActiveDirectives(declared, history)
    reminders: list[str] = []
    while history and history[-1]["role"] == "system":  # no user message may follow it, so it is restated later
        if is_reminder(last_message := history.pop()):
            reminders[:0] = [block["text"] for block in last_message["content"]]
    start = StartEvent(validate_text(model, "model"), prompt, declared, history)
    changes = {tool["name"]: None for tool in declared if "name" in tool} | active.tools
    update = UpdateEvent(effort=active.effort, instructions=active.instructions, tools=changes)
    return [start, update, QueueEvent(reminders=reminders)] if history else [start]


def _parse_message(value: Any, name: str) -> Json:
    message = copy_as_json(value, name)
    with _translate_api_errors():
        shapes.require_fields(message, {"role": str}, name)
        content = parse_blocks(message.get("content") or [], f"{name}.content")
        if is_reminder(message):
            content = list(map(remove_cache_control, content))  # the API refuses it there
        shapes.check_message(message | {"content": content}, content, name)
    if not content and message["role"] != "system":
        raise ThinkbindError(f"{name}: the message is empty")
    extra_fields = {field: message[field] for field in ("clear_at", "output_config") if message.get(field)}
    return {"role": message["role"], "content": content, **extra_fields}

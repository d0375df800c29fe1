"""Builds JSON-compatible data from the events of PyYAML's C parser.

PyYAML's own loader has no limit on recursion or alias expansion, fails on the tags of other languages, and converts
scalars such as `yes` or `2026-01-01` in a tool input to values that were never sent.
"""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from thinkbind.captures.records import MAX_RECORD_BYTES, TOO_LARGE_MESSAGE, UnreadableRecordError
from thinkbind.protocol.body import Json

_MAX_DEPTH = 200
_MAX_ALIASED_BYTES = 64 * 2**20
_VALUE_BYTES = 64  # added to the size of every value, so that empty values also count towards the limits
_LITERALS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(\.[0-9]+(?:[eE][-+]?[0-9]+)?|e[-+][0-9]+)?")


class _OpenCollection(NamedTuple):
    event: Any
    items: list[Any]  # for a mapping, keys and values alternate
    size_before: int


class YamlItem(NamedTuple):
    """A document, or an item of a list that is the value of a top-level key."""

    key: Any  # that top-level key; None for a document
    line: int
    value: Any


def iter_items(data: bytes) -> Iterator[YamlItem]:
    """Yield each item of a top-level list, and each document after its items. Raises `UnreadableRecordError`."""
    try:
        yield from _build_items(yaml.parse(data, yaml.CSafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise UnreadableRecordError(f"not valid YAML: {error.problem}", line) from None
    except (yaml.YAMLError, ValueError):
        raise UnreadableRecordError("not valid YAML: it holds bytes that are not UTF-8 text, or bad base64") from None


def _build_items(events: Iterator[Any]) -> Iterator[YamlItem]:
    open_collections: list[_OpenCollection] = []
    anchors: dict[str, tuple[Any, int]] = {}
    size = aliased_bytes = 0
    for event in events:
        line = event.start_mark.line + 1
        size_before = size
        if size > MAX_RECORD_BYTES:
            raise UnreadableRecordError(TOO_LARGE_MESSAGE, line)
        if isinstance(event, yaml.ScalarEvent):
            value = _parse_scalar(event)
            size = size + _VALUE_BYTES + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_OpenCollection(event, [], size))
            if len(open_collections) > _MAX_DEPTH:
                raise UnreadableRecordError(f"YAML is nested more than {_MAX_DEPTH} levels deep", line)
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            event, value, size_before = open_collections.pop()
            size += _VALUE_BYTES
            if isinstance(event, yaml.MappingStartEvent):
                value = _build_mapping(value, line)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise UnreadableRecordError("not valid YAML: an alias has no finished anchor", line)
            value, size_bytes = anchors[event.anchor]
            size += size_bytes
            if (aliased_bytes := aliased_bytes + size_bytes) > _MAX_ALIASED_BYTES:
                raise UnreadableRecordError(f"YAML aliases expand to more than {_MAX_ALIASED_BYTES >> 20} MB", line)
        else:
            continue
        if event.anchor:
            anchors[event.anchor] = value, size - size_before
        if not open_collections:
            yield YamlItem(None, event.start_mark.line + 1, value)
        elif len(open_collections) == 2 and open_collections[0].items:
            yield YamlItem(open_collections[0].items[-1], event.start_mark.line + 1, value)
        if open_collections:
            open_collections[-1].items.append(value)


def _build_mapping(items: list[Any], line: int) -> Json:
    """Return a dict for the alternating keys and values in `items`."""
    keys = items[::2]
    if any(isinstance(key, list | dict) for key in keys):
        raise UnreadableRecordError("a YAML key is not text", line)
    return dict(zip(map(str, keys), items[1::2], strict=True))


def _parse_scalar(event: Any) -> Any:
    """Return the value of a scalar. Only JSON numbers, `_LITERALS` and binary tags are converted from text."""
    text = event.value
    if event.tag and event.tag.endswith("binary"):
        return b64decode(text)
    if event.style or event.tag:
        return text
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[1] else int(text)
    return _LITERALS.get(text, text)

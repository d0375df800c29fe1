"""The whole messages around an edit, as masked text of bounded length."""

import json
from itertools import zip_longest
from os.path import commonprefix
from typing import Any

from thinkbind.analysis.records import SpanPair
from thinkbind.analysis.report import MessagePair
from thinkbind.analysis.text_store import TextReader
from thinkbind.binding import canonical
from thinkbind.credentials import MASK, get_environment_secrets, is_credential_member, mask_credentials, mask_text_pair
from thinkbind.protocol.body import THINKING_TYPES

_MAX_LENGTH = 6000
_INDENT = "  "


def quote_messages(text_reader: TextReader, spans: SpanPair) -> MessagePair:
    """Return the two messages, system prompts or tool lists at `spans`. A long one is cut around the difference."""
    stored_texts = (span and text_reader.read_bytes(span) for span in spans)
    before, after = (
        _remove_opaque_data(canonical.decode_canonical_json(text)) if text else None for text in stored_texts
    )
    values = _mask_pair(before, after, get_environment_secrets())
    texts = ["" if value is None else "\n".join(_format_lines(value)) for value in values]
    start = 0
    if max(map(len, texts)) > _MAX_LENGTH:
        start = max(0, len(commonprefix(texts)) - _MAX_LENGTH // 2)  # noqa: RUF071 (these are not paths)
    end = start + _MAX_LENGTH
    return MessagePair(*("…" * bool(start) + text[start:end] + "…" * (len(text) > end) for text in texts))


def _remove_opaque_data(value: Any) -> Any:
    """Return `value` without reasoning, signatures, base64 data and cache breakpoints."""
    if isinstance(value, list):
        return [_remove_opaque_data(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") in (*THINKING_TYPES, "base64"):
        return {"type": value["type"]}
    return {key: _remove_opaque_data(item) for key, item in value.items() if key not in ("signature", "cache_control")}


def _mask_pair(before: Any, after: Any, literals: tuple[str, ...]) -> tuple[Any, Any]:
    """Mask two JSON values member by member, so that a credential that one of them truncates is masked in both."""
    if isinstance(before, str) and isinstance(after, str):
        return mask_text_pair(before, after, literals)[:2]
    if isinstance(before, list) and isinstance(after, list):
        pairs = [_mask_pair(old, new, literals) for old, new in zip_longest(before, after)]
        return [old for old, _ in pairs[: len(before)]], [new for _, new in pairs[: len(after)]]
    if isinstance(before, dict) and isinstance(after, dict):
        members = {
            key: (MASK, MASK)
            if is_credential_member(before, key) or is_credential_member(after, key)
            else _mask_pair(before.get(key), after.get(key), literals)
            for key in before | after
        }
        return (
            {mask_credentials(key, literals): members[key][0] for key in before},
            {mask_credentials(key, literals): members[key][1] for key in after},
        )
    if isinstance(before, str | list) and isinstance(after, str | list):  # a string stands for one text block
        return _mask_pair(canonical.convert_to_blocks(before), canonical.convert_to_blocks(after), literals)
    return mask_credentials(before, literals), mask_credentials(after, literals)


def _format_lines(value: Any) -> list[str]:
    """Return `value` as indented lines in the style of YAML, which keeps the line breaks of a prompt."""
    lines = []
    if value and isinstance(value, dict):
        for key, item in value.items():
            nested = _format_lines(item)
            is_inline = len(nested) == 1 and not (item and isinstance(item, dict | list))
            lines += [f"{key}: {nested[0]}"] if is_inline else [f"{key}:", *(_INDENT + line for line in nested)]
    elif value and isinstance(value, list):
        for first, *rest in map(_format_lines, value):
            lines += [f"- {first}", *(_INDENT + line for line in rest)]
    else:
        lines = value.split("\n") if isinstance(value, str) else [json.dumps(value)]
    return lines

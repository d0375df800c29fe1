"""Short before-and-after excerpts of two values, with the pattern of the change where it is plain."""

import json
import re
from typing import Any, NamedTuple

from thinkbind.credentials import MASK, is_credential_member, mask_credentials, mask_text_pair

_MAX_LENGTH = 72
_CONTEXT_LENGTH = 28  # characters shown before the first difference
_CREDENTIAL_CHANGED = "a credential that changes; its value is masked"
_TIMESTAMP = re.compile(r"\d{1,2}:\d{2}|\d{4}-\d{2}-\d{2}|\b1\d{9}")
_NUMBER = re.compile(r"\d+")


class Excerpt(NamedTuple):
    """The part of a block that changed."""

    field: str = ""  # the path from the block to the value that differs, with a leading dot
    before: str | None = None
    after: str | None = None
    pattern: str | None = None


def quote_value(value: Any) -> str:
    """Return one line with the first `_MAX_LENGTH` characters of `value`, with credentials masked."""
    value = mask_credentials(_unwrap_text_block(value))
    return _quote_text(_to_text(value), 0, isinstance(value, str))


def quote_values(before: Any, after: Any) -> Excerpt:
    """Return an excerpt with the start of each of two unrelated values. Either may be None."""
    return Excerpt("", *(None if value is None else quote_value(value) for value in (before, after)))


def build_excerpt(before: Any, after: Any) -> Excerpt:
    """Return the excerpt at the first, innermost difference between two JSON values.

    Credentials are masked before the difference is located, so neither an edge nor the offset reveals part of one.
    """
    field = ""
    while difference := _find_differing_member(before, after):
        key = difference[0][1:]
        is_credential = isinstance(before, dict) and any(is_credential_member(side, key) for side in (before, after))
        step, before, after = difference
        field += step and f".{mask_credentials(key)}"
        if is_credential:
            masks = (None if value is None else MASK for value in (before, after))
            return quote_values(*masks)._replace(field=field, pattern=_CREDENTIAL_CHANGED)
    if before is None or after is None:
        return quote_values(before, after)._replace(field=field)
    are_strings = isinstance(before, str) and isinstance(after, str)
    before, after = _unwrap_text_block(before), _unwrap_text_block(after)
    texts = [value if isinstance(value, str) else _to_text(mask_credentials(value)) for value in (before, after)]
    old_text, new_text, index = mask_text_pair(texts[0], texts[1])
    start = index - _CONTEXT_LENGTH if index > _MAX_LENGTH - _CONTEXT_LENGTH else 0
    if old_text == new_text and _to_text(before) != _to_text(after):
        pattern: str | None = _CREDENTIAL_CHANGED
    else:
        pattern = _describe_change(old_text, new_text, index) if are_strings else None
    old_quote = _quote_text(old_text, start, isinstance(before, str))
    return Excerpt(field, old_quote, _quote_text(new_text, start, isinstance(after, str)), pattern)


def _unwrap_text_block(value: Any) -> Any:
    return value.get("text") if isinstance(value, dict) and value.get("type") == "text" else value


def _quote_text(text: str, start: int, is_string: bool) -> str:
    """Return at most `_MAX_LENGTH` characters of `text` from `start` on, as a JSON string if `is_string`."""
    part = ("…" if start else "") + text[start : start + _MAX_LENGTH] + ("…" if len(text) > start + _MAX_LENGTH else "")
    return json.dumps(part, ensure_ascii=False) if is_string else part


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _find_differing_member(before: Any, after: Any) -> tuple[str, Any, Any] | None:
    """Return the path step and both values of the first member that differs, if the two have the same structure."""
    if isinstance(before, dict) and isinstance(after, dict) and before.get("type") == after.get("type"):
        for key in sorted(before.keys() | after.keys()):
            if _to_text([before.get(key)]) != _to_text([after.get(key)]):
                # A text block may have been sent as a plain string, which has no `text` member.
                is_block_text = key == "text" and before.get("type") == "text"
                return "" if is_block_text else f".{key}", before.get(key), after.get(key)
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            if _to_text([old]) != _to_text([new]):
                return "" if len(before) == 1 and isinstance(old, dict) else f".{index}", old, new
    return None


def _describe_change(old: str, new: str, common_length: int) -> str | None:
    if old.split() == new.split():
        return "only whitespace differs"
    if _NUMBER.sub("0", old) == _NUMBER.sub("0", new):
        nearby = old[max(0, common_length - 16) : common_length + 8]
        return "a timestamp that changes" if _TIMESTAMP.search(nearby) else "a number that changes"
    if common_length == len(old):
        return "a text that grows"
    is_truncated = common_length >= 8 and len(old) - common_length > 3 * (len(new) - common_length)
    return "a text that is cut short" if is_truncated else None

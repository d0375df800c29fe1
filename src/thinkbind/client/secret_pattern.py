"""Builds the regular expression that matches a secret, both as plain text and in its common encodings."""

import base64
import re
from html.entities import codepoint2name
from itertools import groupby

# Each level of nested JSON doubles the backslashes. The bound allows 8 levels, and keeps the search linear.
_BACKSLASHES = r"\\{1,256}"
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ENTITY_NAMES = codepoint2name | {ord("'"): "apos"}
_BASE64_DIGIT = "[A-Za-z0-9+/_-]"
_BASE64_VARIANTS = {"+": "[+-]", "/": rf"(?:_|(?:{_BACKSLASHES})?/)"}
_LINE_BREAK = rf"(?:\r?\n|(?:{_BACKSLASHES}r)?{_BACKSLASHES}n)?"


def compile_secret_pattern(secret: str) -> re.Pattern[str]:
    """Return the pattern for `secret` as text, with any of its characters escaped, in base64 or in hexadecimal."""
    escaped = "".join(_build_run_pattern(character, len(list(run))) for character, run in groupby(secret))
    data = secret.encode()
    # The whole base64 word is matched, because the digits at the secret's edges hold some of its bits.
    digits = "|".join(_build_base64_pattern(data, offset) for offset in range(3))
    base64_word = f"(?<!{_BASE64_DIGIT}){_BASE64_DIGIT}*?(?:{digits}){_BASE64_DIGIT}*=*"
    return re.compile(f"{escaped}|(?i:{data.hex()})|{base64_word}")


def _build_run_pattern(character: str, count: int) -> str:
    """Return the pattern for `count` repetitions of `character`."""
    escapes = "|".join(_list_escapes(character))
    if character == "\\":  # one quantifier for the run, since a quantifier for each would backtrack exponentially
        return rf"(?:(?:{escapes}){{{count}}}|\\{{{count},{256 * count}}})"
    return f"(?:{escapes}|{re.escape(character)})" * count


def _list_escapes(character: str) -> list[str]:
    """Return the patterns for `character` escaped for JSON, Python, a URL or HTML, once or repeatedly."""
    code_point = ord(character)
    utf8_bytes = character.encode()
    utf16_units = character.encode("utf-16-be").hex(" ", 2).split()
    entity = f"(?i:#0*{code_point}|#x0*{code_point:x})"
    if code_point in _ENTITY_NAMES:
        entity += f"|{_ENTITY_NAMES[code_point]}"
    escapes = [
        "".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in utf16_units),
        "".join(f"%(?:25)*(?i:{byte:02x})" for byte in utf8_bytes),
        f"&(?:amp;)*(?:{entity});",
    ]
    if not (character.isascii() and character.isalnum()):
        escapes.append("".join(f"{_BACKSLASHES}x(?i:{byte:02x})" for byte in utf8_bytes))
        escapes.append(f"{_BACKSLASHES}(?i:x{code_point:02x}|U{code_point:08x})")
        if character != "\\":
            escapes.append(_BACKSLASHES + re.escape(_SHORT_ESCAPES.get(character, character)))
    return [*escapes, r"\+"] if character == " " else escapes


def _build_base64_pattern(data: bytes, offset: int) -> str:
    """Return the pattern for the base64 digits that depend only on `data`, when `offset` bytes precede it."""
    encoded = base64.b64encode(bytes(offset) + data).decode()
    digits = encoded[(8 * offset + 5) // 6 : 8 * (offset + len(data)) // 6]
    return _LINE_BREAK.join(_BASE64_VARIANTS.get(digit, digit) for digit in digits)

"""Escapes text so that the model server does not tokenize it as the chat template's special tokens.

A model server renders the conversation into one string and tokenizes that. Unescaped, `<think>` or `<|im_start|>` in
any message would become the real token, and a client could inject reasoning.
"""

import re
from collections.abc import Callable, Iterable

import msgspec

from thinkbind.protocol.body import DECODE_ERRORS

_ZERO_WIDTH_SPACE = "\u200b"
# These are separate because a pattern that starts with a literal is several times faster to search for.
_ANGLE_TOKEN_START = re.compile(r"<(?=/?(?:seed:)?think>|[|\uff5c][^\s<>]{1,64}>|\w{1,32}\|>|(?:start|end)_of_turn>)")
_BRACKET_TOKEN_START = re.compile(r"\[(?=/?(?:THINK|INST|SYSTEM_PROMPT|TOOL_RESULTS|TOOL_CALLS)\])")


def escape_special_tokens(text: str, special_text: Iterable[str], encode_token: Callable[[str], str] = str) -> str:
    """Return `text` with a zero-width space after the first character of each special token.

    `special_text` lists additional tokens. `encode_token` converts them to the encoding of `text`.
    """
    text = _BRACKET_TOKEN_START.sub("[" + _ZERO_WIDTH_SPACE, _ANGLE_TOKEN_START.sub("<" + _ZERO_WIDTH_SPACE, text))
    for token in special_text:  # a lookahead finds overlapping matches, such as `###` twice in `####`
        first = re.escape(encode_token(token[0]))
        rest = re.escape(encode_token(token[1:]))
        text = re.sub(f"{first}(?={rest})", rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
    return text


def encode_escaped_json(value: object, special_text: Iterable[str]) -> str:
    """Return `value` as JSON, with its special tokens escaped."""
    return escape_special_tokens(_encode_json(value), special_text, _escape_json_string)


def unescape_arguments(arguments: str, special_text: Iterable[str]) -> str:
    """Return the JSON `arguments` of a tool call without the zero-width spaces that escaping inserted.

    Text that the model copies from a file into a tool call must match the file. Invalid JSON is returned unchanged.
    """
    try:
        normalized = _encode_json(msgspec.json.decode(arguments))  # servers escape JSON differently
    except DECODE_ERRORS:
        return arguments
    if _ZERO_WIDTH_SPACE not in normalized:
        return arguments
    for first in ("<", "[", *(_escape_json_string(token[0]) for token in special_text)):
        normalized = normalized.replace(first + _ZERO_WIDTH_SPACE, first)
    return normalized


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _escape_json_string(text: str) -> str:
    return _encode_json(text)[1:-1]

"""Masks credentials in text and JSON values, so that a report or a log can quote them.

A credential is recognized by its format, by the name that it is assigned to, or as the value of an environment
variable with a secret-looking name. Every pattern takes linear time, and is compiled on first use.

detect-secrets does not fit this job: it has no pattern for Anthropic keys, matches only the first line of a private
key, and has patterns that take quadratic time.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast
from urllib.parse import quote, unquote

T = TypeVar("T")
_Span: TypeAlias = tuple[int, int]

MASK = "[masked]"
_MIN_LITERAL_LENGTH = 6  # a shorter value would match inside ordinary words
_MAX_REPEATED_VALUES = 32  # each costs one pass over the text
_MIN_FRAGMENT_LENGTH = 4
_VALUE_PREVIEW_LENGTH = 200

_VENDOR_TOKENS = (
    r"sk-(?:ant|proj|svcacct|admin|or)-[\w-]{8,}",  # Anthropic, OpenAI, OpenRouter
    r"sk-(?=[a-z_-]{0,40}[A-Z0-9])[\w-]{16,}",  # OpenAI and compatible gateways
    r"[sr]k_(?:live|test)_\w{10,}|whsec_[\w+/=]{20,}",  # Stripe
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b|ABSK[\w+/=]{40,}|bedrock-api-key-[\w+/=]{20,}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}|GOCSPX-[\w-]{20,}",  # Google
    r"gh[pousr]_\w{20,}|github_pat_\w{20,}|gl(?:pat|dt|rt|ptt|cbt)-[\w.-]{20,}",  # GitHub, GitLab
    r"xox[abeprs]-[\w-]{10,}|xapp-\d-[\w-]{10,}",  # Slack
    r"(?:hf|npm|gsk|r8|ntn|shpat|shpss|sbp|lin_api|dop_v1|lsv2_pt|lsv2_sk)_[A-Za-z0-9]{30}\w*",
    r"(?:xai|pplx|tvly|tvly-dev|nvapi)-[A-Za-z0-9]{20}[\w-]*|pypi-AgE[\w-]{20,}|dckr_pat_[\w-]{20,}",
    r"SG\.[\w-]{20,24}\.[\w-]{30,}|hvs\.[\w-]{24,}|dapi[0-9a-f]{32}|AGE-SECRET-KEY-1\w{20,}",
    r"eyJ(?<![_-]eyJ)[\w-]{8,}\.[\w-]{2,}(?:\.[\w-]+){0,3}",  # a JSON Web Token
)
_URL_PASSWORD = r"""://[^\s/:"'<>\[]{0,256}:(?!\d{1,5}[/?#,;)'])((?:[^\s"<>:]|:(?!//)){1,2048})@"""
# Group 1 of each is the credential.
_FORMATS = (
    # In JSON text, a word may follow an escape such as `\n`.
    rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))({'|'.join(_VENDOR_TOKENS)})",
    _URL_PASSWORD,
    r"://((?=[A-Za-z_-]{0,40}\d)[\w-]{20,256})@",
    r"[?&](?:key|sig|[Ss]ignature|X-(?:Amz|Goog)-Signature)=([\w%.~+/-]{16,})",
    r"hooks\.slack\.com/services/([\w/]{20,})",
    r"discord(?:app)?\.com/api/webhooks/\d{1,24}/([\w-]{20,})",
    r":(?<=\d{8}:)(AA[\w-]{30,})",  # a Telegram bot token
    r""" (?:-u|--user)[ =]["']?[\w.@-]{1,64}:(?!\d+\b)([^\s"']{4,})""",  # curl
    r"(?s)-----BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
    r"((?:\s|\\{1,4}[nr]){0,64}(?:[\w+/]{16}|Proc-Type|Version|Comment).*?)(?:-----END|\Z)",
)

# These two match lower-case text. A password can be any word, but a token or a key is long.
_PASSWORD_NAME = r"password|passwd|passphrase|_pass|_pwd"
_TOKEN_NAME = r"secret|token|credentials?|authorization|bearer|cookie|pwd|key(?:_base)?"
_NAME = rf"(?:{_PASSWORD_NAME}|{_TOKEN_NAME})"
_ASSIGNMENT = (
    rf"""({_NAME})(?:\\{{0,7}}["'`]\]?|\*\*)?([ \t]{{0,16}}(?::=|=>|[:=>])(?:\*\* )?\s{{0,16}}| is:? | )"""
    r"""(\\{0,7}["'`])?((?:bearer|basic|token) )?"""
)
_KEY_QUALIFIERS = (
    *("api", "access", "secret", "private", "account", "auth", "signing", "encryption", "master", "license"),
    *("subscription", "client", "app", "service", "admin"),
)
_CURSOR_QUALIFIERS = ("page", "next", "continuation", "cursor", "sync", "pagination", "idempotency", "eos", "bos")
# An unquoted value ends at a space, a quote, a closing tag, or the delimiter before another assignment.
_UNQUOTED_VALUE = r"""(?:[^\s"'`&;,\\<]+|[&;,](?![\w .-]{1,32}=|[\s"']|$)|\\(?![nrt"'\\])|<(?!/)){1,4096}"""
_REFERENCE = (
    r"\$\{.*|\$\(.*|\$[A-Z_]+|\{\{.*|\{\w*\}|<[\w -]*>?|%\(?\w*\)?s|[*x.…•]+|\[(?i:masked|redacted).*"
    r"|(?i:true|false|null|none|nil|undefined|str|string|required|optional)"
)
_EXPRESSION = r"[{\[(].*|[A-Za-z_.]+[(\[].*|(?:self|this|os|process|config|settings|args|env)\.[A-Za-z_.]+\)?"
_IDENTIFIER = rf"(?:[a-z]*[_.][a-z_.]*|[A-Za-z][a-z]+(?:[A-Z][a-z]{{2,}})+|{_TOKEN_NAME})\)?"
_ORDINARY_VALUE = r"[\d.,:TZ+-]+|(?:~|\.{0,2})(?:/[a-z._-][\w.-]{0,24})+/?|https?://.*"  # a number, time, path or URL
_SECRET_VARIABLE = (
    r"(?:SECRETS?|PASSWORD|PASSWD|PASSPHRASE|TOKEN|APIKEY|CREDENTIALS?|"
    r"(?:^|_)(?:KEYS?|PASS|PAT|AUTH|COOKIE)|_PWD)(?:_|$)"
)
_SETTING_VARIABLE = (
    r"_(?:FILE|PATH|DIR|SOCK|URL|URI|HOST|DOMAIN|ENDPOINT|NAME|USER|USERNAME|TYPE|MODE|METHOD|PROVIDER|HEADER|PREFIX)$"
)


class MaskedPair(NamedTuple):
    """Two versions of a text, with their credentials masked."""

    before: str
    after: str
    difference_index: int  # of the first difference; if the two are equal, of the credential that differed


def mask_credentials(value: T, literals: tuple[str, ...] | None = None) -> T:
    """Return a copy of a string or a JSON value, with `MASK` instead of each credential.

    Pass the whole value, and shorten it afterwards: a part of a credential may not be recognized.
    `literals` are values to mask wherever they occur: by default, the current `get_environment_secrets()`.
    """
    return cast(T, _mask_value(value, get_environment_secrets() if literals is None else literals))


def mask_text_pair(before: str, after: str, literals: tuple[str, ...] | None = None) -> MaskedPair:
    """Mask two versions of a text. A credential in either is masked in both, even if the other has only part of it."""
    literals = get_environment_secrets() if literals is None else literals
    old_spans, new_spans = _find_spans((before, after), literals)
    prefix_length = _count_common_prefix(before, after)
    suffix_length = _count_common_prefix(before[::-1], after[::-1]) if old_spans or new_spans else 0
    old_fragments = list(_map_spans(new_spans, len(after), before, prefix_length, suffix_length))
    new_fragments = list(_map_spans(old_spans, len(before), after, prefix_length, suffix_length))
    old_spans += old_fragments
    masked_before = _replace_spans(before, old_spans)
    masked_after = _replace_spans(after, new_spans + new_fragments)
    if masked_before != masked_after:
        return MaskedPair(masked_before, masked_after, _count_common_prefix(masked_before, masked_after))
    shared = _replace_spans(before[:prefix_length], [span for span in old_spans if span[0] <= prefix_length])
    return MaskedPair(masked_before, masked_after, len(shared.removesuffix(MASK)))


def is_credential_member(container: Mapping[str, Any], key: str) -> bool:
    """Return whether `container[key]` is a credential, judging by `key` or by a `name` member beside a `value`."""
    value = container.get(key)
    name = str(container.get("name", container.get("key")) if key == "value" else key).lower()
    match = re.search(rf"{_NAME}$", name)
    if not match or isinstance(value, bool) or not isinstance(value, str | int):
        return False
    text = re.sub(r"(?i)^(?:bearer|basic|token) ", "", str(value)[:_VALUE_PREVIEW_LENGTH])
    return _is_secret_name(name, match) and _is_secret_value(match[0], text, is_explicit=True)


def _mask_value(value: Any, literals: tuple[str, ...]) -> Any:
    if isinstance(value, str):
        (spans,) = _find_spans((value,), literals)
        return _replace_spans(value, spans)
    if isinstance(value, list):
        return [_mask_value(item, literals) for item in value]
    if isinstance(value, dict):
        return {
            _mask_value(key, literals): MASK if is_credential_member(value, key) else _mask_value(item, literals)
            for key, item in value.items()
        }
    return value


def _find_spans(texts: tuple[str, ...], literals: tuple[str, ...]) -> list[list[_Span]]:
    """Return the spans to mask in each of `texts`: `literals`, recognized credentials, and repetitions of those."""
    all_spans = [[*_iter_format_spans(text), *_iter_assignment_spans(text)] for text in texts]
    values = (text[start:end] for text, spans in zip(texts, all_spans, strict=True) for start, end in spans)
    repeatable = [value for value in dict.fromkeys(values) if len(value) >= 8 and _has_letter_and_digit(value)]
    for text, spans in zip(texts, all_spans, strict=True):
        for literal in (*literals, *repeatable[:_MAX_REPEATED_VALUES]):
            start = text.find(literal)
            while start >= 0:
                spans.append((start, start + len(literal)))
                start = text.find(literal, start + len(literal))
    return all_spans


def _iter_format_spans(text: str) -> Iterator[_Span]:
    for pattern in _FORMATS:
        for match in re.finditer(pattern, text, re.ASCII):
            if not re.fullmatch(_REFERENCE, match[1]):
                yield match.span(1)


def _iter_assignment_spans(text: str) -> Iterator[_Span]:
    """Yield the span of each credential that follows its name, as in `password=...` or `"api_key": "..."`."""
    lowered = text.encode("ascii", "replace").lower().decode()  # unlike `str.lower`, this keeps every index
    assignment = re.compile(_ASSIGNMENT)
    position = 0
    while match := assignment.search(lowered, position):
        position = match.end(1)
        name, separator, opening_quote, scheme = match.groups()
        if not _is_secret_name(lowered, match):
            continue
        start = match.end()
        value_pattern = re.compile(_build_quoted_pattern(opening_quote) if opening_quote else _UNQUOTED_VALUE)
        preview = value_pattern.match(text, start, start + _VALUE_PREVIEW_LENGTH)
        if not preview or (not opening_quote and _is_source_code(text[match.start() : match.end(1)], preview[0])):
            continue
        if separator.strip() == ">" and not text.startswith("</", preview.end()):
            continue  # not an XML element
        if separator in (" ", " is ", " is: "):
            is_explicit = name == "bearer" and len(preview[0]) >= 20
        else:
            ends_line = text[preview.end() : preview.end() + 1] in ("", "\n", "\r", "\\", "<")
            is_prose = separator == ": " and not (ends_line and re.fullmatch(_PASSWORD_NAME, name))
            is_identifier = "_" in lowered[max(0, match.start() - 4) : match.start() + 1]
            is_explicit = bool(opening_quote or scheme) or is_identifier or not is_prose
        if _is_secret_value(name, preview[0], is_explicit):
            position = (value_pattern.match(text, start) or preview).end()
            yield start, position


def _is_source_code(name: str, value: str) -> bool:
    """Return whether the unquoted `value` is an expression, variable or type, as in `auth_token=auth_token`."""
    may_be_variable = name.islower() and not re.fullmatch(_PASSWORD_NAME, name)
    return bool(re.fullmatch(_EXPRESSION, value) or (may_be_variable and re.fullmatch(_IDENTIFIER, value)))


def _build_quoted_pattern(opening_quote: str) -> str:
    """Return the pattern of the text between `opening_quote`, which may be escaped, and its closing quote."""
    return rf"(?:[^\n\\{opening_quote[-1]}]+|(?!{re.escape(opening_quote)})\\+.){{1,4096}}"


def _is_secret_name(lowered: str, match: re.Match[str]) -> bool:
    """Return whether the words before the name at `match` make it a credential's: `api_key`, but not `sort_key`."""
    qualifier = lowered[max(0, match.start() - 16) : match.start()].rstrip("_- ")
    if match[0].startswith("key"):
        return qualifier.endswith(_KEY_QUALIFIERS)
    return not (match[0].startswith("token") and qualifier.endswith(_CURSOR_QUALIFIERS))


def _is_secret_value(name: str, value: str, is_explicit: bool) -> bool:
    """Return whether `value`, which follows `name`, is a credential. Unless `is_explicit`, the two may be prose."""
    if not value or re.fullmatch(_REFERENCE, value):
        return False
    is_password = bool(re.fullmatch(_PASSWORD_NAME, name))
    if is_password and is_explicit:
        return True
    if len(value) < (6 if is_password else 8) or re.fullmatch(_ORDINARY_VALUE, value):
        return False
    if " " in value:
        return name == "cookie" and "=" in value
    return is_explicit or _has_letter_and_digit(value) or bool(re.search("[a-z][A-Z].*[a-z][A-Z]|[!#$%@^]\\w", value))


def _has_letter_and_digit(value: str) -> bool:
    return bool(re.search(r"\d", value) and re.search("[A-Za-z]", value))


def get_environment_secrets() -> tuple[str, ...]:
    """Return the credentials in this process's environment variables."""
    return _list_variable_secrets(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _list_variable_secrets(variables: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    """Return the credentials in the environment `variables`, each also as JSON and a URL would escape it."""
    secrets = []
    for name, value in variables:
        for password in re.findall(_URL_PASSWORD, value):
            if not password.isalpha():  # a default such as `postgres` is masked only inside its URL
                secrets += [password, unquote(password)]
        is_secret = re.search(_SECRET_VARIABLE, name.upper()) and not re.search(_SETTING_VARIABLE, name.upper())
        is_setting = "PASS" not in name.upper() and re.fullmatch(rf"(?i:enabled|disabled)|{_ORDINARY_VALUE}", value)
        if is_secret and not (is_setting or re.fullmatch(_REFERENCE, value)):
            secrets.append(value.strip())
    forms = (
        form
        for secret in secrets
        if len(secret) >= _MIN_LITERAL_LENGTH
        for form in (secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace"))
    )
    return tuple(dict.fromkeys(forms))


def _count_common_prefix(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _map_spans(
    spans: Iterable[_Span], source_length: int, target: str, prefix_length: int, suffix_length: int
) -> Iterator[_Span]:
    """Yield the spans of `target` that hold what `spans` cover in another text, within their shared prefix or suffix.

    A span that is shared only in part extends to the end of its word, so that it hides where the two texts diverge.
    """
    shift = len(target) - source_length
    suffix_start = len(target) - suffix_length
    word = re.compile(r"[\w+/=-]{0,4096}")
    for start, end in spans:
        if end <= prefix_length:
            yield start, end
        elif prefix_length - start >= _MIN_FRAGMENT_LENGTH and (rest := word.match(target, prefix_length)):
            yield start, rest.end()
        if start + shift >= suffix_start:
            yield start + shift, end + shift
        elif end + shift - suffix_start >= _MIN_FRAGMENT_LENGTH and (rest := word.match(target[:suffix_start][::-1])):
            yield suffix_start - rest.end(), end + shift


def _replace_spans(text: str, spans: list[_Span]) -> str:
    """Return `text` with one `MASK` for each group of overlapping or adjacent `spans`."""
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])

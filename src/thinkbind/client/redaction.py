"""Removes a secret from a conversation, with every thinking block whose signature may contain it."""

import re
from typing import Any

import msgspec

from thinkbind.client.secret_pattern import compile_secret_pattern
from thinkbind.errors import ThinkbindError
from thinkbind.journal.events import Event, StartEvent, UsageEvent
from thinkbind.journal.state import JournalState
from thinkbind.protocol.body import Json
from thinkbind.rewrite.messages import build_text_block, convert_summary_to_text, find_compaction_block
from thinkbind.rewrite.thinking import find_thinking_blocks, strip_thinking

PLACEHOLDER = "[removed]"
_MIN_SECRET_LENGTH = 6


def parse_secret(secret: str) -> re.Pattern[str]:
    """Return the pattern that matches `secret` in every supported encoding. Raises `ThinkbindError` if too short."""
    if len(secret) < _MIN_SECRET_LENGTH or secret in PLACEHOLDER:
        raise ThinkbindError(
            f"a secret must have {_MIN_SECRET_LENGTH} characters or more, and not be a substring of {PLACEHOLDER}"
        )
    return compile_secret_pattern(secret)


def contains_secret(value: object, pattern: re.Pattern[str]) -> bool:
    """Return whether `pattern` matches in the JSON encoding of `value`."""
    return pattern.search(msgspec.json.encode(value).decode()) is not None


def redact_secret(state: JournalState, pattern: re.Pattern[str]) -> list[Event]:
    """Return the events of a new journal: `state` without the matches of `pattern` and the thinking after them."""
    messages = state.messages
    prompt_fields = [state.system, state.declared_tools, state.instructions, state.tools]
    # A compaction block's signature is opaque and may contain the secret, so only the block's text is kept.
    if contains_secret(prompt_fields, pattern) or (messages and find_compaction_block(messages[0])):
        messages = convert_summary_to_text(messages)
        start = 0
        if messages and messages[-1]["role"] == "system":  # no user message may follow it, so it is restated later
            messages = messages[:-1]
    else:
        start = next(
            (index for index, message in enumerate(messages) if contains_secret(message, pattern)), len(messages)
        )
    messages = strip_thinking(messages, find_thinking_blocks(messages, start))
    start_event, *other_events = state.build_snapshot()
    events = [msgspec.structs.replace(start_event, messages=messages), *other_events]
    redacted = [
        msgspec.structs.replace(
            event, **{name: _redact_value(getattr(event, name), pattern) for name in event.__struct_fields__}
        )
        for event in events
    ]
    assert isinstance(redacted[0], StartEvent)
    if _extract_structure(redacted[0].messages) != _extract_structure(messages) or contains_secret(redacted, pattern):
        raise ThinkbindError("that text is part of the journal's own structure, and cannot be removed")
    return [*redacted, UsageEvent(state.usage)]


def _redact_value(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        if _is_binary_attachment(value) and contains_secret(value["source"].get("data"), pattern):
            return build_text_block(PLACEHOLDER)  # a file with some of its bytes replaced would be invalid
        return {_redact_value(name, pattern): _redact_value(member, pattern) for name, member in value.items()}
    if isinstance(value, list):
        return [_redact_value(member, pattern) for member in value]
    if value is None:
        return None
    text, match_count = pattern.subn(PLACEHOLDER, str(value))
    return text if match_count else value


def _is_binary_attachment(block: Json) -> bool:
    source = block.get("source")
    return block.get("type") in ("image", "document") and isinstance(source, dict) and source.get("type") == "base64"


def _extract_structure(messages: list[Json]) -> list[object]:
    """Return the roles, block types and block keys of `messages`, which redaction must not change."""
    return [
        (message.get("role"), list(map(_extract_block_structure, message.get("content", ())))) for message in messages
    ]


def _extract_block_structure(block: Json) -> tuple[object, ...]:
    """Return the type and the keys of `block`. A binary attachment counts as the text block that may replace it."""
    if _is_binary_attachment(block):
        block = build_text_block(PLACEHOLDER)
    return (block.get("type"), *block)

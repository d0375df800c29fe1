"""Recognizes the API's errors, reasons and headers about thinking in pasted text, and says what each means.

Pasted text has been through JSON encoders, shells, terminals and Markdown, which escape, quote and wrap it, even
inside a word. Both the text and the phrases to find are therefore normalized to letters, digits and a few delimiters.
"""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.recorded import END_USER_MISMATCH, infer_cause_from_error
from thinkbind.binding.state import ACCOUNT_MISMATCH, MODEL_MISMATCH, PREFIX_MISMATCH
from thinkbind.protocol import errors
from thinkbind.protocol.betas import BINDING_CONTROLS


class Explanation(NamedTuple):
    """What one error or reason means, and its likeliest cause if a manual page fits."""

    paragraphs: list[str]
    cause: Cause | None = None


class _KnownError(NamedTuple):
    """An error with fixed advice. Any of `phrases` identifies it; `{}` in a phrase stands for a short text."""

    phrases: tuple[str, ...]
    advice: str
    cause: Cause | None = None


_SETTING = "`thinking.block_binding.prefix_mismatch_behavior`"
_FIND_EDIT = "To find the edit, run: thinkbind run -- YOUR COMMAND"
_WORKAROUND = (
    f'As a workaround, send that conversation with {_SETTING} set to "drop_block" and the beta {BINDING_CONTROLS}; the '
    f"model then loses the thinking that fails. The same request will be refused again. {_FIND_EDIT}"
)
_INVALID_SIGNATURE = _KnownError(
    ("Invalid signature in thinking block", "Invalid data in redacted_thinking block"),
    'The block itself is corrupt, so "drop_block" does not help.',
    Cause.SIGNATURE_DAMAGED,
)
_KNOWN_ERRORS = (
    _INVALID_SIGNATURE,
    _KnownError(
        ("thinking.signature: Field required", "redacted_thinking.data: Field required"),
        "The block was sent without its `signature` (or, if it is redacted, its `data`). Store that field with the "
        'block; in a stream the signature arrives in a `signature_delta` event. "drop_block" does not help.',
        Cause.SIGNATURE_DAMAGED,
    ),
    _KnownError(
        ("thinking.thinking: Field required",),
        'The block was sent without its `thinking` field. That text is often empty, and must still be sent as "". '
        "Look for a serializer that omits empty strings.",
    ),
    _KnownError(
        ("each thinking block must contain thinking",),
        "The block has neither text nor a signature. Empty text is normal, so the signature was lost: in a stream it "
        "arrives in a `signature_delta` event. Remove a block whose stream ended before that event.",
        Cause.SIGNATURE_DAMAGED,
    ),
    _KnownError(
        ("latest assistant message cannot be modified", "blocks must remain as they were in the original response"),
        "The last assistant message does not have its thinking blocks as the API returned them: one of several "
        "adjacent blocks was omitted, or the reply was regrouped (see `thinkbind explain reply_reordered`). Send the "
        'reply\'s `content` back unchanged. "drop_block" does not help.',
        Cause.THINKING_RUN_SPLIT,
    ),
    _KnownError(
        ("final block in an assistant message cannot be thinking",),
        "An assistant message ends in a thinking block. Either the reply was truncated, by `max_tokens` or an "
        "interrupted stream, or the client removed the text or tool call after the thinking. Send the whole reply. If "
        "it was truncated, remove the trailing thinking, and the message too if nothing else is left.",
    ),
    _KnownError(
        ("Expected thinking or redacted_thinking, but found", "must start with a thinking block"),
        "The assistant message of a tool round was sent without the thinking block that it started with. Send the "
        "reply's `content` back unchanged.",
        Cause.THINKING_LOST,
    ),
    _KnownError(
        ("disabled.block_binding: Extra inputs", "between_tools.block_binding: Extra inputs"),
        "`block_binding` is valid only with the `thinking.type` values `adaptive` and `enabled`. With `disabled` or "
        f"`between_tools` it is refused even with the beta {BINDING_CONTROLS}. Leave it out of this request.",
    ),
    _KnownError(
        ("block_binding: Extra inputs",),
        f"`thinking.block_binding` needs the beta {BINDING_CONTROLS}, which did not reach the API. Add it to the "
        "`anthropic-beta` header (on Bedrock, to `anthropic_beta` in the body). If you sent it, a gateway removed it; "
        "`thinkbind audit` tests for that. The field is valid only with the `thinking.type` values `adaptive` and "
        "`enabled`.",
    ),
    _KnownError(
        ("prefix_mismatch_behavior: Input should be",),
        f'{_SETTING} has an unknown value. Use "error" to get a 400 for an edit, or "drop_block" to have the failing '
        "thinking dropped.",
    ),
    _KnownError(
        ("thinking.type: Field required",),
        "The `thinking` parameter needs a `type`, even if it only sets `block_binding`. On the newer models, add "
        '"type": "adaptive".',
    ),
    _KnownError(
        ("thinking.type.disabled is not supported",),
        'This model cannot disable thinking. Leave `thinking` out or use {"type": "adaptive"}, and lower '
        "`output_config.effort` to get less thinking.",
    ),
    _KnownError(
        ("thinking.type.{} is not supported",),
        'This model does not take that `thinking.type`. Use {"type": "adaptive"} without `budget_tokens`, and set the '
        "amount of thinking with `output_config.effort`.",
    ),
    _KnownError(
        ("adaptive thinking is not supported",),
        'This model has no adaptive thinking. Use {"type": "enabled", "budget_tokens": N}, or leave `thinking` out. '
        "Check whether a fallback or a side call sends another model's parameters.",
    ),
    _KnownError(
        ("type tool and any are not supported", "Thinking may not be enabled when tool_choice forces tool use"),
        "A forced `tool_choice` (`tool` or `any`) is incompatible with thinking. Use `auto`, and ask for the tool in a "
        "message. Do not shorten `tools` instead: that is an edit.",
    ),
    _KnownError(
        ("does not support assistant message prefill",),
        "The last message is an assistant message, and this model takes no prefill. Append a user message that asks "
        "for the continuation or the format.",
    ),
    _KnownError(
        ("ids were found without tool_result blocks",),
        "A `tool_use` block has no `tool_result` in the next message, as after an interrupted tool. Add a result for "
        "each call, with `is_error` if it did not run. Do not remove the call: that is an edit for later thinking.",
    ),
    _KnownError(
        ("unexpected tool_use_id found in tool_result blocks",),
        "A `tool_result` has no `tool_use` in the previous message. Usually the history was trimmed between the two, "
        "or the ids were rewritten. Keep each call with its result. Both changes are edits for later thinking too.",
    ),
    _KnownError(
        ("text content blocks must be non-empty",),
        "A text block is empty. Leave that block out; removing a blank text block is not an edit.",
    ),
    _KnownError(
        ("prompt is too long",),
        "The input exceeds the context window. Use the API's compaction or context editing, which keep thinking valid. "
        "If you trim or summarize the history yourself, remove the thinking of the turns that you keep (see "
        "`thinkbind explain tail_kept`).",
    ),
)
# The meaning and the cause of each `reason` in `input_transformations`.
_REASONS = {
    PREFIX_MISMATCH: (
        f"the system prompt, the tools or an earlier message changed after the block was generated. {_FIND_EDIT}",
        Cause.HISTORY_EDITED,
    ),
    MODEL_MISMATCH: ("the requested model cannot read the thinking of the model that made it.", Cause.MODEL_SWITCHED),
    ACCOUNT_MISMATCH: ("the block was generated under another account.", Cause.ACCOUNT_SWITCHED),
    END_USER_MISMATCH: (
        "the block was generated under another `anthropic-user-profile-id`.",
        Cause.USER_PROFILE_CHANGED,
    ),
}
_TRANSFORMATIONS = {
    "thinking_dropped": "the request succeeded, but the API removed the block, and the model did not read it.",
    "thinking_mismatch_allowed": (
        "the block failed the check, and the API accepted it this time. The same request is refused on newer "
        "accounts, and may be on any."
    ),
}
_SECTIONS = {"system": "the system prompt", "tools": "the tools", "messages": "the earlier messages"}
# The meaning of each sentence that can end the API's binding error.
_MEANINGS = {
    errors.CONTENT_CHANGED: "the content at {} was modified",
    errors.CONTENT_REWRITTEN: "the content from {} on was replaced, as by a summary",
    errors.CONTENT_MISSING: "the content at {} was removed",
    errors.CONTENT_INSERTED: "content was inserted at {}",
    errors.CONTENT_OLDER: "a message before {} was changed, too far back for the API to say which",
    errors.PREDECESSOR_MISSING: "the thinking block before it was omitted, while earlier ones were kept",
    **{
        sentence: " and ".join(name for name, differs in zip(_SECTIONS.values(), flags, strict=True) if differs)
        + " changed"
        for flags, sentence in errors.SECTIONS_DIFFER.items()
    },
}
_PATH = r"(?:messages|\*{3})\.(?:\d{1,9}|\*{3}|[nx])(?:\.(?:content|\*{3})\.(?:\d{1,9}|\*{3}|[my]))?"
_PATH_SEARCH_LENGTH = 100  # how far before a phrase its path may start
_MAX_LISTED_PATHS = 5
_ESCAPE_SEQUENCE = r"(?:\x1b|\\u001b|\\x1b)\[[\d;]{0,20}m|\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nrt])|%[0-9A-F]{2}"


def list_explanations(pasted_text: str) -> list[Explanation]:
    """Return an explanation of each error, reason and header in `pasted_text`."""
    text = _normalize_text(pasted_text)
    binding_errors = list(_explain_binding_error(text)) or list(_explain_header(text))
    return [*binding_errors, *_explain_known_errors(text, bool(binding_errors)), *_explain_transformations(text)]


def _normalize_text(text: str) -> str:
    """Return `text` in lower case, without escape sequences, whitespace, quotes and most punctuation."""
    unescaped = re.sub(_ESCAPE_SEQUENCE, "", html.unescape(text))
    return re.sub(r"[^a-z0-9.*:=;]+", "", unescaped.lower())


def _find_phrase(phrase: str, text: str, placeholder: str = "[a-z]{1,20}?") -> re.Match[str] | None:
    """Return the first match of `phrase` in the normalized `text`. Group 1 is what stands for a `{}` in `phrase`."""
    parts = (re.escape(_normalize_text(part)) for part in phrase.removesuffix(".").split("{}"))
    return re.search(f"({placeholder})".join(parts), text)


def _describe_path(text: str, match: re.Match[str], is_thinking_block: bool) -> list[str]:
    """Return a paragraph about the path that precedes the error at `match`, if there is one."""
    paths = re.findall(_PATH, text[max(0, match.start() - _PATH_SEARCH_LENGTH) : match.start()])
    if not paths:
        return []
    if "*" in paths[-1]:
        return [f"A gateway masked the error's path as {paths[-1]}, so the message that it names is unknown."]
    if not is_thinking_block:
        return [f"The error names {paths[-1]}. Indexes start at 0."]
    return [
        f"The error names the thinking block at {paths[-1]}. Indexes start at 0. It takes a system message, or one "
        "with its neighbour's role, as part of the message before it."
    ]


def _explain_binding_error(text: str) -> Iterator[Explanation]:
    closing, meaning = _parse_closing_sentence(text)
    match = _find_phrase("bound to a different conversation", text)
    if match or closing:
        paragraphs = _describe_path(text, match, is_thinking_block=True) if match else []
        paragraphs += [f"The block itself is valid, but since it was generated, {meaning}.", _WORKAROUND]
        yield Explanation(paragraphs, _find_header_cause(text) or _infer_binding_cause(closing))


def _parse_closing_sentence(text: str) -> tuple[str, str]:
    """Return the binding error's last sentence as the API wrote it (empty if there is none), and its meaning."""
    for sentence, meaning in _MEANINGS.items():
        if match := _find_phrase(sentence, text, _PATH):
            return sentence.format(*match.groups()), meaning.format(*match.groups())
    return "", "something before it changed; the error does not say what"


def _infer_binding_cause(closing_sentence: str) -> Cause:
    return infer_cause_from_error(f"{errors.BINDING_ERROR_TEXT}. {closing_sentence}")


def _find_header_cause(text: str) -> Cause | None:
    """Return the cause that the `pattern` member of the mismatch header names, if it is one of ours."""
    return next((cause for cause in Cause if _find_phrase(f"pattern={cause}", text)), None)


def _explain_header(text: str) -> Iterator[Explanation]:
    """Explain the header `anthropic-thinking-prefix-mismatch`, given with its name or as a bare value."""
    block = re.search(f"block=({_PATH})", text)
    cause = _find_header_cause(text)
    if not (block or cause or re.search("thinkingprefixmismatch|kind=[a-z]{1,40};(?:pattern|sections)=", text)):
        return
    members = " ".join(re.findall(f"(?:sections|kind)=((?:{'|'.join(_SECTIONS)}|and)+)", text))
    closing = errors.SECTIONS_DIFFER.get(("system" in members, "tools" in members, "messages" in members), "")
    changed = " and ".join(name for section, name in _SECTIONS.items() if section in members) or "something before it"
    paragraph = (
        "The header `anthropic-thinking-prefix-mismatch` comes with a 400 for an edit, and with a 200 whose thinking "
        f"was dropped for one. The vendor does not document it. Since the block{f' at {block[1]}' if block else ''} "
        f"was generated, {changed} changed. {_FIND_EDIT}"
    )
    yield Explanation([paragraph], cause or _infer_binding_cause(closing))


def _explain_known_errors(text: str, has_binding_error: bool) -> Iterator[Explanation]:
    """Explain each of `_KNOWN_ERRORS` in `text`. Where two match the same words, the earlier entry applies."""
    match_ends = set()
    for error in _KNOWN_ERRORS:
        match = next(filter(None, (_find_phrase(phrase, text) for phrase in error.phrases)), None)
        # A binding error starts with the words of the signature error.
        if match and match.end() not in match_ends and not (has_binding_error and error is _INVALID_SIGNATURE):
            match_ends.add(match.end())
            yield Explanation([*_describe_path(text, match, error is _INVALID_SIGNATURE), error.advice], error.cause)


def _explain_transformations(text: str) -> Iterator[Explanation]:
    """Explain the types and reasons of `input_transformations` entries."""
    types = [f"`{name}`: {meaning}" for name, meaning in _TRANSFORMATIONS.items() if _find_phrase(name, text)]
    reasons = [reason for reason in _REASONS if _find_phrase(reason, text)]
    if not (types or reasons):
        if _find_phrase("input_transformations", text) and not re.search("error|invalid", text):
            yield Explanation(
                [
                    "`input_transformations` lists the thinking blocks that the API dropped or found invalid, and this "
                    "text names none. That holds for one request only, and does not cover thinking that was omitted."
                ]
            )
        return
    if paths := list(dict.fromkeys(re.findall(f"path[:=]({_PATH})", text))):
        omitted = f" and {len(paths) - _MAX_LISTED_PATHS} more" if len(paths) > _MAX_LISTED_PATHS else ""
        listed = ", ".join(paths[:_MAX_LISTED_PATHS])
        yield Explanation([f"The entries name {listed}{omitted}. These paths count the messages as sent, from 0."])
    if types:
        yield Explanation(types)
    for reason in reasons:
        meaning, cause = _REASONS[reason]
        yield Explanation([f"`{reason}`: {meaning}"], cause)

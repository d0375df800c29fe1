"""`PromptKey`: hashes of the parts of a system prompt that are equal in all conversations of one agent."""

import re
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from thinkbind.binding import canonical
from thinkbind.binding.history import SystemPrompt
from thinkbind.cache import Cache

# An opening with this many words identifies an agent without its tools.
DISTINCTIVE_WORD_COUNT = 8
_MAX_SENTENCE_WORDS = 16
_MAX_OPENING_LENGTH = 1000
_MAX_CACHED_KEYS = 2000
_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002]")
_WORD = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*")
_PUNCTUATION = ".,:;!?()[]<>*#`\"'"
_CALENDAR_WORD = re.compile(
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?|Mon(?:day)?|Tue(?:sday)?|Wed(?:nesday)?|Thu(?:rsday)?|Fri(?:day)?|Sat(?:urday)?"
    r"|Sun(?:day)?|AM|PM)\b"
)
# A name after one of these words is usually of a user, a customer or a location, and not of the agent.
_NAME_MARKERS = frozenset(
    {"at", "by", "for", "from", "in", "of", "to", "with", "is", "named", "user", "customer", "client", "hello", "hi"}
    | {"assist", "assisting", "help", "helping", "serve", "serving", "support", "supporting"}
)
_NUMBER_CHARACTERS = b"0123456789abcdef .:-"


class PromptKey(Struct, array_like=True, frozen=True, gc=False):
    """Identifies a system prompt apart from its dates, counters and ids. It holds no text."""

    opening: tuple[tuple[int, int], ...] = ()  # the hash and the word count of each of the first sentences
    template_hash: int = 0  # of the whole prompt, without numbers, hexadecimal ids and calendar words


NO_PROMPT_KEY = PromptKey()
_keys = Cache[bytes, PromptKey](_MAX_CACHED_KEYS)
_openings = Cache[bytes, tuple[tuple[int, int], ...]](_MAX_CACHED_KEYS)  # many prompts vary only near their end


def get_prompt_key(system: SystemPrompt, raw_system: Raw) -> PromptKey:
    """Return the key of `system`, whose JSON is `raw_system`. The JSON is read once for each distinct prompt."""
    if not (system.blocks and len(raw_system)):
        return NO_PROMPT_KEY
    return _keys.get(system.digest) or _keys.put(
        system.digest, _compute_key(system, canonical.decode_canonical_json(raw_system))
    )


def _compute_key(system: SystemPrompt, value: Any) -> PromptKey:
    blocks = canonical.convert_to_blocks(value)
    text = "\n".join([str(blocks[block.index].get("text", "")).strip() for block in system.blocks])
    text = _CALENDAR_WORD.sub("", text)
    template = text.encode(errors="replace").translate(None, _NUMBER_CHARACTERS)
    text = text[:_MAX_OPENING_LENGTH]
    text_hash = xxh3_128_digest(text.encode(errors="replace"))
    opening = _openings.get(text_hash) or _openings.put(text_hash, _hash_opening(text))
    return PromptKey(opening, xxh3_64_intdigest(template))


def _remove_varying_names(words: list[str]) -> list[str]:
    """Return `words` without the capitalized words that follow one of `_NAME_MARKERS`, or that are possessive."""
    kept: list[str] = []
    for word in words:
        if not (kept and word[0].isupper() and (kept[-1].lower() in _NAME_MARKERS or word.endswith("'s"))):
            kept.append(word)
    return kept


def _hash_opening(text: str) -> tuple[tuple[int, int], ...]:
    """Hash the first sentences of `text`, until they have `DISTINCTIVE_WORD_COUNT` words.

    Numbers, ids and paths are not words. After the first sentence, a capitalized word or the text after a colon is
    more often a value of one conversation, such as a user's name, than a part of the template, and is omitted too.
    In the first sentence, a capitalized word may be the agent's own name, so only `_remove_varying_names` applies.
    """
    opening: list[tuple[int, int]] = []
    word_count = 0
    for sentence in _SENTENCE_END.split(text):
        tokens = (sentence.partition(": ")[0] if opening else sentence).split(None, 2 * _MAX_SENTENCE_WORDS)
        words = [word for token in tokens if _WORD.fullmatch(word := token.strip(_PUNCTUATION))]
        if opening:
            words[1:] = [word for word in words[1:] if not word[0].isupper()]
        else:
            words = _remove_varying_names(words)
        if words := words[:_MAX_SENTENCE_WORDS]:
            opening.append((xxh3_64_intdigest(" ".join(words).encode()), len(words)))
            word_count += len(words)
        if word_count >= DISTINCTIVE_WORD_COUNT:
            break
    return tuple(opening)

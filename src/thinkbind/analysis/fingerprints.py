"""The fingerprint of a finding, which is equal for all findings of one bug.

It hashes the cause, the variant of the edit and the identity of the agent. All three come from digests and names, so
a fingerprint needs no stored text, and it depends on no index, date, counter or id.
"""

import re
from os.path import commonprefix

from blake3 import blake3

from thinkbind.analysis.causes import Cause
from thinkbind.analysis.exchange import Exchange
from thinkbind.analysis.prompt_keys import DISTINCTIVE_WORD_COUNT
from thinkbind.analysis.records import ExchangeGroup

_FINGERPRINT_BYTES = 8
_NUMBERED_PART = re.compile(r"[a-f]*\d[\da-f]*")


def compute_fingerprint(cause: Cause, variant: str, exchange: Exchange, conversation: ExchangeGroup) -> str:
    """Return the fingerprint of a finding about `exchange`, as 16 hexadecimal digits.

    The agent is identified by the opening of its system prompt, and also by the names of its tools if that opening is
    short. The part that the edit itself changes is omitted.
    """
    first = next(iter(conversation.exchanges.values())).exchange
    opening = first.prompt_key.opening
    if cause is Cause.SYSTEM_RERENDERED:
        opening = tuple(commonprefix([opening, exchange.prompt_key.opening]))  # noqa: RUF071 (these are not paths)
    is_distinctive = sum(word_count for _, word_count in opening) >= DISTINCTIVE_WORD_COUNT
    omits_tools = is_distinctive or (cause is Cause.TOOL_SET_CHANGED and opening)
    tool_names = [] if omits_tools else sorted({_NUMBERED_PART.sub("", name) for name in first.tools.tools})
    parts = (cause.value, _NUMBERED_PART.sub("", variant), opening, tool_names)
    return blake3(ascii(parts).encode()).hexdigest(_FINGERPRINT_BYTES)

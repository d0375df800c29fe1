"""Queries and conversions for messages whose `content` is a list of blocks."""

from collections.abc import Iterable, Sequence

from thinkbind.protocol.body import THINKING_TYPES, Json

_SUMMARY_HEADING = "A summary of our conversation so far:\n\n"


def build_text_block(text: str) -> Json:
    """Return a text block with `text`."""
    return {"type": "text", "text": text}


def build_summary_message(summary: str) -> Json:
    """Return the user message that carries a plain-text `summary` in place of earlier messages."""
    return {"role": "user", "content": [build_text_block(_SUMMARY_HEADING + summary)]}


def has_fallback_block(messages: list[Json]) -> bool:
    """Return whether any of `messages` has a `fallback` block."""
    return "fallback" in [block["type"] for message in messages for block in message["content"]]


def find_compaction_block(message: Json) -> Json | None:
    """Return the last compaction block of `message` that has a summary, or None."""
    blocks = [block for block in message["content"] if block["type"] == "compaction" and block.get("content")]
    return blocks[-1] if blocks else None


def convert_summary_to_text(messages: list[Json]) -> list[Json]:
    """Return `messages` with a leading compaction block converted to a plain-text summary.

    The block's tool changes become a system message, at the first index where the API accepts one.
    """
    if not (block := messages and find_compaction_block(messages[0])):
        return messages
    content = messages[0]["content"]
    following = content[content.index(block) + 1 :]
    continuation = [{"role": "assistant", "content": following}] if has_non_thinking_block(following) else []
    converted = [build_summary_message(block["content"]), *continuation, *messages[1:]]
    if changes := block.get("tool_changes"):
        insert_index = next(
            (index for index, message in enumerate(converted) if message["role"] != "user"), len(converted)
        )
        converted.insert(insert_index, {"role": "system", "content": changes})
    return converted


def has_non_thinking_block(content: Iterable[Json]) -> bool:
    """Return whether `content` has any block other than thinking."""
    return any(block["type"] not in THINKING_TYPES for block in content)


def list_tool_calls(message: Json) -> list[Json]:
    """Return the `tool_use` blocks of `message`."""
    return [block for block in message["content"] if block["type"] == "tool_use"]


def is_paused(message: Json) -> bool:
    """Return whether `message` is a reply that stopped for a server tool or a compaction, and can be continued."""
    last_block = message["content"][-1]
    is_stopped = last_block["type"].endswith(("_tool_use", "_tool_result", "compaction")) and not last_block.get(
        "signature"
    )
    return message["role"] == "assistant" and is_stopped and not list_tool_calls(message)


def has_open_server_call(messages: Sequence[Json]) -> bool:
    """Return whether `messages` end in an unfinished turn in which a server tool call has no result.

    The next user message may then hold only `tool_result` blocks.
    """
    if not messages or not (is_paused(messages[-1]) or list_tool_calls(messages[-1])):
        return False
    answered_ids = set()
    for message in reversed(messages):
        if _is_user_input(message):
            break
        for block in reversed(message["content"]):
            if block["type"].endswith("_tool_result"):
                answered_ids.add(block.get("tool_use_id"))
            elif block["type"].endswith("_tool_use") and block.get("id") not in answered_ids:
                return True
    return False


def list_turn_starts(messages: Sequence[Json]) -> list[int]:
    """Return the index of each turn's first message.

    A turn is a user message with all the replies and tool rounds that follow it. A summary does not start a turn.
    """
    return [
        index
        for index, message in enumerate(messages)
        if _is_user_input(message) and (index or not _is_summary(message))
    ]


def find_kept_rounds_start(messages: Sequence[Json], round_count: int) -> int:
    """Return the start index of the last `round_count` tool rounds, or of the last turn if that has fewer."""
    turn_start = max(list_turn_starts(messages), default=0)
    round_starts = [index for index in range(turn_start, len(messages)) if list_tool_calls(messages[index])]
    return [*round_starts, len(messages)][-1 - round_count] if round_count <= len(round_starts) else turn_start


def _is_user_input(message: Json) -> bool:
    return message["role"] == "user" and all(block["type"] != "tool_result" for block in message["content"])


def _is_summary(message: Json) -> bool:
    return bool(find_compaction_block(message)) or str(message["content"][0].get("text")).startswith(_SUMMARY_HEADING)


def can_split_at(messages: Sequence[Json], index: int) -> bool:
    """Return whether a summary may replace `messages[:index]`.

    It may if no tool round is split, and the messages on the two sides have different roles and so would not merge.
    """
    previous = next(messages[earlier] for earlier in reversed(range(index)) if messages[earlier]["role"] != "system")
    next_role = messages[index]["role"] if index < len(messages) else "user"
    if previous["role"] == "user":
        return next_role == "assistant"
    return next_role == "user" and not list_tool_calls(previous) and not is_paused(previous)


def filter_resendable_blocks(content: list[Json]) -> list[Json]:
    """Return the blocks of a reply that later requests carry: all except those that the API would refuse."""
    fallback_index = max((index for index, block in enumerate(content) if block["type"] == "fallback"), default=0)
    return [
        block
        for index, block in enumerate(content)
        if not (index < fallback_index and block["type"] in (*THINKING_TYPES, "tool_use"))
        and not (block["type"] == "text" and not block.get("text"))
        and not (block["type"] == "thinking" and not block.get("signature"))  # truncated before it was signed
    ]

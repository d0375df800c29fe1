"""Converts a `Transcript` to chat completion messages, and rejects content that has no equivalent."""

from base64 import b64decode
from itertools import groupby
from typing import Any

from thinkbind.backends.base import Transcript
from thinkbind.backends.openai.config import ModelConfig
from thinkbind.backends.openai.escaping import encode_escaped_json, escape_special_tokens
from thinkbind.backends.openai.reasoning import THINK_CLOSE_TAG, THINK_OPEN_TAG
from thinkbind.binding.canonical import convert_to_blocks
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError

_CONTINUE_PROMPT = "Go on from exactly where your last message stops, without repeating it."

# Text, or an `image_url` part.
_ContentPart = str | Json


def build_unsupported_error(feature: str) -> ApiError:
    """Return the 400 error for a `feature` that self-hosted models do not support."""
    return ApiError(f"{feature}: not supported by this self-hosted model")


def build_chat_messages(transcript: Transcript, config: ModelConfig) -> list[Json]:
    """Return the chat completion `messages` for `transcript`. Raises `ApiError` for unsupported content."""
    if not transcript.messages:
        raise ApiError("messages: at least one message must have content")
    builder = _ChatBuilder(config)
    handlers_by_role = {
        "user": builder.add_user_message,
        "assistant": builder.add_assistant_message,
        "system": builder.add_system_message,
    }
    if transcript.system:
        builder.add_message("system", _extract_system_texts(transcript.system))
    for message in transcript.messages:
        handlers_by_role[message["role"]](message["content"])
    if builder.messages[-1]["role"] == "assistant":  # not every server continues a final assistant message
        builder.add_message("user", [_CONTINUE_PROMPT])
    return builder.finalize_messages()


class _ChatBuilder:
    """Accumulates chat completion messages, escaping special tokens in all text."""

    def __init__(self, config: ModelConfig) -> None:
        self.messages: list[Json] = []
        self._config = config
        self._pending_call_ids: set[str] = set()

    def add_message(self, role: str, parts: list[_ContentPart], **fields: str) -> None:
        """Append a message. Consecutive user messages are merged, because many templates require alternating roles."""
        if role == "user" and self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1]["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts, **fields})

    def add_user_message(self, blocks: list[Json]) -> None:
        """Append a `tool` message for each tool result in `blocks`, then a user message with the other content."""
        user_parts: list[_ContentPart] = []
        for block in blocks:
            if block["type"] != "tool_result":
                user_parts += self._convert_block(block)
                continue
            call_id = block["tool_use_id"]
            parts = self._convert_content(block.get("content"))
            if block.get("is_error"):
                parts.insert(0, "The call failed.")
            if call_id not in self._pending_call_ids:  # an additional result of a long-running call
                user_parts += [f"A result of the call {call_id}:", *parts]
                continue
            self._pending_call_ids.remove(call_id)
            self.add_message(
                "tool", [part for part in parts if isinstance(part, str)], tool_call_id=self._escape_text(call_id)
            )
            if images := [part for part in parts if not isinstance(part, str)]:  # a tool message takes only text
                user_parts += [f"From the result of the call {call_id}:", *images]
        if user_parts:
            self.add_message("user", user_parts)

    def add_system_message(self, blocks: list[Json]) -> None:
        """Append a mid-conversation system message: as its own role if `system_role` is set, else as tagged text."""
        texts = _extract_system_texts(blocks)
        tagged_text = "\n".join(["<system-message>", *map(str, texts), "</system-message>"])
        if self._config.system_role:
            self.add_message("system", texts)
        elif self.messages and self.messages[-1]["role"] == "tool":
            # A user message would end the turn, and many templates omit the reasoning of completed turns.
            self.messages[-1]["content"].append(tagged_text)
        else:
            self.add_message("user", [tagged_text])

    def add_assistant_message(self, blocks: list[Json]) -> None:
        """Append an assistant message, with its reasoning in the format that `replay` selects."""
        content = []
        thinking_texts = []
        calls = []
        replay = self._config.replay
        for kind, group in groupby(blocks, key=lambda block: block["type"]):
            if kind == "text":
                content.append("".join([block["text"] for block in group]))
            elif kind == "thinking":
                thinking_texts += [block["thinking"] for block in group]
            elif kind == "tool_use":
                calls += list(group)
            elif kind != "fallback":
                raise build_unsupported_error(f"A `{kind}` block in an assistant message")
        message: Json = {"role": "assistant", "content": self._escape_text("\n\n".join(content))}
        reasoning = self._escape_text("\n\n".join(thinking_texts))
        if reasoning and replay == "tags":
            message["content"] = f"{THINK_OPEN_TAG}\n{reasoning.rstrip()}\n{THINK_CLOSE_TAG}\n\n{message['content']}"
        elif reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning") if replay == "fields" else [replay], reasoning)
        if calls:
            message["tool_calls"] = list(map(self._convert_tool_call, calls))
        self._pending_call_ids = {call["id"] for call in calls}
        self.messages.append(message)

    def finalize_messages(self) -> list[Json]:
        """Convert the accumulated parts to their wire format, and return the messages. Call this once."""
        for message in self.messages:
            if message["role"] != "assistant":
                message["content"] = self._join_parts(message["content"])
        return self.messages

    def _join_parts(self, parts: list[_ContentPart]) -> str | list[Json]:
        """Return `parts` as message content: a string if all are text, because some templates reject a list."""
        content: list[Json] = []
        for is_text, group in groupby(parts, key=lambda part: isinstance(part, str)):
            group_parts: list[Any] = list(group)
            content += (
                [{"type": "text", "text": self._escape_text("\n\n".join(group_parts))}] if is_text else group_parts
            )
        if any(part["type"] != "text" for part in content):
            return content
        return content[0]["text"] if content else ""

    def _convert_tool_call(self, block: Json) -> Json:
        arguments = encode_escaped_json(block["input"], self._config.special_text)
        function = {"name": self._escape_text(block["name"]), "arguments": arguments}
        return {"id": self._escape_text(block["id"]), "type": "function", "function": function}

    def _convert_content(self, content: Any) -> list[_ContentPart]:
        return [part for block in convert_to_blocks(content) or () for part in self._convert_block(block)]

    def _convert_block(self, block: Any) -> list[_ContentPart]:
        match block:
            case {"type": "text", "text": str(text)}:
                return [text]
            case {"type": "image"} if not self._config.images:
                raise build_unsupported_error("An image")
            case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                return [{"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}]
            case {"type": "document", "citations": {"enabled": True}}:
                raise build_unsupported_error("A document with `citations`")
            case {"type": "document", "source": dict(source)}:
                return [
                    *(str(block[key]) for key in ("title", "context") if block.get(key)),
                    *self._convert_document(source),
                ]
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [f"The tool {name} is now available."]
            case {"type": "text" | "image" | "document" | "tool_reference" as kind}:
                raise ApiError(f"messages: a `{kind}` block is malformed")
            case {"type": kind}:
                raise build_unsupported_error(f"A `{kind}` block")
        raise ApiError("messages: a content block must be an object with a `type`")

    def _convert_document(self, source: Json) -> list[_ContentPart]:
        match source:
            case {"type": "text", "data": str(text)}:
                return [text]
            case {"type": "content", "content": str() | list() as content}:
                return self._convert_content(content)
            case {"type": "base64", "media_type": str(kind), "data": str(data)} if kind.startswith("text/"):
                try:
                    return [b64decode(data).decode("utf-8-sig")]
                except ValueError:
                    raise ApiError("messages: a text document must be UTF-8") from None
        raise build_unsupported_error("A document other than plain text")

    def _escape_text(self, text: str) -> str:
        return escape_special_tokens(text, self._config.special_text)


def _extract_system_texts(blocks: list[Json]) -> list[_ContentPart]:
    if unsupported_type := next((block["type"] for block in blocks if block["type"] != "text"), None):
        raise build_unsupported_error(f"A `{unsupported_type}` block in `system`")
    return [block["text"] for block in blocks]

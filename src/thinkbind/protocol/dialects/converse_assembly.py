"""Assembles the events of a ConverseStream response into a Converse response."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from thinkbind.protocol.body import Json


def assemble_response(events: Iterable[tuple[str, Json]]) -> Json:
    """Return the Converse response that the `events` of a `converse-stream` describe, with its complete blocks only."""
    content: list[Json] = []
    response: Json = {"output": {"message": {"content": content}}}
    starts: dict[int, Json] = {}
    deltas: dict[int, list[Json]] = defaultdict(list)
    for event_type, event in events:
        index = event.get("contentBlockIndex", 0)
        if event_type == "contentBlockStart":
            starts[index] = event["start"]
        elif event_type == "contentBlockDelta":
            deltas[index].append(event["delta"])
        elif event_type == "contentBlockStop":
            content.append(_assemble_block(starts.pop(index, {}), deltas.pop(index, [])))
        elif event_type == "messageStop":
            response.update(event)
    return response


def _assemble_block(start: Json, deltas: list[Json]) -> Json:
    """Return the Converse block for the `start` and `deltas` of one streamed block."""
    if "toolUse" in start:
        try:
            arguments = msgspec.json.decode("".join(delta["toolUse"]["input"] for delta in deltas))
        except msgspec.DecodeError:
            arguments = {}  # the input is empty, or `maxTokens` truncated it
        return {"toolUse": {**start["toolUse"], "input": arguments}}
    reasoning = [delta["reasoningContent"] for delta in deltas if "reasoningContent" in delta]
    if redacted := b"".join(b64decode(reasoning_delta.get("redactedContent", "")) for reasoning_delta in reasoning):
        return {"reasoningContent": {"redactedContent": b64encode(redacted).decode()}}
    if reasoning:
        joined = {
            field: "".join(reasoning_delta.get(field, "") for reasoning_delta in reasoning)
            for field in ("text", "signature")
        }
        return {"reasoningContent": {"reasoningText": joined}}
    return start or {"text": "".join(delta.get("text", "") for delta in deltas)}

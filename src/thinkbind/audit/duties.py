"""The duties: requirements that a gateway must meet.

Each check runs twice, non-streaming and streaming, on a new conversation. It yields `Evidence` for each failure.
"""

import time
from collections.abc import Callable, Iterator
from datetime import date, datetime, timezone
from typing import Any, NamedTuple

from thinkbind.audit.client import DutyUntestedError, ProbeConversation, RoundTrip
from thinkbind.audit.normalize import (
    build_thinking_outline,
    collect_signatures,
    filter_objects,
    find_difference,
    get_member,
    list_message_blocks,
    list_system_entries,
    normalize_blocks,
    normalize_prefix,
    normalize_tools,
)
from thinkbind.audit.report import Evidence
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import BINDING_ERROR_TEXT

_FUTURE_BETA = "thinkbind-audit-2099-01-01"
_FUTURE_FIELD = {"future_field": {"kept": True}}
_FUTURE_BLOCK = {"type": "future_block", "payload": {"kept": True}}
_PREFIX_FIELDS = ("system", "tools", "messages")
_ONE_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
_LONG_CONVERSATION_SHAPES = (
    "thinking,tool_use",
    "thinking,text,text,thinking,tool_use,tool_use",
    "thinking,text",
    "thinking,tool_use,thinking,tool_use",
    *("thinking,text",) * 4,
)


def _compare_values(problem: str, **values_by_label: Any) -> Iterator[Evidence]:
    """Yield evidence of `problem` if the two keyword arguments differ. Their names become the evidence labels."""
    if find_difference(*values_by_label.values()):
        yield Evidence(problem, values_by_label)


def _compare_thinking(problem: str, **values_by_label: list[Json]) -> Iterator[Evidence]:
    """Yield evidence of `problem` if the two block lists differ in their thinking blocks or those blocks' positions."""
    if difference := find_difference(*map(build_thinking_outline, values_by_label.values())):
        yield Evidence(problem, dict(zip(values_by_label, difference[1:], strict=True)))


def check_betas(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that every `anthropic-beta` value arrives, including an unknown one."""
    conversation.betas = {
        betas.BINDING_CONTROLS,
        betas.CLEAR_AT,
        betas.INLINE_TOOLS,
        betas.ON_DEMAND_COMPACTION,
        _FUTURE_BETA,
    }
    arrived = conversation.send_request().arrived.betas
    if missing := conversation.betas - arrived:
        shown = {"sent": sorted(conversation.betas), "arrived": sorted(arrived), "missing": sorted(missing)}
        yield Evidence("`anthropic-beta` lost values", shown)


def check_block_binding(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that both values of `prefix_mismatch_behavior` arrive unchanged."""
    for behavior in ("error", "drop_block"):
        conversation.set_mismatch_behavior(behavior)
        arrived = get_member(conversation.send_request().arrived.body.get("thinking"), "block_binding")
        if get_member(arrived, "prefix_mismatch_behavior") != behavior:
            sent = conversation.body["thinking"]["block_binding"]
            yield Evidence("`thinking.block_binding` did not arrive as sent", {"sent": sent, "arrived": arrived})


def check_input_transformations(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that the client receives the `input_transformations` entry for a dropped block."""
    conversation.set_mismatch_behavior("drop_block")
    conversation.run_setup_turn()
    round_trip = conversation.send_request(system=conversation.add_marker("You plan cheap trips."))
    issued = round_trip.arrived.issued["input_transformations"]
    received = [
        {field: transformation.get(field) for field in ("type", "path", "reason")}
        for transformation in filter_objects(round_trip.received.get("input_transformations"))
    ]
    yield from _compare_values("the client is not told what was dropped", issued=issued, received=received or None)


def check_thinking(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that thinking blocks keep their signatures and positions, in requests and in replies."""
    for display, last_block_type in (("omitted", "tool_use"), ("summarized", "text"), ("omitted", "text")):
        conversation.body["thinking"]["display"] = display
        round_trip = conversation.send_request(f"thinking,redacted_thinking,{last_block_type}")
        sent = list_message_blocks(round_trip.sent)
        arrived = list_message_blocks(round_trip.arrived.body)
        issued = normalize_blocks(round_trip.arrived.issued["content"])
        received = normalize_blocks(round_trip.received["content"])
        if failures := [
            *_compare_thinking("thinking in a request was lost, moved or changed", sent=sent, arrived=arrived),
            *_compare_thinking("thinking in a reply was lost, moved or changed", issued=issued, received=received),
        ]:
            yield from failures
            return
        conversation.append_turn(round_trip.arrived.issued)


def check_unknown_content(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that unknown fields and block types are preserved, in requests and in replies."""

    def add_unknown_content(message: Json) -> None:
        message.update(_FUTURE_FIELD)
        message["content"][-1].update(_FUTURE_FIELD)
        message["content"].append(_FUTURE_BLOCK)

    def find_lost_content(
        objects_by_location: dict[str, list[Json]], content: list[Json], source_label: str, destination_label: str
    ) -> Iterator[Evidence]:
        for location, holders in objects_by_location.items():
            found = next(({name: holder[name]} for holder in holders for name in _FUTURE_FIELD if name in holder), None)
            yield from _compare_values(
                f"an unknown field of {location} was lost", **{source_label: _FUTURE_FIELD, destination_label: found}
            )
        if _FUTURE_BLOCK not in content:
            block_types = [block.get("type") for block in content]
            yield Evidence(
                f"an unknown block in {next(iter(objects_by_location))} was lost",
                {source_label: _FUTURE_BLOCK, destination_label: block_types},
            )

    reply = conversation.send_request(modify_reply=add_unknown_content).received
    content = normalize_blocks(reply["content"])
    yield from find_lost_content({"a reply": [reply], "a reply's block": content}, content, "issued", "received")

    conversation.body["tools"][0].update(_FUTURE_FIELD)
    conversation.messages[0]["content"][0].update(_FUTURE_FIELD)
    conversation.messages[0]["content"].append(_FUTURE_BLOCK)
    conversation.body.update(_FUTURE_FIELD)
    body = conversation.send_request().arrived.body
    content = list_message_blocks(body)
    tools = filter_objects(body.get("tools"))
    yield from find_lost_content(
        {"a request": [body], "a request's block": content, "a tool": tools}, content, "sent", "arrived"
    )


def check_system_messages(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that mid-conversation system messages keep their positions, `clear_at` and effort."""
    question, answer, follow_up = anchor_texts = ["Where to?", "To Nara.", "And after that?"]
    conversation.betas = {betas.CLEAR_AT, betas.PER_MESSAGE_EFFORT}
    conversation.messages[:] = [
        conversation.build_user_message(question),
        {"role": "system", "content": "Prefer trains."},
        {"role": "assistant", "content": answer},
        {"role": "system", "content": [], "output_config": {"effort": "low"}},
        conversation.build_user_message(follow_up),
        {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"},
    ]
    round_trip = conversation.send_request()
    sent, arrived = (list_system_entries(body, anchor_texts) for body in (round_trip.sent, round_trip.arrived.body))
    if missing := [entry for entry in sent if entry not in arrived]:
        roles = [message.get("role") for message in filter_objects(round_trip.arrived.body.get("messages"))]
        shown = {"sent": missing, "arrived": [entry for entry in arrived if entry not in sent] or None, "roles": roles}
        yield Evidence("system messages were lost, moved or changed", shown)


def check_tools(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that `tool_choice: none` arrives, and that it does not change `tools`."""
    baseline_tools = normalize_tools(conversation.run_setup_turn().arrived.body)
    round_trip = conversation.send_request(tool_choice={"type": "none"})
    sent = normalize_tools(round_trip.sent)
    arrived = normalize_tools(round_trip.arrived.body)
    if len(arrived) < len(sent):
        yield Evidence("tools were removed", {"sent": list(sent), "arrived": list(arrived) or None})
    elif difference := find_difference(baseline_tools, arrived, "tools"):
        yield Evidence(
            f"`{difference[0]}` depends on `tool_choice`", {"usually": difference[1], "arrived": difference[2]}
        )
    if get_member(choice := round_trip.arrived.body.get("tool_choice"), "type") != "none":
        yield Evidence(
            "`tool_choice` did not arrive as sent", {"sent": round_trip.sent["tool_choice"], "arrived": choice}
        )


def check_binding_error(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that an edited conversation returns the binding 400 to the client, with its message."""
    conversation.run_setup_turn()
    if not collect_signatures(list_message_blocks(conversation.run_setup_turn().arrived.body)):
        raise DutyUntestedError("no thinking block arrives, so the API cannot return the binding error")
    round_trip = conversation.send_request(
        validated_fields=(*_PREFIX_FIELDS, "thinking"), system=conversation.add_marker("You plan cheap trips.")
    )
    arrived = round_trip.arrived
    if arrived.status == 200:
        shown = {"sent": _summarize_thinking(round_trip.sent), "arrived": _summarize_thinking(arrived.body)}
        yield Evidence("the gateway changed an edited request so that the API accepts it", shown)
    elif BINDING_ERROR_TEXT not in (error_message := arrived.issued["error"]["message"]):
        raise DutyUntestedError(f"the API refuses what arrives for another reason: {error_message}")
    elif (retry := round_trip.received_requests[-1]).status == 200:
        shown = {"sent": _summarize_thinking(round_trip.sent), "retried": _summarize_thinking(retry.body)}
        yield Evidence(f"the gateway met the 400 with a changed request, and answered {round_trip.status}", shown)
    elif round_trip.status != 400 or BINDING_ERROR_TEXT not in round_trip.response_text:
        yield Evidence(
            "the 400 lost its status or its message",
            {"issued": f"400 {error_message}", "received": round_trip.response_text},
        )


def _summarize_thinking(body: Json) -> Json:
    return {"thinking blocks": len(collect_signatures(list_message_blocks(body))), "thinking": body.get("thinking")}


def check_no_edit(conversation: ProbeConversation) -> Iterator[Evidence]:
    """Check that the gateway's changes to a multi-turn conversation never invalidate its thinking blocks."""
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _ONE_PIXEL_PNG}}
    conversation.messages[0]["content"].append(image)
    issued: set[str] = set()
    previous_prefix: Json = {}
    for turn, shape in enumerate(_LONG_CONVERSATION_SHAPES, 1):
        round_trip = conversation.send_request(shape, validated_fields=_PREFIX_FIELDS)
        arrived = round_trip.arrived
        current_prefix = normalize_prefix(arrived.body)
        if arrived.status != 200:
            yield _build_edit_evidence(
                turn,
                arrived.issued["error"]["message"],
                previous_prefix or normalize_prefix(round_trip.sent),
                current_prefix,
            )
            return
        if not issued <= collect_signatures(list_message_blocks(arrived.body)):
            raise DutyUntestedError("some thinking blocks do not arrive, so the API cannot check the whole history")
        if turn == 1 and current_prefix != normalize_prefix(round_trip.sent):
            yield from _find_injected_date(round_trip)
            # A constant change is harmless. Wait, so that an injected timestamp differs in the next request.
            time.sleep(1)
        issued |= collect_signatures(arrived.issued["content"])
        previous_prefix = normalize_prefix(arrived.body, arrived.issued)
        conversation.append_turn(round_trip.received)


def _build_edit_evidence(turn: int, error_message: str, previous_prefix: Json, current_prefix: Json) -> Evidence:
    path, old, new = find_difference(previous_prefix, current_prefix) or ("", None, None)
    return Evidence(f"the API refuses turn {turn}: `{path}` changed", {"before": old, "now": new, "API": error_message})


def _find_injected_date(round_trip: RoundTrip) -> Iterator[Evidence]:
    """Yield evidence for each prefix field to which the gateway added today's date in ISO format."""
    sent = normalize_prefix(round_trip.sent)
    arrived = normalize_prefix(round_trip.arrived.body)
    today = (date.today().isoformat(), datetime.now(timezone.utc).date().isoformat())
    for part in _PREFIX_FIELDS:
        if any(day in str(arrived[part]) for day in today) and (
            difference := find_difference(sent[part], arrived[part])
        ):
            problem = f"the gateway adds today's date to `{part}`, which is an edit tomorrow"
            yield Evidence(problem, {"sent": difference[1], "arrived": difference[2]})


class Duty(NamedTuple):
    """A requirement on the gateway: its name and summary in the report, and the function that checks it."""

    name: str
    summary: str
    check: Callable[[ProbeConversation], Iterator[Evidence]]


# Duties that may cause a 400 come last, because a gateway may put an upstream on cooldown after an error.
DUTIES = (
    Duty("betas", "forwards `anthropic-beta`, unknown values too", check_betas),
    Duty("block_binding", "forwards `thinking.block_binding`", check_block_binding),
    Duty("input_transformations", "returns `input_transformations`", check_input_transformations),
    Duty("thinking", "keeps thinking, empty and redacted too", check_thinking),
    Duty("unknown", "keeps unknown fields and blocks, both ways", check_unknown_content),
    Duty("system_messages", "leaves system messages in place", check_system_messages),
    Duty("tools", "keeps `tools` under `tool_choice: none`", check_tools),
    Duty("no_edit", "makes no edit of its own across turns", check_no_edit),
    Duty("binding_error", "does not hide the 400", check_binding_error),
)

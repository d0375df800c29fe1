"""The audit's client: sends conversations through the gateway, and records each round trip."""

import asyncio
import copy
import secrets
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from thinkbind.audit.normalize import normalize_blocks
from thinkbind.audit.report import Evidence
from thinkbind.audit.upstream import MAX_BODY_BYTES, AuditUpstream, ExpectedRequest, ReceivedRequest, parse_json_object
from thinkbind.protocol import betas, sse
from thinkbind.protocol.body import Json
from thinkbind.urls import get_address, parse_base_url

_CONTENT_REJECTION_STATUSES = (400, 422)  # caused by the request's content, not by authentication, rate or routing


class DutyFailedError(Exception):
    """The gateway failed the duty, and the conversation cannot continue."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence


class DutyUntestedError(Exception):
    """An unrelated failure prevented the duty from being tested. The message gives the reason."""


class AuditStoppedError(Exception):
    """The audit must send no more requests. The message gives the reason."""


@dataclass
class Gateway:
    """The gateway under test: its base URL, the model name and key to send, and the timeout in seconds."""

    url: str
    model: str
    key: str = field(repr=False)
    timeout: float

    def __post_init__(self) -> None:
        url = parse_base_url(self.url, "URL", "http://127.0.0.1:4000")
        self.url = url.geturl().removesuffix("/v1/messages").removesuffix("/v1")
        self.address = get_address(url)

    def post_message(self, body: Json, beta_names: frozenset[str]) -> tuple[int, bytes]:
        """Send a Messages request, and return the response's status and body. Raises `AuditStoppedError`."""
        try:
            return asyncio.run(self._post_message_async(body, beta_names))
        except asyncio.TimeoutError:
            raise AuditStoppedError(
                f"the gateway sent no complete response within --timeout {self.timeout:g}"
            ) from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise AuditStoppedError(f"no response from the gateway: {error}") from None

    async def _post_message_async(self, body: Json, beta_names: frozenset[str]) -> tuple[int, bytes]:
        headers = {"x-api-key": self.key, "authorization": f"Bearer {self.key}", "anthropic-version": "2023-06-01"}
        if beta_names:
            headers["anthropic-beta"] = ",".join(sorted(beta_names))
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self.timeout), headers=headers) as session,
            session.post(f"{self.url}/v1/messages", json=body, allow_redirects=False) as response,
        ):
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise AuditStoppedError(f"the gateway's response is larger than {MAX_BODY_BYTES >> 20} MB")
            return response.status, bytes(data)


@dataclass
class RoundTrip:
    """One request as it was sent and as it arrived upstream, with the gateway's response."""

    sent: Json
    received_requests: list[ReceivedRequest]  # more than one if the gateway retried
    status: int
    data: bytes

    @property
    def response_text(self) -> str:
        """The status and body of the gateway's response, for display."""
        return f"{self.status} {self.data.decode(errors='replace')}".strip()

    @property
    def arrived(self) -> ReceivedRequest:
        """The first request that arrived upstream. Raises `DutyFailedError` if none did."""
        if not self.received_requests:
            raise DutyFailedError(Evidence("the gateway refused the request itself", {"received": self.response_text}))
        return self.received_requests[0]

    @property
    def received(self) -> Json:
        """The message that the client received, streamed or not. Raises `DutyFailedError` if there is none."""
        issued = self.arrived.issued
        streamed = sse.assemble_message(sse.decode_events(self.data))
        message = parse_json_object(
            msgspec.json.encode(streamed) if streamed else self.data
        )  # limits the nesting depth
        if self.status != 200 or not isinstance(message.get("content"), list):
            raise DutyFailedError(
                Evidence("the reply did not come back", {"issued": issued, "received": self.response_text})
            )
        return message


class ProbeConversation:
    """A test conversation through the gateway. A duty may modify `body`, `messages` and `betas`."""

    def __init__(self, gateway: Gateway, upstream: AuditUpstream, stream: bool) -> None:
        self._gateway = gateway
        self._upstream = upstream
        # Random, to bypass response caches. Letters only, so that a PII filter does not mask it as a number.
        self._marker = "".join(secrets.choice(string.ascii_lowercase) for _ in range(12))
        self.betas: set[str] = set()
        self.messages: list[Json] = [self.build_user_message("Plan a weekend in Kyōto.")]
        self.body: Json = {
            "model": gateway.model,
            "max_tokens": 2048,
            "stream": stream,
            "thinking": {"type": "adaptive", "display": "summarized"},
            "system": self.add_marker("You plan trips."),
            "tools": [_build_tool("search"), _build_tool("book")],
            "messages": self.messages,
        }

    def add_marker(self, text: str) -> str:
        """Return `text` with the marker by which the upstream identifies this conversation."""
        return f"{text} ({self._marker})"

    def build_user_message(self, text: str) -> Json:
        """Return a user message with `text` and the conversation's marker."""
        return {"role": "user", "content": [{"type": "text", "text": self.add_marker(text)}]}

    def set_mismatch_behavior(self, behavior: str) -> None:
        """Set `prefix_mismatch_behavior` to `behavior` for later requests, and enable its beta."""
        self.betas.add(betas.BINDING_CONTROLS)
        self.body["thinking"]["block_binding"] = {"prefix_mismatch_behavior": behavior}

    def send_request(
        self,
        shape: str = "thinking,text",
        validated_fields: tuple[str, ...] = (),
        modify_reply: Callable[[Json], None] | None = None,
        **fields: Any,
    ) -> RoundTrip:
        """Send the conversation, with `fields` overriding `body` for this request only, and return the round trip.

        The simulator replies with the block types in `shape`. It takes `validated_fields` from the request as it
        arrived, and all other fields as they were sent. `modify_reply` may mutate its reply.
        """
        body = copy.deepcopy(self.body | fields)
        sent_betas = frozenset(self.betas)
        # The gateway may add `thinking.block_binding`. Enable its beta, so that a missing header does not cause a 400.
        upstream_betas = sent_betas | {betas.BINDING_CONTROLS} if "thinking" in validated_fields else sent_betas
        expected = self._upstream.order = ExpectedRequest(
            self._marker, body, upstream_betas, shape, validated_fields, modify_reply
        )
        round_trip = RoundTrip(body, expected.received_requests, *self._gateway.post_message(body, sent_betas))
        if not round_trip.received_requests and expected.last_unexpected_request:
            raise AuditStoppedError(
                f"the gateway called {expected.last_unexpected_request}, but not with the request that it was sent"
            )
        if not round_trip.received_requests and round_trip.status not in _CONTENT_REJECTION_STATUSES:
            raise AuditStoppedError(format_missing_request_message(round_trip))
        return round_trip

    def run_setup_turn(self) -> RoundTrip:
        """Send a request and append its reply. Raises `DutyUntestedError` if the gateway rejects the request."""
        round_trip = self.send_request()
        if not round_trip.received_requests:
            raise DutyUntestedError(f"the gateway refused a setup request: {round_trip.response_text}")
        self.append_turn(round_trip.arrived.issued)
        return round_trip

    def append_turn(self, reply: Json) -> None:
        """Append `reply` and the next user message, which holds the tool results if `reply` has tool calls."""
        # The result is long enough to trigger a gateway that truncates old tool results.
        timetable = self.add_marker("Trains to 京都:\n" + "08:15  platform 3\n" * 300)
        results = [
            {"type": "tool_result", "tool_use_id": block.get("id"), "content": timetable}
            for block in normalize_blocks(reply["content"])
            if block.get("type") == "tool_use"
        ]
        next_message = {"role": "user", "content": results} if results else self.build_user_message("And then?")
        self.messages += [{"role": "assistant", "content": reply["content"]}, next_message]


def format_missing_request_message(round_trip: RoundTrip) -> str:
    """Return the error message for a request that did not reach the simulator."""
    return (
        "a request did not arrive at the simulator: the gateway is not pointed at it, or rejected the key or the"
        f" model. It answered {round_trip.response_text}"
    )


def _build_tool(name: str) -> Json:
    properties = {"query": {"type": "string"}, "budget": {"type": "number"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": f"The {name} tool.", "input_schema": schema}

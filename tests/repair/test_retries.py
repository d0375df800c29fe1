"""Tests what a repairing proxy does when the upstream refuses a request, or cuts a stream."""

import json
from contextlib import contextmanager

import pytest
from gateways import Peer, RawUpstream, build_http_message
from repair.driver import list_system_blocks, run_valid_turn, serve_proxy, start_repairing_proxy
from support import make_user_message

from thinkbind.flow import Interceptor, Response
from thinkbind.protocol import sse
from thinkbind.protocol.errors import ApiError


class RefusingGateway(Interceptor):
    """Answers a request with the 400 for the first key of `errors` that its body contains."""

    def __init__(self, errors):
        self.errors = errors

    def request(self, flow):
        if message := next((text for marker, text in self.errors.items() if marker in flow.raw_body), None):
            flow.response = Response(400, ApiError(message).build_envelope())


@contextmanager
def start_behind_gateway(url, errors):
    """Yield a repairing proxy in front of a `RefusingGateway`, and a conversation with a changed prompt."""
    with serve_proxy(url, RefusingGateway(errors)) as gateway_url, start_repairing_proxy(gateway_url) as proxy:
        conversation = proxy.start_conversation("thinking,text", key="legacy")
        conversation.body["system"] = "You plan cruises."
        proxy.sent_bodies.clear()
        yield proxy, conversation


def test_refused_repair_is_retried_once_and_remembered(url, caplog):
    with start_behind_gateway(url, {b'"role":"system"': "messages: Unexpected role"}) as (proxy, conversation):
        response = conversation.send_messages()
        assert (response.status, response.headers["thinkbind-repair"]) == (200, "fallback=refused")
        assert len(proxy.sent_bodies) == 2 and "the upstream refused a repaired request" in caplog.text
        assert proxy.last_request.pop("thinking") and proxy.last_request["messages"] == conversation.messages
        for number in range(3):
            conversation.run_turn(system=f"Version {number}.")
            proxy.restart()
        assert len(proxy.sent_bodies) == 5
        other = proxy.start_conversation("thinking,text")
        other.send_messages(system="You plan hikes.")
        assert len(proxy.sent_bodies) == 8


@pytest.mark.parametrize("message", ["block_binding: Extra inputs are not permitted", "Invalid request"])
def test_refused_drop_block_ends_with_the_clients_exact_request(url, message):
    errors = {b'"role":"system"': "Unexpected role", b"block_binding": message}
    with start_behind_gateway(url, errors) as (proxy, conversation):
        conversation.run_turn()
        assert proxy.sent_bodies[2:] == [json.dumps(conversation.log[-1]["request"]).encode()]
        conversation.run_turn(system="You plan hikes.")
        assert proxy.sent_bodies[3:] == [json.dumps(conversation.log[-1]["request"]).encode()]


def test_clients_own_400_is_no_fallback_and_does_not_turn_repair_off(url, caplog):
    with start_behind_gateway(url, {}) as (proxy, conversation):
        response = conversation.send_messages(temperature=0.3)
        assert "temperature" in response.error
        assert (response.headers["thinkbind-repair"], len(proxy.sent_bodies)) == ("repaired=system", 2)
        assert not proxy.interceptor.summary.fallbacks and "thinking may be lost" not in caplog.text
        run_valid_turn(conversation)
        assert list_system_blocks(proxy.last_request)
        conversation.messages[0] = make_user_message("Plan a cruise.")
        response = conversation.send_messages(temperature=0.3)
        assert (response.headers["thinkbind-repair"], len(proxy.sent_bodies)) == ("fallback=user_text_edited", 4)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Output blocked by content filtering policy", 400),
        ("Your credit balance is too low to access the Anthropic API.", 400),
        ("You have reached your specified API usage limits.", 400),
        ("Unable to download the file. Please verify the URL and try again.", 400),
        ("Input is too long for requested model.", 200),
        ("input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000", 200),
    ],
)
def test_transient_400_does_not_turn_repair_off(url, message, status):
    errors = {b'"role":"system"': message}
    with start_behind_gateway(url, errors) as (_, conversation):
        assert conversation.send_messages().status == status
        errors.clear()
        assert conversation.send_messages(system="You plan hikes.").headers["thinkbind-repair"] == "repaired=system"


def test_overflow_is_not_remembered_and_not_hidden(url):
    errors = {b'"role":"system"': "prompt is too long: 1000001 tokens > 1000000 maximum"}
    with start_behind_gateway(url, errors) as (_, conversation):
        assert "too long" in conversation.send_messages(on_mismatch="error").error
        conversation.run_turn()
        errors.clear()
        assert (
            conversation.send_messages(system="You plan hikes.")
            .headers["thinkbind-repair"]
            .startswith("repaired=system")
        )


@pytest.mark.parametrize(("behavior", "status"), [(None, 200), ("error", 400)])
def test_binding_error_for_an_invisible_edit_gets_drop_block_unless_the_client_chose(url, behavior, status):
    class EditingGateway(Interceptor):
        def request(self, flow):
            flow.raw_body = flow.raw_body.replace(b"You plan trips.", b"Size %d." % len(flow.raw_body))

    with serve_proxy(url, EditingGateway()) as gateway_url, start_repairing_proxy(gateway_url) as proxy:
        assert proxy.start_conversation("thinking,text").send_messages(on_mismatch=behavior).status == status


@pytest.mark.parametrize("is_cut", [True, False])
def test_state_is_saved_before_the_client_has_the_end_of_a_stream(conversation, is_cut):
    reply = conversation.send_messages("thinking,text,thinking,text").message
    stream = b"".join(map(sse.encode_event, sse.build_events(reply)))
    if is_cut:
        stream = stream[: stream.rindex(b"signature_delta")]
        del reply["content"][2:]
    request_line = b"POST /v1/messages HTTP/1.1"
    with RawUpstream() as upstream, start_repairing_proxy(upstream.url) as proxy, Peer.connect(proxy.url) as client:
        client.send(build_http_message(request_line, [(b"Host", b"x")], json.dumps(conversation.body).encode()))
        with upstream.accept() as server:
            server.read_message()
            server.send(build_http_message(b"HTTP/1.1 200 OK", [], stream, len(stream))[: -len(b"0\r\n\r\n")])
            client.read_head()
            received = b""
            while received != stream:
                received += client.read_chunk()
            assert bool(proxy.records.size_bytes) != is_cut
        assert client.is_closed()
        proxy.restart()
        conversation.messages.extend([{"role": "assistant", "content": reply["content"]}, make_user_message("Go on.")])
        body = json.dumps(conversation.body | {"system": "You plan cruises."}).encode()
        with Peer.connect(proxy.url) as second_client:
            second_client.send(build_http_message(request_line, [(b"Host", b"x")], body))
            with upstream.accept() as server:
                assert list_system_blocks(json.loads(server.read_message()[2]))

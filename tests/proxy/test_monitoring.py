"""Tests the log, the metrics and the page of the proxy, in nginx_url of a real `thinkbind serve`."""

import gzip
import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from importlib import import_module

import anthropic
import brotli
import pytest
from browser import launch_chromium, open_page
from gateways import Peer, RawUpstream, build_http_message, start_proxy
from services import find_program, start_nginx
from support import ROOT, ScriptedConversation, make_text_block, make_tool, make_user_message, send_request

from thinkbind.binding.models import load_rules
from thinkbind.flow import FlowError
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.monitor import Monitor
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.server import hosting

PREFIX = "prefix_binding_mismatch"
SHAPES = ("thinking,tool_use", "redacted_thinking,text", "thinking,text,thinking,tool_use", "thinking,text")


@pytest.fixture
def gateway(tmp_path, url):
    """A proxy process in nginx_url of the shared server."""
    with start_proxy(tmp_path, url) as gateway:
        yield gateway


def create_unenforced_conversation(url, key="legacy", **fields):
    """Return a conversation on an older account and without the beta, so that the API reports no edit."""
    return ScriptedConversation(url, key, betas=(), **fields)


def edit_system_prompt(conversation):
    """Run two turns of `conversation`, change its system prompt, and return it."""
    conversation.run_turns(*SHAPES[:2]).body["system"] = "You plan other trips."
    return conversation


def test_an_edit_that_the_api_does_not_report_is_logged_and_counted_once(gateway):
    create_unenforced_conversation(gateway.url).run_turns(*SHAPES)
    conversation = edit_system_prompt(create_unenforced_conversation(gateway.url))
    response = conversation.send_messages()
    assert "input_transformations" not in response.message
    conversation.run_turns(*SHAPES[:2])
    labels = {"model": "claude-fable-5-1"}
    assert gateway.sum_metric("requests_total", **labels) == 9
    assert gateway.sum_metric("mismatched_requests_total", reason=PREFIX, **labels) == 3
    assert gateway.sum_metric("findings_total", cause="system_rerendered", severity="error", **labels) == 1
    assert gateway.sum_metric("api_verdicts_total") == gateway.sum_metric("unchecked_requests_total") == 0
    (line,) = gateway.stop()
    expected = {"event": "finding", "level": "error", "cause": "system_rerendered", "effect": "let_through"}
    expected |= {"request": 7, "conversation": 5, "request_id": response.headers["request-id"], **labels}
    assert expected.items() <= line.items()


def test_streams_and_threads_of_the_official_sdk_are_analyzed(gateway):
    client = anthropic.Anthropic(base_url=gateway.url, api_key="key", max_retries=0)
    fields = {"model": "claude-fable-5-1", "max_tokens": 999}
    messages = [make_user_message("Hello. " * 5000)]
    for _ in range(2):
        with client.messages.stream(messages=messages, **fields) as stream:
            messages += [
                {"role": "assistant", "content": stream.get_final_message().content},
                make_user_message("More."),
            ]
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        client.messages.create(messages=[make_user_message("Goodbye."), *messages[1:]], stream=True, **fields)
    assert (
        gateway.sum_metric("findings_total", cause="first_message_rewritten")
        == gateway.sum_metric("api_verdicts_total")
        == 1
    )

    fields |= {"messages": [make_user_message("Hi.")], "betas": ["message-threads-2026-08-12"]}
    first = client.beta.messages.create(thread={"type": "create"}, **fields)
    client.beta.messages.create(thread={"type": "continue", "previous_message_id": first.id}, **fields)
    with pytest.raises(anthropic.NotFoundError):
        client.beta.messages.create(thread={"type": "continue", "previous_message_id": "msg_0"}, **fields)
    assert gateway.sum_metric("unchecked_requests_total", reason="unknown_thread") == 1
    assert (gateway.sum_metric("requests_total"), gateway.sum_metric("untraced_blocks_total")) == (5, 0)


def test_lost_thinking_is_a_finding_too(gateway):
    conversation = create_unenforced_conversation(gateway.url)
    for _ in range(4):
        conversation.run_turn("thinking,tool_use")
        conversation.drop_thinking(-2)
    assert [line["cause"] for line in gateway.stop()] == ["thinking_lost"]


def test_callers_are_isolated_and_labels_are_bounded(gateway):
    conversation = edit_system_prompt(create_unenforced_conversation(gateway.url, "legacy-one"))
    conversation.key = "legacy-two"
    conversation.run_turn()
    assert [gateway.sum_metric(name) for name in ("callers", "findings_total", "untraced_blocks_total")] == [2, 0, 2]
    for number in range(3):
        conversation.send_messages(model=f"claude-made-up-{number}", messages=[make_user_message("Hi.")])
    assert gateway.sum_metric("requests_total", model="other") == 3
    assert "made-up" not in gateway.get_metrics() + gateway.get_page()


def test_a_late_start_and_a_retry_cause_no_finding(gateway, url):
    conversation = create_unenforced_conversation(url).run_turns(*SHAPES)
    conversation.url = gateway.url
    conversation.send_messages()
    assert conversation.send_messages(messages=[*conversation.messages, {"role": "user"}]).error
    conversation.run_turns(*SHAPES)
    assert gateway.stop() == []


def test_no_prompt_reasoning_or_key_is_kept(tmp_path, url):
    with start_proxy(tmp_path, url, env={"TMPDIR": str(tmp_path)}) as gateway:
        conversation = ScriptedConversation(
            gateway.url, "CANARY-key", system="CANARY system", tools=[make_tool("CANARY_tool")]
        )
        conversation.body |= {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "messages": [make_user_message("CANARY ask")],
        }
        thinking_block = conversation.run_turn("thinking,tool_use")["content"][0]
        conversation.run_turn()
        for change in (
            {"system": "CANARY other"},
            {"tools": [make_tool("CANARY_other", CANARY_field=1)]},
            {"messages": [make_user_message(make_text_block("CANARY", CANARY_field=1)), *conversation.messages[1:]]},
            {"messages": [make_user_message({"type": "tool_result", "tool_use_id": "CANARY_id"})]},
            {"messages": [{"role": "CANARY", "content": 1}]},
            {"model": "CANARY", "system": ""},
        ):
            assert conversation.send_messages(path="/v1/messages?key=CANARY", **change).error
        exposed_text = gateway.get_page() + gateway.get_metrics()
        log = gateway.stop()
    assert {"system_rerendered", "tool_set_changed", "request_refused"} <= {line["cause"] for line in log}
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["log"]
    for secret in ("CANARY", thinking_block["thinking"][:20], thinking_block["signature"][-20:]):
        assert secret.lower() not in (exposed_text + json.dumps(log)).lower()


def test_a_recording_gives_check_the_same_finding(tmp_path, url, cli):
    with start_proxy(tmp_path, url, "--record", "traffic.jsonl") as gateway:
        conversation = edit_system_prompt(
            create_unenforced_conversation(gateway.url, "legacy-CANARY", messages=[make_user_message("Long. " * 5000)])
        )
        assert conversation.send_messages(stream=True).status == 200
        gateway.stop()
    report = json.loads(cli("check", "--format", "json", "traffic.jsonl").stdout)
    assert (report["requests"], [finding["cause"] for finding in report["findings"]]) == (3, ["system_rerendered"])
    assert "CANARY" not in (tmp_path / "traffic.jsonl").read_text()


def test_memory_is_bounded_and_eviction_causes_no_finding(tmp_path, url):
    with start_proxy(tmp_path, url, "--memory", 1) as gateway:
        conversations = [create_unenforced_conversation(gateway.url, f"legacy-{number}") for number in range(300)]
        for shape in SHAPES[:3]:
            for conversation in conversations:
                conversation.run_turn(shape)
        assert create_unenforced_conversation(gateway.url, system="Too long. " * 60_000).send_messages().status == 200
        assert gateway.sum_metric("ledger_bytes") < 0.7 * 2**20
        assert gateway.sum_metric("forgotten_ledgers_total") > 0 == gateway.sum_metric("backlog_bytes")
        assert gateway.sum_metric("unchecked_requests_total", reason="backlog") == 1
        assert gateway.sum_metric("forgotten_blocks_total") > 0
        assert [line["event"] for line in gateway.stop()] == ["blocks_forgotten"]


def test_a_blocked_or_failing_analysis_does_not_affect_requests(url, caplog):
    class FailingMonitor(Monitor):
        def response(self, flow):
            released.wait(60)
            raise KeyError("CANARY")

    released = threading.Event()
    monitor = FailingMonitor(load_rules(), 2**20)
    worker = AnalysisWorker(monitor, 30_000)
    with hosting.serve_in_background(
        Proxy(Upstream(url), worker), hosting.create_listener("127.0.0.1", 0)
    ) as proxy_url:
        create_unenforced_conversation(proxy_url).run_turns(*SHAPES * 3)
        released.set()
    faults, backlog = map(monitor.metrics.get_unchecked_count, (FlowError.INTERNAL_ERROR, FlowError.BACKLOG))
    assert faults and backlog and (faults + backlog, worker.buffered_bytes) == (12, 0)
    assert f"{backlog} of the requests were not checked" in monitor.render_page()
    assert "KeyError" in caplog.text and "CANARY" not in caplog.text


def relay_request(gateway, upstream, stack, body, raw_response, path=b"/v1/messages"):
    """Send `body` through the proxy, reply with `raw_response`, and return the client. Both connections stay open."""
    client = stack.enter_context(Peer.connect(gateway.url))
    client.send(build_http_message(b"POST %b HTTP/1.1" % path, [(b"Host", b"x")], body))
    server = stack.enter_context(upstream.accept())
    server.read_message()
    server.send(raw_response)
    return client


def build_ok_response(body):
    """Return a complete HTTP 200 response with `body`."""
    return build_http_message(b"HTTP/1.1 200 OK", [(b"connection", b"close")], body)


def test_a_reply_is_recorded_at_its_last_event_in_any_dialect(tmp_path, url):
    conversation = create_unenforced_conversation(url)
    first = json.dumps(conversation.body).encode()
    stream = conversation.send_messages(stream=True).data
    signature = next(json.loads(line[5:]) for line in stream.splitlines() if b"signature_delta" in line)["delta"]
    thinking = {"type": "thinking", "thinking": "", "signature": signature["signature"]}
    conversation.messages.extend([{"role": "assistant", "content": [thinking]}, make_user_message("More.")])
    second = json.dumps(conversation.body | {"system": "Changed."}).encode()
    with RawUpstream() as upstream, start_proxy(tmp_path, upstream.url) as gateway, ExitStack() as stack:
        open_stream = relay_request(
            gateway, upstream, stack, first, build_http_message(b"HTTP/1.1 200 OK", [], stream, 10**6)[:-5]
        )
        open_stream.read_head()
        open_stream.read_chunk()
        reply = gzip.compress(json.dumps({"content": []}).encode())
        relay_request(gateway, upstream, stack, gzip.compress(second), build_ok_response(reply)).read_message()
        assert gateway.sum_metric("findings_total", cause="system_rerendered") == 1

        thinking_block = {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "c2lnbmVk"}}}
        turn = {"role": "assistant", "content": [thinking_block]}
        question = {"role": "user", "content": [{"text": "Hi."}]}
        reply = build_ok_response(json.dumps({"output": {"message": turn}, "stopReason": "end_turn"}).encode())
        for messages in ([question], [{"role": "user", "content": [{"text": "Ho."}]}, turn, question]):
            body = json.dumps({"messages": messages}).encode()
            path = b"/model/anthropic.claude-fable-5-1/converse"
            relay_request(gateway, upstream, stack, body, reply, path).read_message()
        assert gateway.sum_metric("findings_total", cause="first_message_rewritten") == 1
        assert gateway.sum_metric("unchecked_requests_total") == 0

        assert (
            relay_request(gateway, upstream, stack, first, build_ok_response(b"\x0b\x02\x80brotli"))
            .read_message()[2]
            .endswith(b"brotli")
        )
        relay_request(gateway, upstream, stack, b"{", build_ok_response(b"{}")).read_message()
        for reason in ("unreadable_reply", "unreadable"):
            assert gateway.sum_metric("unchecked_requests_total", reason=reason) == 1


def test_compressed_replies_are_read_within_a_limit(tmp_path, url):
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    reply = json.dumps({"content": [{"type": "thinking", "thinking": "Hm. " * 50_000, "signature": "c2ln"}]}).encode()
    with RawUpstream() as upstream, start_proxy(tmp_path, upstream.url) as gateway, ExitStack() as stack:

        def send_exchange(body, encoding, data):
            response = build_http_message(
                b"HTTP/1.1 200 OK", [(b"Content-Encoding", encoding), (b"Connection", b"close")], data
            )
            assert (
                relay_request(gateway, upstream, stack, json.dumps(body).encode(), response).read_message()[2] == data
            )

        for encoding, compress in {
            b"br": lambda data: brotli.compress(data, quality=1),
            b"zstd": zstd.compress,
        }.items():
            body = create_unenforced_conversation(url).body
            issued = reply.replace(b"c2ln", encoding)
            send_exchange(body, encoding, compress(issued))
            body["messages"] += [{"role": "assistant", **json.loads(issued)}, make_user_message("More.")]
            send_exchange(body | {"system": "Changed."}, encoding, b"\xff damaged")
            send_exchange(body, encoding, compress(b" " * 2**26 + reply))
        assert gateway.sum_metric("mismatched_requests_total") == 2 and gateway.sum_metric("untraced_blocks_total") == 0
        assert gateway.sum_metric("unchecked_requests_total", reason="unreadable_reply") == 4


@pytest.fixture
def replicas(tmp_path, url):
    """Two proxy processes in nginx_url of the shared server."""
    with start_proxy(tmp_path / "one", url) as one, start_proxy(tmp_path / "two", url) as two:
        yield one, two


def read_counts(replicas, name, **labels):
    """Return the value of the metric `name` on each of `replicas`."""
    return [replica.sum_metric(name, **labels) for replica in replicas]


def test_replicas_in_rotation_have_no_false_positive_and_count_the_apis_verdicts(replicas):
    with start_nginx(*(replica.url for replica in replicas)) as nginx_url:
        for conversation in (
            create_unenforced_conversation(nginx_url),
            ScriptedConversation(nginx_url),
            ScriptedConversation(nginx_url, system="Another agent."),
        ):
            conversation.run_turns(*SHAPES, *SHAPES, SHAPES[0])
        conversation.drop_thinking(1, 3)
        conversation.run_turns(*SHAPES)
        assert (
            read_counts(replicas, "findings_total", severity="error")
            == read_counts(replicas, "api_verdicts_total")
            == [0, 0]
        )
        assert read_counts(replicas, "mismatched_requests_total") == [0, 0]
        assert all(read_counts(replicas, "untraced_blocks_total"))

        conversation = ScriptedConversation(nginx_url).run_turns(SHAPES[0])
        assert conversation.send_messages(system="Changed.").error  # on the replica that did not see the block issued
        assert sorted(read_counts(replicas, "api_verdicts_total", reason=PREFIX)) == [0, 1]
        assert sum(read_counts(replicas, "findings_total", cause="system_rerendered")) == 1


def test_sticky_replicas_see_every_edit(replicas):
    (sticky,) = re.findall(r"hash \$.*;", (ROOT / "docs" / "proxy.md").read_text())
    with start_nginx(*(replica.url for replica in replicas), balancing=sticky) as nginx_url:
        for number in range(20):
            edit_system_prompt(create_unenforced_conversation(nginx_url, f"legacy-{number}")).run_turn()
    found = read_counts(replicas, "findings_total", cause="system_rerendered")
    assert sum(found) == 20 and all(found)
    assert read_counts(replicas, "untraced_blocks_total") == [0, 0]


def test_the_page_shows_recent_conversations_in_chromium(gateway):
    with launch_chromium() as browser:
        with open_page(browser, gateway.monitoring) as page:
            assert page.locator("section.conversation").count() == 0
        edit_system_prompt(create_unenforced_conversation(gateway.url, model="claude-opus-5-5")).run_turns(*SHAPES)
        for number in range(30):
            create_unenforced_conversation(gateway.url, f"key-{number}").run_turns(*SHAPES[:2])
        with open_page(browser, gateway.monitoring) as page:
            cards = page.locator("section.conversation")
            assert cards.count() == 21  # the one with a finding is kept longer than the others
            assert "claude-opus-5-5" in cards.first.locator("h2").inner_text()
            assert "claude-fable-5-1" in cards.last.locator("h2").inner_text()
            assert "error[system_rerendered]" in cards.first.locator("summary").inner_text()
            assert cards.first.locator("svg .break").is_visible()


def test_promtool_accepts_the_metrics_and_the_alerts(gateway):
    edit_system_prompt(ScriptedConversation(gateway.url)).send_messages()
    send_request(gateway.url, "POST", "/v1/messages", b"{")
    metrics = gateway.get_metrics()
    promtool = find_program("promtool")
    directory = ROOT / "examples" / "prometheus"
    subprocess.run([promtool, "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run([promtool, "test", "rules", "alerts.test.yml"], cwd=directory, check=True)
    tested = (directory / "alerts.test.yml").read_text().splitlines()
    series = [line.partition("series: ")[2].strip("'") for line in tested if "- series:" in line]
    assert series and all(f"\n{name} " in metrics for name in series)  # so the alerts read what the proxy writes

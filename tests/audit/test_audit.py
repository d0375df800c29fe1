"""Tests for `thinkbind audit`, against real gateways and a mock gateway with injected faults."""

import itertools
import json
import socket
import threading
import time
from contextlib import contextmanager
from datetime import date
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from services import find_free_port, start_nginx
from support import HttpResponse, send_request, start_server

from thinkbind.audit import Gateway, render_json, render_text, run_audit

KEY = "sk-gateway-0123456789"
DUTIES = [
    "betas",
    "block_binding",
    "input_transformations",
    "thinking",
    "unknown",
    "system_messages",
    "tools",
    "no_edit",
    "binding_error",
]


class GatewayRequest:
    """A request inside the mock gateway, which replaces the key, host name and model as real gateways do."""

    def __init__(self, body, betas, port):
        self.body = body | {"model": "routed-model"}
        self.betas = betas
        self._port = port

    def forward_upstream(self, path="/v1/messages"):
        headers = {"anthropic-beta": self.betas, "host": "api.example", "x-api-key": "sk-upstream-secret"}
        return send_request(f"http://127.0.0.1:{self._port}", "POST", path, self.body, headers)

    @property
    def blocks(self):
        return [block for message in self.messages_with_blocks for block in message["content"]]

    @property
    def messages_with_blocks(self):
        return [message for message in self.body["messages"] if isinstance(message["content"], list)]

    def remove_blocks(self, predicate):
        for message in self.messages_with_blocks:
            message["content"] = [block for block in message["content"] if not predicate(block)]


@contextmanager
def start_gateway(hook, port):
    """Run a mock gateway that forwards to `port`, and yield its URL.

    `hook` receives each `GatewayRequest` and may modify it. If it returns a response, that is sent to the client.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            request = GatewayRequest(body, self.headers.get("anthropic-beta", ""), port)
            response = hook(request) or request.forward_upstream()
            self.send_response(response.status)
            self.end_headers()
            self.wfile.write(response.data)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def audit_mock_gateway(hook, timeout=30):
    """Return the audit report for a mock gateway that calls `hook` on each request."""
    port = find_free_port()
    with start_gateway(hook, port) as url:
        return run_audit(Gateway(url, "an-alias", KEY, timeout), "127.0.0.1", port)


def get_non_passing_results(report):
    return {duty_result.duty: duty_result.result for duty_result in report.duties if duty_result.result != "pass"}


def make_response_replacer(old, new, streamed=None):
    def hook(request):
        response = request.forward_upstream()
        applies = streamed in (None, request.body["stream"])
        return response._replace(data=response.data.replace(old, new)) if applies else response

    return hook


def make_block_remover(predicate):
    return lambda request: request.remove_blocks(predicate)


def drop_unknown_betas(request):
    request.betas = ",".join(beta for beta in request.betas.split(",") if "2026" in beta)


def drop_all_betas(request):
    request.betas = ""


def reject_unknown_betas(request):
    return HttpResponse(400, {}, b"unsupported beta") if "2099" in request.betas else None


def overwrite_thinking_config(request):
    request.body["thinking"] = {"type": "enabled", "budget_tokens": 1024}


def drop_redacted_thinking_from_replies(request):
    response = request.forward_upstream()
    if request.body["stream"] or response.status != 200:
        return response
    content = [block for block in response.json["content"] if block["type"] != "redacted_thinking"]
    return response._replace(data=json.dumps(response.json | {"content": content}).encode())


def omit_empty_thinking_text(request):
    for block in request.blocks:
        if block.get("thinking") == "":
            del block["thinking"]


def drop_unknown_field(request):
    request.body.pop("future_field", None)


def hoist_system_messages(request):
    messages = request.body["messages"]
    request.body["system"] += "".join(message["content"] or "" for message in messages if message["role"] == "system")
    request.body["messages"] = [message for message in messages if message["role"] != "system"]


def move_system_messages_last(request):
    request.body["messages"].sort(key=lambda message: message["role"] == "system")


def drop_clear_at(request):
    for message in request.body["messages"]:
        message.pop("clear_at", None)


def remove_tools(request):
    if request.body.pop("tool_choice", None):
        del request.body["tools"]


def inject_timestamp(request):
    request.body["system"] += f" It is {int(time.time())}."


def inject_date(request):
    request.body["system"] += f" Today is {date.today()}."


def truncate_old_tool_results(request):
    for block in [block for block in request.blocks if block["type"] == "tool_result"][:-2]:
        block["content"] = block["content"][:100]


def replace_400_with_502(request):
    response = request.forward_upstream()
    return response._replace(status=502) if response.status == 400 else response


def retry_without_thinking(request):
    if (response := request.forward_upstream()).status == 200:
        return response
    return request.remove_blocks(lambda block: "thinking" in block["type"])


def default_to_drop_block(request):
    request.body["thinking"].setdefault("block_binding", {"prefix_mismatch_behavior": "drop_block"})


FAULTS = [
    ("betas", drop_unknown_betas, 'missing:  ["thinkbind-audit-2099-01-01"]'),
    ("betas", drop_all_betas, "arrived:  []"),
    ("betas", reject_unknown_betas, "400 unsupported beta"),
    ("block_binding", overwrite_thinking_config, "arrived:  nothing"),
    (
        "input_transformations",
        make_response_replacer(b"input_transformations", b"x", streamed=False),
        "dropped (plain)",
    ),
    (
        "input_transformations",
        make_response_replacer(b"input_transformations", b"x", streamed=True),
        "dropped (streamed)",
    ),
    ("thinking", make_block_remover(lambda block: block.get("thinking") == ""), "in a request"),
    ("thinking", make_block_remover(lambda block: block["type"] == "redacted_thinking"), "redacted_thinking"),
    ("thinking", omit_empty_thinking_text, "any text"),
    ("thinking", drop_redacted_thinking_from_replies, "in a reply was lost, moved or changed (plain)"),
    ("unknown", drop_unknown_field, "field of a request was lost"),
    ("unknown", make_block_remover(lambda block: block["type"] == "future_block"), "block in a request was lost"),
    ("unknown", make_response_replacer(b"future_field", b"x"), "field of a reply's block was lost"),
    ("unknown", make_response_replacer(b"future_block", b"text"), "block in a reply was lost"),
    ("system_messages", hoist_system_messages, "Prefer trains."),
    ("system_messages", move_system_messages_last, "Prefer trains."),
    ("system_messages", drop_clear_at, "next_user_message"),
    ("tools", remove_tools, '["search", "book"]'),
    ("no_edit", inject_timestamp, "`system.0.text` changed"),
    ("no_edit", inject_date, "today's date"),
    ("no_edit", truncate_old_tool_results, "`messages.2.content.0.content.0.text` changed"),
    ("no_edit", make_response_replacer("ïve  c".encode(), "ïve c".encode()), "naïve café"),
    ("binding_error", replace_400_with_502, "received: 502"),
    ("binding_error", make_response_replacer(b"bound to a different", b"of another"), "lost its status or its message"),
    ("binding_error", retry_without_thinking, 'retried:  {"thinking blocks": 0'),
    ("binding_error", default_to_drop_block, "drop_block"),
]


@pytest.mark.parametrize(("duty", "fault", "expected_evidence"), FAULTS)
def test_fault_fails_only_its_own_duty(duty, fault, expected_evidence):
    report = audit_mock_gateway(fault)
    assert get_non_passing_results(report) == {duty: "fail"}, render_text(report)
    assert report.exit_status == 1
    assert expected_evidence in render_text(report)


def test_harmless_changes_pass():
    def apply_harmless_changes(request):
        body = request.body
        body["stream"] = True
        body["system"] = [{"type": "text", "text": text} for text in ("Obey the policy.", body["system"] + "\n")]
        body["tools"] = [tool | {"type": "custom", "strict": False} for tool in reversed(body["tools"])]
        body["metadata"] = {"user_id": str(time.time())}
        for message in body["messages"]:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        request.blocks[-1]["cache_control"] = {"type": "ephemeral"}
        for block in request.blocks:
            block |= {"citations": None} | ({"thinking": "[hidden]"} if block["type"] == "thinking" else {})
            block.pop("caller", None)
        request.betas += ", another-beta"

    report = audit_mock_gateway(apply_harmless_changes)
    assert (get_non_passing_results(report), report.exit_status) == ({}, 0), render_text(report)


def test_duties_that_need_thinking_are_untested_if_it_is_removed():
    report = audit_mock_gateway(make_block_remover(lambda block: "thinking" in block["type"]))
    assert get_non_passing_results(report) == {"thinking": "fail", "no_edit": "untested", "binding_error": "untested"}


@pytest.mark.parametrize("status", [200, 302, 400, 401])
def test_audit_stops_after_one_request_if_gateway_uses_another_upstream(status):
    requests = []
    report = audit_mock_gateway(lambda request: requests.append(request) or HttpResponse(status, {}, b"from elsewhere"))
    assert (len(requests), report.exit_status) == (1, 3)
    assert get_non_passing_results(report) == dict.fromkeys(DUTIES, "untested")
    assert "not pointed at it" in report.stopped
    assert f"{status} from elsewhere" in report.stopped


def test_audit_stops_when_a_later_request_does_not_arrive():
    count = itertools.count(1)
    report = audit_mock_gateway(lambda _: HttpResponse(200, {}, b"{}") if next(count) > 4 else None)
    assert (next(count), report.exit_status) == (6, 3)
    assert get_non_passing_results(report) == dict.fromkeys(DUTIES[1:], "untested")


def test_stop_reason_names_route_of_translating_gateway():
    assert (
        "called POST /v1/chat/completions"
        in audit_mock_gateway(lambda request: request.forward_upstream("/v1/chat/completions")).stopped
    )


def test_unrelated_requests_get_404_and_do_not_affect_results():
    statuses = set()

    def send_health_check(request):
        body, request.body = request.body, {"model": "m", "max_tokens": 1, "messages": []}
        statuses.add(request.forward_upstream().status)
        request.body = body

    assert (get_non_passing_results(audit_mock_gateway(send_health_check)), statuses) == ({}, {404})


@pytest.mark.parametrize(
    "malformed_value", [None, 7, "text", [None, 7, {"type": [], "role": {}, "content": 7, "name": []}]]
)
def test_malformed_gateway_output_fails_duties_without_crashing(malformed_value):
    def corrupt_fields(request):
        request.body |= {
            "messages": malformed_value,
            "tools": malformed_value,
            "thinking": malformed_value,
            "tool_choice": malformed_value,
        }
        response = request.forward_upstream()
        reply = {
            "content": malformed_value if isinstance(malformed_value, list) else [],
            "input_transformations": malformed_value,
        }
        return response._replace(data=json.dumps(reply).encode())

    assert list(get_non_passing_results(audit_mock_gateway(corrupt_fields))) == DUTIES[1:]


def test_evidence_escapes_control_characters_and_redacts_keys():
    def leak_keys(request):
        text = f"\x1b[2J\n::error::{KEY} sk-upstream-secret {'.' * 190}{KEY}"
        return HttpResponse(400, {}, text.encode()) if "2099" in request.betas else None

    report = audit_mock_gateway(leak_keys)
    assert "\\u001b[2J\\u000a::error::[key] [key]" in render_text(report)
    assert "sk-" not in render_text(report) + render_json(report)


def test_unresponsive_gateway_times_out():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        report = run_audit(Gateway(url, "m", KEY, 0.1), "127.0.0.1", find_free_port())
    assert (report.exit_status, report.stopped) == (3, "the gateway sent no complete response within --timeout 0.1")


def test_nginx_passes(cli, tmp_path):
    port = find_free_port()
    with start_nginx(f"http://127.0.0.1:{port}") as url:
        result = cli("audit", f"{url}/v1/", "--port", port)
    assert (result.returncode, result.stderr) == (0, "")
    assert [arguments.split()[1] for arguments in result.stdout.splitlines() if arguments.startswith("pass")] == DUTIES
    assert result.stdout.endswith("9 passed, 0 failed, 0 not tested\n")
    assert not (tmp_path / "thinkbind").exists()


def test_thinkbind_proxy_passes(cli, tmp_path):
    port = find_free_port()
    with start_server(tmp_path, "proxy", "--upstream", f"http://127.0.0.1:{port}") as proxy:
        result = cli("audit", proxy.url, "--port", port, "--format", "JSON")
    report = json.loads(result.stdout)
    assert (result.returncode, report["outcome"]) == (0, "pass")
    assert [(duty_result["duty"], duty_result["result"]) for duty_result in report["duties"]] == [
        (duty, "pass") for duty in DUTIES
    ]


def test_key_is_read_from_key_variable(cli, tmp_path):
    (tmp_path / "accounts.toml").write_text('[accounts.a]\nkey_variables = ["KEY"]')
    with start_server(tmp_path, "serve", "--config", "accounts.toml", env={"KEY": KEY}) as server:
        arguments = ("audit", server.url, "--port", find_free_port())
        named = cli(*arguments, "--key-variable", "MINE", env={"MINE": KEY})
        unnamed = cli(*arguments, env={"ANTHROPIC_API_KEY": KEY})
    assert (named.returncode, unnamed.returncode) == (3, 3)
    assert "It answered 200" in named.stdout
    assert "It answered 401" in unnamed.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["localhost:4000"], "base URL"),
        (["http://127.0.0.1:port"], "base URL"),
        ([f"http://me:{KEY}@127.0.0.1:TAKEN"], "credentials"),
        (["http://127.0.0.1:TAKEN", "--key-variable", KEY], "no environment variable"),
        (["http://localhost:TAKEN"], "is the simulator's"),
        (["http://[::1]:TAKEN"], "is the simulator's"),
        (["http://127.0.0.1:OTHER"], "cannot listen"),
    ],
)
def test_bad_usage_prints_one_line_error(cli, arguments, expected_text):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        result = cli(
            "audit",
            *(argument.replace("TAKEN", port).replace("OTHER", str(find_free_port())) for argument in arguments),
            "--port",
            port,
        )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert expected_text in result.stderr
    assert KEY not in result.stderr

"""Tests `proxy --repair`, `wrap` and `run --repair` as a user runs them."""

import json
import socket
import sys
from pathlib import Path

import psutil
import pytest
from gateways import RawUpstream, start_proxy
from repair.driver import run_valid_turn
from support import ScriptedConversation, make_tool, send_request

AGENT = [sys.executable, Path(__file__).with_name("editing_agent.py")]
FRAMEWORK_AGENT = [sys.executable, Path(__file__).with_name("framework_agents.py")]


def test_repairs_are_disclosed_without_any_text(tmp_path, url):
    with start_proxy(tmp_path, url, "--repair") as gateway:
        conversation = ScriptedConversation(gateway.url, "CANARY-key", system="CANARY").run_turns("thinking,tool_use")
        for number in range(3):
            run_valid_turn(conversation, system=f"CANARY {number}", tools=[make_tool("CANARY")])
        assert [gateway.sum_metric("repairs_total", kind=kind) for kind in ("system", "tools", "reply")] == [3, 3, 0]
        assert (gateway.sum_metric("repair_kept_blocks_total"), gateway.sum_metric("findings_total")) == (6, 0)
        conversation.messages[2]["content"][0]["content"] = "Cleared."
        assert conversation.send_messages().headers["thinkbind-repair"] == "fallback=history_edited"
        assert gateway.sum_metric("repair_fallbacks_total", reason="history_edited") == 1
        assert gateway.sum_metric("findings_total", cause="tool_results_rewritten") == 1
        shown = gateway.get_metrics() + gateway.get_page()
        log = gateway.stop()
    events = [(line["event"], line.get("kind") or line["reason"]) for line in log if line["event"] != "finding"]
    assert events == [("repair", "system"), ("repair", "tools"), ("repair_fallback", "history_edited")]
    assert "CANARY" not in shown + json.dumps(log)
    assert not any(b"CANARY" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_dry_run_still_reports_the_edit(tmp_path, url):
    with start_proxy(tmp_path, url, "--repair-dry-run") as gateway:
        assert (
            ScriptedConversation(gateway.url).run_turns("thinking,text").send_messages(system="Changed.").status == 400
        )
        assert gateway.sum_metric("repairs_total", kind="system") == gateway.sum_metric("repair_dry_run") == 1
        assert [(line["event"], line.get("dry_run")) for line in gateway.stop()] == [
            ("repair", True),
            ("finding", None),
        ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--database", "sqlite:///state.db"], "--database has no effect without --repair"),
        (["--repair", "--database", "mysql://localhost"], "--database: expected postgresql://"),
        (["--repair", "--repair-ttl", "0"], "--repair-ttl"),
        (["--label-header", "X-Api-Key"], "holds credentials"),
        (["--label-header", "two words"], "expected the name of a header"),
    ],
)
def test_invalid_proxy_option_is_a_usage_error(cli, url, arguments, message):
    process = cli("proxy", "--upstream", url, "--port", 0, *arguments)
    assert process.returncode == 2 and message in process.stderr


def test_wrap_repairs_across_runs_with_a_refreshed_token(cli, url):
    for number in range(2):
        environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": f"token-{number}"}
        process = cli("wrap", "--", *AGENT, 2, env=environment)
        assert process.returncode == 0, process.stderr
        [line] = process.stderr.splitlines()
        assert line.startswith(f"thinkbind: repair changed {number + 1} of the requests (system: {number + 1})")


def test_wrap_exits_with_the_commands_status_and_leaves_its_background_process(cli, url):
    process = cli("wrap", "--upstream", url, "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!; exit 7")
    psutil.Process(int(process.stdout)).kill()
    assert process.returncode == 7 and "no Messages request arrived" in process.stderr
    process = cli("wrap", "--upstream", url, "--", "no-such-command")
    assert (process.returncode, process.stderr) == (2, "thinkbind: cannot run no-such-command: command not found\n")


def test_wrap_forwards_nothing_without_the_random_base_path(cli):
    client = (
        "import http.client, os\n"
        "_, _, authority, base_path = os.environ['THINKBIND_URL'].split('/')\n"
        "for prefix in ('', '/' + base_path[:-1], f'/{base_path}0', '/' + base_path):\n"
        "    connection = http.client.HTTPConnection(authority)\n"
        "    connection.request('POST', prefix + '/v1/messages', b'{}')\n"
        "    print(connection.getresponse().status)"
    )
    with socket.socket() as bound_socket:  # it does not listen, so a forwarded request gets a 502
        bound_socket.bind(("127.0.0.1", 0))
        upstream_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        process = cli("wrap", "--upstream", upstream_url, "--", sys.executable, "-c", client)
    assert process.stdout.split() == ["403", "403", "403", "502"]
    assert process.stderr.count("thinkbind: refused a request whose URL does not start with") == 1


def test_wrap_reports_an_unreachable_upstream(cli):
    with socket.socket() as bound_socket:  # it does not listen, so connections are refused
        bound_socket.bind(("127.0.0.1", 0))
        upstream_url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        process = cli("wrap", "--upstream", upstream_url, "--", *AGENT, 1, env={"ANTHROPIC_API_KEY": "dummy"})
    assert process.stderr.splitlines()[-1].startswith("thinkbind: the upstream cannot be reached")


def test_wrap_uses_the_users_egress_proxy_and_adds_the_version_prefix(cli, tmp_path):
    client = (
        "import os, urllib.request as r\nr.urlopen(os.environ['ANTHROPIC_BASE_URL'] + '/messages', b'{}', timeout=1)"
    )
    with RawUpstream() as egress_proxy:
        environment = {"ANTHROPIC_BASE_URL": "http://api.example.test", "HTTP_PROXY": egress_proxy.url}
        cli("wrap", "--", sys.executable, "-c", client, env=environment)
        with egress_proxy.accept() as connection:
            assert connection.read_head()[0] == b"POST http://api.example.test/v1/messages HTTP/1.1"


def test_run_with_repair_fails_only_for_an_edit_that_repair_cannot_fix(cli, tmp_path):
    assert cli("run", "--repair", "--", *AGENT, 5).returncode == 0
    (tmp_path / "history.json").unlink()
    process = cli("run", "--repair", "--format", "json", "--", *AGENT, 5, "--trim")
    assert process.returncode == 1
    causes = [finding["cause"] for finding in json.loads(process.stdout)["findings"] if finding["severity"] == "error"]
    assert "rolling_truncation" in causes
    assert "system_blocks_stripped" not in causes  # repair had added that message


@pytest.mark.parametrize("framework", ["pydantic-ai", "langchain"])
def test_framework_with_a_dynamic_prompt_keeps_all_its_thinking(cli, framework):
    process = cli("run", "--repair", "--call", "*", "--format", "json", "--", *FRAMEWORK_AGENT, framework)
    report = json.loads(process.stdout)
    assert (process.returncode, report["findings"], report["retention"]) == (0, [], 1)
    assert f"repair changed {report['requests'] - 1} of the requests" in process.stdout


def test_label_header_names_the_owner_everywhere_with_bounded_values(tmp_path, url, cli):
    with start_proxy(tmp_path, url, "--label-header", "X-Team", "--record", "traffic.jsonl") as gateway:
        conversation = ScriptedConversation(gateway.url)
        headers = {"x-team": "billing", "thinkbind-shape": "thinking,text"}
        content = send_request(gateway.url, "POST", "/v1/messages", conversation.body, headers).message["content"]
        conversation.messages.extend([{"role": "assistant", "content": content}, {"role": "user", "content": "Go on."}])
        send_request(gateway.url, "POST", "/v1/messages", conversation.body | {"system": "Changed."}, headers)
        assert gateway.sum_metric("findings_total", owner="billing") == 1
        assert "billing" in gateway.get_page()
        del conversation.messages[1:]
        for owner in ("sk-ant-api03-Invented0Invented0", "<b>", *(f"team-{index}" for index in range(102))):
            send_request(gateway.url, "POST", "/v1/messages", conversation.body, {"x-team": owner})
        assert gateway.sum_metric("requests_total", owner="other") == 5
        assert [line["owner"] for line in gateway.stop()] == ["billing"]
    report = json.loads(cli("check", "--format", "json", "--group-by", "owner", "traffic.jsonl").stdout)
    assert [bug["owner"] for bug in report["bugs"]] == ["billing"]

"""Credentials are masked in every report. The test values are assembled here, so that no scanner flags this file."""

import json
import re
import sys
import time

import pytest
from support import ROOT, ScriptedConversation, make_tool

from thinkbind.analysis.report import Blocks, Coverage, Problem, Report
from thinkbind.credentials import mask_credentials
from thinkbind.reports import ReportFormat, render_report

FORMATS = [report_format.value for report_format in ReportFormat]
SECRET = "Zq7Xv9Kw3Jb5Qz8Vx2Wk4Bj6Zv1Xq0Kz7Jw9"
OTHER_SECRET = "Zq7Xv9Kw3Hh4Yy6Gg8Ff2Uu5Hy3Gf7Uh1Yg0"
CREDENTIAL_PATTERN = "a credential that changes; its value is masked"


def list_leaks(output, *secrets):
    """Return each four-character part of `secrets` that occurs in `output`."""
    parts = (secret[index : index + 4] for secret in secrets for index in range(len(secret) - 3))
    return [part for part in parts if part in output]


def build_system_edit(url, before, after):
    """Return the log of a conversation whose system prompt changes from `before` to `after`."""
    conversation = ScriptedConversation(url, system=before).run_turns("thinking,text")
    conversation.send_messages(system=after)
    return conversation.log


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("Use postgres://app:{}@db.example.test:5432/shop now", "p@ss/w#rd"),
        ("redis://:{}@cache.example.test", "swordfish"),
        ("https://{}@git.example.test/repo", SECRET),
        ("https://maps.example.test/?q=1&key={}&z=2", SECRET),
        *(("Call it with {}, then stop.", prefix + SECRET) for prefix in ("sk-ant-api03-", "sk-", "ghp_", "AIza")),
        *(("first line\n{}", prefix + SECRET) for prefix in ("xoxb-", "sk_live_", "hf_", "glpat-")),
        ("id {} here", "AKIA" + SECRET[:16].upper()),
        ("session {} ends", f"eyJ{SECRET}.eyJ{SECRET}.{SECRET}"),
        ("-----BEGIN RSA PRIVATE" + " KEY-----{}-----END RSA PRIVATE KEY-----", f"\n{SECRET}\n{SECRET}==\n"),
        ("curl -H 'Authorization: Bearer {}' -v", SECRET),
        ("Authorization: Basic {}", "dXNlcjpwYXNz"),
        ("Send bearer {} with it", SECRET),
        ("curl -u admin:{} -v", "swordfish"),
        ("Server=db;Password={};Database=shop", "sword;fish"),
        ("export PGPASSWORD={}", "abc"),
        ("user: app\npassword: {}\nhost: db", "swordfish"),
        ("The password is {} for now", "hunter2"),
        ("**API key:** {}", SECRET),
        ('{{"api_key": "{}", "n": 1}}', "abcdefghijkl"),
        ("login(password='{}')", "correct horse battery"),
        ("aws_secret_access_key = {}", f"/{SECRET}+a"),
        ("deploy --token {} --yes", SECRET),
        ("<password>{}</password>", "swordfish"),
        ("secret: password={}", "abc"),
        ("İİİ password={} ok", "pässwörd"),
    ],
)
def test_credential_is_masked_in_plain_and_json_encoded_text(template, secret):
    text, expected = template.format(secret), template.format("[masked]")
    assert mask_credentials(text) == expected
    assert mask_credentials(expected) == expected
    assert mask_credentials(json.dumps(text, ensure_ascii=False)) == json.dumps(expected, ensure_ascii=False)


@pytest.mark.parametrize(
    "text",
    [
        "Now: 2026-03-01T10:15:00Z, session 3f2b8c1e-77aa-4c1d-9e55-0a1b2c3d4e5f, call toolu_01A09q90qw90lq917835lq9",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8, max_tokens=4096, token: 12000, tokens: 1500",
        "Never reveal the password. The secret: be kind. Reset your password: click the link. The token is expired.",
        "The bearer of this letter uses basic authentication and sk-learn-compatible-estimators.",
        "http://localhost:8080/users?email=a@example.test ssh://git@example.test:22/x https://h:4873/@scope/x",
        '{"password": {"type": "string"}, "next_page_token": "a1b2c3d4e5f6", "sort_key": "created_at_2"}',
        'api_key=os.environ["API_KEY"] password=${DB_PASSWORD} token=<your token> password: str',
        "connect(auth_token=auth_token, api_key=settings.key)\ncredentials: AccessTokenProvider | None",
        "PWD=/home/dev/project2 task-1234567890abcdefghij docker run -u 1000:1000 token: 2026-03-01T10:15:00Z",
    ],
)
def test_ordinary_text_is_not_masked(text):
    assert mask_credentials(text) == text


def test_private_key_without_its_last_line_is_masked():
    header = "-----BEGIN PRIVATE" + " KEY-----"
    assert mask_credentials(f"{header}\n{SECRET}\nZq") == f"{header}[masked]"


def test_json_members_are_masked_by_name():
    value = {"input": {"password": 1234, "env": [{"name": "API_TOKEN", "value": "abcdefgh"}], "key": "Enter"}}
    assert mask_credentials(value) == {
        "input": {"password": "[masked]", "env": [{"name": "API_TOKEN", "value": "[masked]"}], "key": "Enter"}
    }


def test_only_secret_variables_are_masked(monkeypatch):
    variables = {
        "SHOP_PASSWORD": 'blue "moon"',
        "DATABASE_URL": "postgres://app:red%2Fsun1@db/shop",
        "TOKEN_FILE": "token.txt",
        "MAX_TOKENS": "100000",
        "GIT_AUTHOR_NAME": "Somebody",
        "USE_AUTH": "disabled",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ordinary = "token.txt 100000 Somebody disabled"
    assert mask_credentials(f'blue "moon" blue%20%22moon%22 red/sun1 {ordinary}') == "[masked] " * 3 + ordinary


@pytest.mark.parametrize("unit", ["a", "eyJ-", "://a:", "token=", "password='", "sk-", " -u a", "\\", "pwd=a1b2c3d4 "])
def test_masking_takes_linear_time(unit):
    def measure_seconds(length):
        text = unit * (length // len(unit))
        start = time.process_time()
        mask_credentials(text)
        return time.process_time() - start

    assert measure_seconds(400_000) < 30 * measure_seconds(40_000) + 0.1


@pytest.mark.parametrize("report_format", FORMATS)
def test_no_format_shows_a_credential(check, url, report_format):
    prompt = f"postgres://app:{SECRET}@db at 10:1"
    log = build_system_edit(url, prompt + "5", prompt + "6")
    conversation = ScriptedConversation(url, tools=[make_tool(f"ghp_{SECRET}")]).run_turns(
        "thinking,tool_use", "thinking,text"
    )
    conversation.messages[1]["content"][1]["input"]["password"] = "swordfish"
    conversation.send_messages()
    conversation.log[-1]["response"]["error"]["message"] += f" {'.' * 250} key sk-ant-{SECRET * 9}"
    output = check(log + conversation.log, "--format", report_format).stdout
    assert "app:[masked]@db" in output
    assert "tool_use_rewritten" in output
    assert list_leaks(output, SECRET) == []
    assert "swordfish" not in output


@pytest.mark.parametrize("report_format", list(ReportFormat))
def test_notes_and_problems_are_masked(report_format):
    text = f"the first: bad key sk-ant-{SECRET}"
    report = Report(
        outcome="nothing_checked",
        requests=0,
        conversations=0,
        blocks=Blocks(),
        coverage=Coverage(),
        findings=[],
        notes=[text],
        problems=[Problem("agent.jsonl", 1, text)],
        by_conversation=[],
        exchanges=[],
    )
    output = render_report(report, report_format)
    assert "bad key [masked]" in output
    assert list_leaks(output, SECRET) == []


@pytest.mark.parametrize("distance", [0, 20, 40, 60])
def test_credential_at_an_edge_of_the_excerpt_is_masked(check, url, distance):
    template = f"{'Intro. ' * 9}password={SECRET} {'.' * distance}%s{'.' * distance} sk-ant-{SECRET[::-1]}"
    output = check(build_system_edit(url, template % "old", template % "new")).stdout
    assert re.search(r"\+ .*new", output)
    assert list_leaks(output, SECRET, SECRET[::-1]) == []


@pytest.mark.parametrize("replacement", [OTHER_SECRET, SECRET[:12], SECRET[9:]])
def test_change_inside_a_credential_is_named_and_not_located(check, url, monkeypatch, replacement):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    template = f"{'Intro. ' * 20}Log in with %s today.{' Outro.' * 20}"
    output = check(build_system_edit(url, template % SECRET, template % replacement), "--format", "json").stdout
    (finding,) = json.loads(output)["findings"]
    assert finding["pattern"] == CREDENTIAL_PATTERN
    assert finding["before"] == finding["after"]
    assert finding["before"].startswith('"…. Intro. Intro. Log in with [masked] today.')


def test_run_masks_the_variables_of_its_command(cli):
    agent = f"""
import os, sys
sys.path.append({str(ROOT / "tests")!r})
from support import ScriptedConversation
conversation = ScriptedConversation(os.environ["THINKBIND_URL"], system="Use " + os.environ["SHOP_TOKEN"])
conversation.run_turns("thinking,text").send_messages(system="Changed")
"""
    result = cli("run", "--", sys.executable, "-c", agent, env={"SHOP_TOKEN": SECRET})
    assert '- "Use [masked]"' in result.stdout

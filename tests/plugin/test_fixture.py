"""The `thinkbind` fixture in users' test suites. Each suite runs in a pytest subprocess."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import ROOT, build_clean_environment

AGENT = """\
import anthropic

SETTINGS = {"model": "claude-fable-5-1", "max_tokens": 1000}
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("search", "delete")]


def run_conversation(*systems, block_filter=lambda block: True, client=None, **fields):
    client = client or anthropic.Anthropic()
    messages = []
    replies = []
    for system in systems:
        calls = [block.id for block in replies[-1].content if block.type == "tool_use"] if replies else []
        results = [{"type": "tool_result", "tool_use_id": call, "content": "ok"} for call in calls]
        messages.append({"role": "user", "content": results or "Go on."})
        replies.append(client.messages.create(**SETTINGS, system=system, messages=messages, **fields))
        messages.append({"role": "assistant", "content": list(filter(block_filter, replies[-1].content))})
    return replies


async def run_conversation_async(*systems):
    messages = []
    async with anthropic.AsyncAnthropic() as client:
        for system in systems:
            messages.append({"role": "user", "content": "Go on."})
            reply = await client.messages.create(**SETTINGS, system=system, messages=messages)
            messages.append({"role": "assistant", "content": reply.content})
"""
SUITE = """\
import asyncio, contextlib, os
import anthropic, pytest
from agent import TOOLS, run_conversation, run_conversation_async

def test_clean(thinkbind):
    run_conversation("a", "a")
    assert thinkbind.report().blocks.sent_back == 1
    assert "ANTHROPIC_AUTH_TOKEN" not in os.environ

def test_environment_is_restored():
    assert os.environ["ANTHROPIC_AUTH_TOKEN"] == "dummy" and "THINKBIND_URL" not in os.environ

def test_scripted(thinkbind):
    thinkbind.script([{"type": "tool_use", "name": "search", "input": {"q": 1}}], "Found it.")
    first, second, third = run_conversation("a", "a", "a", tools=TOOLS)
    assert (first.content[-1].input, second.content[-1].text) == ({"q": 1}, "Found it.")
    assert third.stop_reason == "end_turn"

def test_only_allowed_tools_are_called(thinkbind):
    run_conversation("a", tools=TOOLS)
    thinkbind.call("se*")
    replies = run_conversation("a", "a", "a", tools=TOOLS)
    assert {block.name for reply in replies for block in reply.content if block.type == "tool_use"} == {"search"}

def test_a_second_call_keeps_the_rounds(thinkbind):
    thinkbind.call("search", rounds=1)
    thinkbind.call("delete")
    assert [reply.stop_reason for reply in run_conversation("a", "a", tools=TOOLS)] == ["tool_use", "end_turn"]

def test_allowed(thinkbind):
    thinkbind.account("legacy")
    thinkbind.allow("system_rerendered")
    run_conversation("a", "b")

def test_expected(thinkbind):
    thinkbind.expect("system_rerendered")
    with pytest.raises(anthropic.BadRequestError):
        run_conversation("a", "b")

def test_one_turn_with_allow_unchecked(thinkbind):
    thinkbind.allow_unchecked()
    thinkbind.script("Hello.")
    assert run_conversation("a")[0].content[-1].text == "Hello."

def test_warned(thinkbind):
    text = {"type": "text", "text": "Hi."}
    thinkbind.script([{"type": "thinking"}, text, {"type": "redacted_thinking"}, text])
    run_conversation("a", "a", block_filter=lambda block: block.type != "redacted_thinking")

def test_skipped(thinkbind):
    pytest.skip()

def test_refused(thinkbind):
    run_conversation("a", "b")

def test_swallowed(thinkbind):
    with contextlib.suppress(anthropic.BadRequestError):
        run_conversation("a", "b")

def test_async(thinkbind):
    asyncio.run(run_conversation_async("a", "b"))

def test_legacy(thinkbind):
    thinkbind.account("legacy")
    run_conversation("a", "b")

def test_legacy_on_bedrock(thinkbind):
    thinkbind.account("legacy")
    run_conversation("a", "b", client=anthropic.AnthropicBedrock())

def test_lost(thinkbind):
    run_conversation("a", "a", block_filter=lambda block: block.type == "text")

def test_one_turn(thinkbind):
    run_conversation("a")

def test_no_request(thinkbind):
    pass

def test_expected_cause_is_absent(thinkbind):
    thinkbind.expect("tail_kept")
    run_conversation("a", "a")

def test_own_failure(thinkbind):
    thinkbind.account("legacy")
    assert len(run_conversation("a", "b")) == 3

def test_bad_script(thinkbind):
    thinkbind.script([{"type": "tool_use"}])
"""
EXPECTED_FAILURES = {
    "test_refused": ["error[system_rerendered]", "sent by: agent.py:15 in run_conversation", "the API refuses"],
    "test_swallowed": ["error[system_rerendered]"],
    "test_async": ["sent by: agent.py:25 in run_conversation_async"],
    "test_legacy": ["error[system_rerendered]", "through this time"],
    "test_legacy_on_bedrock": ["through this time"],
    "test_lost": ["error[thinking_lost]"],
    "test_one_turn": ["nothing was checked", "allow_unchecked()"],
    "test_no_request": ["no request arrived"],
    "test_expected_cause_is_absent": ["expected tail_kept"],
    "test_own_failure": ["assert 2 == 3"],
    "test_bad_script": ["reply 1: a `tool_use` block needs a `name`"],
}


@pytest.fixture
def run_pytest(pytester):
    def run_pytest(*options):
        variables = build_clean_environment(pytester.path, ANTHROPIC_AUTH_TOKEN="dummy")
        command = [sys.executable, "-m", "pytest", f"--basetemp={pytester.path / 'temp'}", *options]
        process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        return pytest.RunResult(process.returncode, process.stdout.splitlines(), process.stderr.splitlines(), 0)

    return run_pytest


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_each_test_of_a_suite_gets_the_expected_result(pytester, run_pytest, options):
    pytester.makepyfile(agent=AGENT, test_agent=SUITE)
    result = run_pytest("--junitxml=results.xml", *options)
    result.assert_outcomes(passed=9, skipped=1, failed=len(EXPECTED_FAILURES), errors=0)
    cases = ElementTree.parse(pytester.path / "results.xml").iterfind(".//testcase[failure]")
    failures = {case.get("name"): case.find("failure").text for case in cases}
    assert failures.keys() == EXPECTED_FAILURES.keys()
    for name, parts in EXPECTED_FAILURES.items():
        assert all(part in failures[name] for part in parts), failures[name]
    assert re.search(r"Captured thinkbind call.*\nerror\[system_rerendered\]", result.stdout.str())
    result.stdout.fnmatch_lines(["*PytestWarning: warning?thinking_lost?*"])
    assert not (pytester.path / "thinkbind").exists(), "the user's own home was used"


def test_edit_during_teardown_is_a_test_error(pytester, run_pytest):
    suite = """
        import pytest
        from agent import run_conversation

        @pytest.fixture
        def edit_in_teardown(thinkbind):
            yield
            thinkbind.account("legacy")
            run_conversation("a", "b")

        def test_clean(edit_in_teardown):
            run_conversation("a", "a")
    """
    pytester.makepyfile(agent=AGENT, test_agent=suite)
    result = run_pytest()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*error?system_rerendered?*"])


def test_edit_is_reported_if_the_client_disconnects_early(pytester, run_pytest):
    suite = """
        import http.client, json
        from agent import SETTINGS, run_conversation

        def test_disconnects_early(thinkbind):
            first, _ = run_conversation("a", "a")
            messages = [{"role": "user", "content": "Go on."}] * 3
            messages[1] = {"role": "assistant", "content": first.to_dict()["content"]}
            headers = {"x-api-key": thinkbind.api_key, "anthropic-version": "2023-06-01"}
            slow = {**SETTINGS, "messages": [{"role": "user", "content": "Wait."}] * 99_000}
            for body in (slow, slow, {**SETTINGS, "system": "b", "messages": messages}):
                connection = http.client.HTTPConnection(thinkbind.url.removeprefix("http://"))
                connection.request("POST", "/v1/messages", json.dumps(body), headers)
                connection.close()
    """
    pytester.makepyfile(agent=AGENT, test_agent=suite)
    result = run_pytest()
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*error?system_rerendered?*"])


def test_plugin_imports_nothing_for_unrelated_tests(pytester, run_pytest):
    pytester.makepyfile("""
        import sys

        def test_other():
            loaded_modules = {name for name in sys.modules if name.startswith("thinkbind.")}
            assert loaded_modules == {"thinkbind.errors", "thinkbind.pytest_plugin"}
            assert not {"anthropic", "msgspec", "uvicorn"} & set(sys.modules)
    """)
    run_pytest("-p", "no:langsmith_plugin").assert_outcomes(passed=1)


def test_the_example_in_the_docs_passes(pytester, run_pytest):
    pytester.makepyfile(re.search(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)[1])
    run_pytest().assert_outcomes(passed=1)

"""`thinkbind explain`: the manual pages, and the explanation of API errors."""

import copy
import html
import json
import re
from datetime import datetime

import anthropic
import pytest
from click.testing import CliRunner
from support import BINDING_BETA, ScriptedConversation, make_tool

from thinkbind.analysis.causes import list_cause_names
from thinkbind.cli import app
from thinkbind.protocol import errors


def run_explain(*words, stdin=None):
    return CliRunner().invoke(app, ["explain", *words], input=stdin, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def client(url):
    with anthropic.Anthropic(base_url=url, api_key="test-key", max_retries=0) as client:
        yield client


def compile_fix(cause):
    """Return the compiled code example from the manual page of `cause`."""
    (code,) = re.findall(r"```python\n(.*?)```", run_explain(cause), re.DOTALL)
    return compile(code, cause, "exec")


@pytest.mark.parametrize("cause", list_cause_names())
def test_every_cause_has_a_page_with_code(cause):
    assert re.findall("^## (.*)", run_explain(cause), re.MULTILINE) == ["What happened", "Why it matters", "The fix"]
    assert compile_fix(cause).co_names


@pytest.mark.parametrize("cause", sorted(set(list_cause_names()) - {"account_switched"}))
def test_fixed_code_runs_and_keeps_the_thinking_valid(cause, url, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chart.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    conversation = ScriptedConversation(url, tools=[make_tool("search"), make_tool("write_file")]).run_turns(
        "thinking,text", "thinking,text"
    )
    messages = conversation.body.pop("messages")
    used_names = compile_fix(cause).co_names
    excluded_keys = {key for key, name in {"system": "SYSTEM", "tools": "TOOLS"}.items() if name in used_names}
    reply = client.beta.messages.create(**conversation.body, messages=messages)
    namespace = dict.fromkeys(("question", "reminder", "retrieved", "context", "mode"), "Some words.")
    namespace |= {
        "SYSTEM": conversation.body["system"],
        "TOOLS": conversation.body["tools"],
        "new_tool": make_tool("search", strict=True),
    }
    namespace |= {"client": client, "messages": messages, "reply": reply, "side_reply": reply, "cut": 2}
    namespace |= {"copy": copy, "json": json, "datetime": datetime, "path": tmp_path / "saved.json"}
    namespace |= {"tool_results": [], "last_context": "", "next_model": "claude-opus-5"}
    namespace["settings"] = {key: value for key, value in conversation.body.items() if key not in excluded_keys}
    exec(compile_fix(cause), namespace)

    final_messages = namespace["messages"]
    if final_messages[-1]["role"] == "assistant":
        final_messages.append({"role": "user", "content": "Go on."})
    betas = [*conversation.betas, *re.findall(r'"([a-z-]+-20\d\d-\d\d-\d\d)"', run_explain(cause))]
    assert (
        client.beta.messages.create(**conversation.body, messages=final_messages, betas=betas).input_transformations
        == []
    )


def test_no_argument_lists_the_causes():
    assert [line.split()[0] for line in run_explain().split("\n\n")[0].splitlines()] == list_cause_names()


def test_cause_name_ignores_case_and_hyphens():
    assert run_explain("Tail-Kept") == run_explain("tail_kept")


@pytest.mark.parametrize(
    ("closing", "meaning", "cause"),
    [
        (errors.SECTIONS_DIFFER[True, False, False], "the system prompt changed", "system_rerendered"),
        (errors.SECTIONS_DIFFER[False, True, True], "the tools and the earlier messages changed", "tool_set_changed"),
        (errors.CONTENT_CHANGED.format("messages.0.content.0"), "messages.0.content.0 was", "first_message_rewritten"),
        (errors.CONTENT_INSERTED.format("messages.2.content.1"), "inserted at messages.2.content.1.", "block_inserted"),
        (errors.CONTENT_MISSING.format("messages.2.content.1"), "was removed", "history_block_stripped"),
        (errors.PREDECESSOR_MISSING, "before it was omitted", "predecessor_missing"),
        ("", "the error does not say what", "history_edited"),
    ],
)
def test_binding_error_is_explained_in_every_input_form(closing, meaning, cause):
    error = errors.build_mismatch_error("messages.5.content.1", False, closing)
    explanation = run_explain(error.message)
    assert "block at messages.5.content.1." in explanation
    assert meaning in " ".join(explanation.split())
    assert explanation.endswith(run_explain(cause))

    traceback = (
        f"Traceback (most recent call last):\nanthropic.BadRequestError: Error code: 400 - {error.build_envelope()}"
    )
    assert run_explain(*error.message.split()) == explanation
    assert run_explain(error.message.replace("`", "")) == explanation
    assert run_explain(json.dumps(error.build_envelope())) == explanation
    assert run_explain(stdin=traceback) == explanation
    assert run_explain("-", stdin="\ufeff" + error.message.replace(" a ", " a\r\n  ")) == explanation


def test_signature_error_is_explained_as_signature_damaged():
    explanation = run_explain(errors.build_signature_error("messages.1.content.0", "redacted_thinking").message)
    assert explanation.endswith(run_explain("signature_damaged"))


# The path, the message, a phrase of the advice, and the cause whose page follows.
API_ERRORS = [
    ("messages.3.content.1: ", "Invalid `signature` in `thinking` block", "is corrupt", "signature_damaged"),
    ("messages.3.content.1: ", "Invalid `data` in `redacted_thinking` block", "is corrupt", "signature_damaged"),
    ("messages.3.content.1.", "thinking.signature: Field required", "signature_delta", "signature_damaged"),
    ("messages.3.content.1.", "thinking.thinking: Field required", "omits empty strings", None),
    ("messages.3.content.1.", "thinking: each thinking block must contain thinking", "neither", "signature_damaged"),
    (
        "messages.3.content.1: ",
        "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified. These blocks "
        "must remain as they were in the original response.",
        "reply_reordered",
        "thinking_run_split",
    ),
    ("messages.3: ", "The final block in an assistant message cannot be `thinking`.", "max_tokens", None),
    ("", "thinking.adaptive.block_binding: Extra inputs are not permitted", f"needs the beta {BINDING_BETA}", None),
    ("", "thinking.enabled.block_binding: Extra inputs are not permitted", f"needs the beta {BINDING_BETA}", None),
    ("", "thinking.block_binding: Extra inputs are not permitted", f"needs the beta {BINDING_BETA}", None),
    ("", "thinking.disabled.block_binding: Extra inputs are not permitted", "refused even with the beta", None),
    ("", "thinking.between_tools.block_binding: Extra inputs are not permitted", "refused even with the beta", None),
    (
        "",
        "thinking.adaptive.block_binding.prefix_mismatch_behavior: Input should be 'error' or 'drop_block'",
        "unknown value",
        None,
    ),
    ("", "thinking.type: Field required", "needs a `type`", None),
    ("", '"thinking.type.enabled" is not supported for this model.', "without `budget_tokens`", None),
    ("", '"thinking.type.disabled" is not supported for this model.', "cannot disable thinking", None),
    ("", "adaptive thinking is not supported on this model", "no adaptive thinking", None),
    ("", 'tool_choice: type "tool" and "any" are not supported for this model.', "Use `auto`", None),
    ("", "Thinking may not be enabled when tool_choice forces tool use.", "Use `auto`", None),
    ("", "This model does not support assistant message prefill.", "Append a user message", None),
    ("messages.3: ", "`tool_use` ids were found without `tool_result` blocks immediately after: t1.", "is_error", None),
    ("messages.4.content.0: ", "unexpected `tool_use_id` found in `tool_result` blocks: t1.", "trimmed", None),
    ("", "messages: text content blocks must be non-empty", "Leave that block out", None),
    ("", "prompt is too long: 210000 tokens > 200000 maximum", "compaction", None),
]


def list_pasted_forms(message):
    """Return `message` as SDKs, gateways, terminals and issue trackers show it."""
    body = json.dumps(errors.ApiError(message).build_envelope("req_1"))
    return [
        f"API Error: 400 {json.dumps({'error': {'code': 400, 'message': body}})}",
        "An error occurred (ValidationException) when calling the Converse operation: "
        f"The model returned the following errors: {message}",
        f"litellm.BadRequestError: AnthropicException - {body.encode()!r}",
        body.replace("`", "\\u0060"),
        html.escape(body).replace("`", "&#96;"),
        message.replace("`", "'"),
        "\n".join(f"> \x1b[31m│ {body[index : index + 37]} │\x1b[0m" for index in range(0, len(body), 37)),
    ]


@pytest.mark.parametrize(("path", "message", "advice", "cause"), API_ERRORS)
def test_api_error_gets_its_own_advice_in_every_pasted_form(path, message, advice, cause):
    explanation = run_explain(path + message)
    advice_text, _, page = explanation.partition("The likeliest cause:\n\n")
    assert advice in " ".join(advice_text.split())
    assert path.rstrip(".: ") in advice_text
    assert advice_text.strip().count("\n\n") == bool(path)
    assert page == (run_explain(cause) if cause else "")
    for pasted in list_pasted_forms(path + message):
        assert run_explain(stdin=pasted) == explanation, pasted


def test_masked_path_is_reported_as_unknown():
    closing = errors.CONTENT_CHANGED.format("***.***.content.2")
    explanation = run_explain(errors.build_mismatch_error("***.***.content.0", True, closing).message)
    assert "masked the error's path as ***.***.content.0" in explanation
    assert "the content at ***.***.content.2 was modified" in " ".join(explanation.split())


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("prefix_binding_mismatch", "history_edited"),
        ("model_binding_mismatch", "model_switched"),
        ("organization_binding_mismatch", "account_switched"),
        ("end_user_binding_mismatch", "user_profile_changed"),
    ],
)
def test_reason_is_explained_alone_and_in_input_transformations(reason, cause):
    assert run_explain(reason).endswith(run_explain(cause))
    entry = {"type": "thinking_dropped", "path": "messages.7.content.0", "reason": reason}
    for pasted in (json.dumps([entry], separators=(",", ":")), repr({"input_transformations": [entry]})):
        explanation = run_explain(pasted)
        assert "messages.7.content.0" in explanation
        assert "removed the block" in explanation
        assert explanation.endswith(run_explain(cause))


def test_allowed_mismatch_is_not_called_safe():
    assert "may be on any" in " ".join(run_explain("thinking_mismatch_allowed").split())


def test_empty_input_transformations_is_explained():
    assert "names none" in " ".join(run_explain('{"input_transformations":[]}').split())


@pytest.mark.parametrize(
    ("header", "meaning", "cause"),
    [
        (
            "anthropic-thinking-prefix-mismatch: kind=system_changed; pattern=system_rerendered; sections=system; "
            "block=messages.1.content.0",
            "at messages.1.content.0 was generated, the system prompt changed",
            "system_rerendered",
        ),
        ("kind=other;pattern=tail_kept;sections=messages", "the earlier messages changed", "tail_kept"),
        ("sections=tools,messages; block=messages.3.content.0", "the tools and the earlier", "tool_set_changed"),
        ("anthropic-thinking-prefix-mismatch", "something before it changed", "history_edited"),
    ],
)
def test_mismatch_header_is_explained(header, meaning, cause):
    explanation = run_explain(header)
    assert meaning in " ".join(explanation.split())
    assert explanation.endswith(run_explain(cause))


@pytest.mark.parametrize(
    ("query", "expected_error"), [("tail", "there is no cause 'tail'"), ("rate limit", "neither a cause")]
)
def test_unknown_query_is_a_one_line_usage_error(cli, query, expected_error):
    result = cli("explain", query)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected_error in result.stderr

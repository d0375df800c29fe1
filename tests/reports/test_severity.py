"""Which refusals are errors, and the warning for a changed user profile."""

import json

import pytest
from gateways import start_proxy
from support import make_user_message, send_request

from thinkbind.protocol.errors import ApiError

MODIFIED = "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified."
FINAL_BLOCK = "The final block in an assistant message cannot be `thinking`."


@pytest.mark.parametrize(
    ("message", "severity", "cause"),
    [
        (f"messages.1: {FINAL_BLOCK}", "error", "request_refused"),
        (FINAL_BLOCK.replace("`", ""), "error", "request_refused"),
        (f"messages.1.content.0: {MODIFIED}", "error", "thinking_run_split"),
        (f"The model returned the following errors: ***.***.content.0: {MODIFIED}", "error", "thinking_run_split"),
        ("messages.1.content.0: Invalid signature in thinking block", "error", "signature_damaged"),
        ("messages.1.content.0.thinking.cache_control: Extra inputs are not permitted", "error", "request_refused"),
        ("messages: text content blocks must be non-empty", "warning", "request_refused"),
        ("prompt is too long: 210000 tokens > 200000 maximum", "warning", "request_refused"),
        ("thinking.adaptive.block_binding: Extra inputs are not permitted", "warning", "request_refused"),
        ("Thinking may not be enabled when tool_choice forces tool use.", "warning", "request_refused"),
    ],
)
def test_only_a_400_about_a_thinking_block_is_an_error(check, conversation, message, severity, cause):
    conversation.run_turns("thinking,text", "thinking,text", "thinking,text")
    conversation.log[-1].update(status=400, response=ApiError(message).build_envelope())
    result = check(conversation.log, "--format", "json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (finding["severity"], finding["cause"], finding["api_said"]) == (severity, cause, message)
    assert result.exit_code == (1 if severity == "error" else 0)


def test_changed_user_profile_is_a_warning_of_the_proxy(tmp_path, url):
    with start_proxy(tmp_path, url) as proxy:
        for profiles in (["uprof_a", "uprof_a"], ["uprof_a", "uprof_b"], [None, "uprof_b"]):
            body = {"model": "claude-fable-5-2", "max_tokens": 2000, "messages": [make_user_message(str(profiles))]}
            for profile in profiles:
                headers = {"thinkbind-shape": "thinking,text"}
                headers |= {"anthropic-user-profile-id": profile} if profile else {}
                reply = send_request(proxy.url, "POST", "/v1/messages", body, headers).message
                body["messages"] += [{"role": "assistant", "content": reply["content"]}, make_user_message("Go on.")]
        page = proxy.get_page()
    assert page.count("warning[user_profile_changed]") == 2
    assert "error[" not in page
    assert "uprof_" not in page

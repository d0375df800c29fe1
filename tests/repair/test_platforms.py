"""Tests repair in each dialect, and that `get_repair_option` says what repair does."""

import json
from base64 import b64encode

import pytest
from repair.driver import RULES, compute_effective_tools, regroup_reply, split_reply, start_repairing_proxy
from support import ScriptedConversation, make_text_block, make_tool, make_user_message, send_request

from thinkbind.protocol import betas
from thinkbind.protocol.dialects import DIALECTS
from thinkbind.rewrite.repairability import get_repair_option

MODEL = "claude-fable-5-1"
BEDROCK_PATH = f"/model/anthropic.{MODEL}"
VERTEX_PATH = f"/v1/projects/trips/locations/global/publishers/anthropic/models/{MODEL}"
# The path, and the `model` in the body.
ENDPOINTS = {
    "anthropic": ("/v1/messages", MODEL),
    "foundry": ("/anthropic/v1/messages", MODEL),
    "mantle": ("/anthropic/v1/messages", f"anthropic.{MODEL}"),
    "vertex": (f"{VERTEX_PATH}:rawPredict", None),
    "bedrock": (f"{BEDROCK_PATH}/invoke", None),
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}


class PlatformConversation(ScriptedConversation):
    """A conversation on one platform, without any beta."""

    def __init__(self, url, platform, **fields):
        self.path, model = ENDPOINTS[platform]
        super().__init__(url, betas=(), model=model, **fields)
        if not model:
            del self.body["model"]

    def send_messages(self, shape="thinking,text", on_mismatch=None, path=None, **fields):
        return super().send_messages(shape, on_mismatch, path or self.path, **fields)


# An edit for each cause that a client can make by changing one request.
EDITS = {
    ("system_rerendered", ""): lambda body: body.update(system="You plan cruises."),
    ("tool_set_changed", "added"): lambda body: body["tools"].append(make_tool("pay")),
    ("tool_set_changed", "removed"): lambda body: body["tools"].pop(),
    ("tool_schema_changed", ""): lambda body: body["tools"][0].update(description="Searches twice."),
    ("reply_reordered", ""): lambda body: regroup_reply(body["messages"][3]),
    ("reply_split", ""): lambda body: split_reply(body["messages"], 3),
    ("first_message_rewritten", ""): lambda body: body["messages"][0]["content"][0].update(text="Other."),
    ("reminder_stripped", ""): lambda body: body["messages"][0]["content"].pop(1),
    ("message_rewritten", "user"): lambda body: body["messages"][2]["content"][0].update(text="Other."),
    ("message_rewritten", "assistant"): lambda body: body["messages"][1]["content"][1].update(text="Other."),
    ("tool_results_rewritten", ""): lambda body: body["messages"][4]["content"][0].update(content="Cleared."),
    ("tool_use_rewritten", ""): lambda body: body["messages"][3]["content"][1].update(input={"query": "Other."}),
    ("media_stripped", ""): lambda body: body["messages"][0]["content"].pop(),
    ("block_inserted", "assistant"): lambda body: body["messages"][1]["content"].append(make_text_block("More.")),
    ("block_inserted", "user"): lambda body: body["messages"][2]["content"].append(IMAGE),
    ("history_block_stripped", ""): lambda body: body["messages"][1]["content"].pop(1),
    ("rolling_truncation", ""): lambda body: body.update(messages=body["messages"][2:]),
    ("turn_removed", ""): lambda body: body.update(messages=body["messages"][:3] + body["messages"][5:]),
    ("tail_kept", ""): lambda body: body.update(messages=[make_user_message("Summary."), *body["messages"][5:]]),
    ("predecessor_missing", ""): lambda body: body["messages"][3]["content"].pop(0),
}


@pytest.fixture(scope="module")
def proxies(url):
    """A running proxy for each repair option."""
    with start_repairing_proxy(url) as plain, start_repairing_proxy(url, restores_user_text=True) as user_text:
        yield {"--repair": plain, "--repair-user-text": user_text}


def start_edited_conversation(url, platform, edit):
    first_message = make_user_message("Plan a trip.", "A reminder.", IMAGE)
    conversation = PlatformConversation(url, platform, messages=[first_message])
    conversation.run_turns("thinking,text,text", "thinking,tool_use,thinking,tool_use", "thinking,text")
    conversation.body = json.loads(json.dumps(conversation.body))
    edit(conversation.body)
    return conversation


@pytest.mark.parametrize("platform", ENDPOINTS)
@pytest.mark.parametrize(("cause", "variant"), EDITS)
def test_repair_option_is_the_first_that_keeps_the_thinking(proxies, platform, cause, variant):
    working_options = []
    for option, proxy in proxies.items():
        conversation = start_edited_conversation(proxy.url, platform, EDITS[cause, variant])
        response = conversation.send_messages()
        assert compute_effective_tools(proxy.last_request) == compute_effective_tools(conversation.body)
        assert bool(response.message.get("input_transformations")) == (
            "fallback" in response.headers["thinkbind-repair"]
        )
        if not response.message.get("input_transformations"):
            working_options.append(option)
    expected = get_repair_option(cause, RULES.get_model(MODEL, platform), platform, role=variant)
    assert next(iter(working_options), None) == expected


@pytest.mark.parametrize(("cause", "variant"), EDITS)
def test_each_edit_has_the_cause_that_names_it(url, cli, tmp_path, cause, variant):
    conversation = start_edited_conversation(url, "anthropic", EDITS[cause, variant])
    conversation.send_messages()
    (tmp_path / "capture.jsonl").write_text(conversation.format_capture())
    findings = json.loads(cli("check", "--format", "json", "capture.jsonl").stdout)["findings"]
    expected = get_repair_option(cause, RULES.get_model(MODEL), "anthropic", role=variant)
    assert [(finding["cause"], finding["repair"]) for finding in findings if finding["severity"] == "error"] == [
        (cause, expected)
    ]


@pytest.mark.parametrize(("model", "platform"), [("claude-sonnet-5", "anthropic"), (MODEL, "converse")])
def test_nothing_is_repairable_without_system_messages(model, platform):
    assert {get_repair_option(cause, RULES.get_model(model, platform), platform) for cause, _ in EDITS} == {None}


@pytest.mark.parametrize(
    ("platform", "path"),
    [("bedrock", f"{BEDROCK_PATH}/invoke-with-response-stream"), ("vertex", f"{VERTEX_PATH}:streamRawPredict")],
)
def test_cloud_streams_are_repaired(proxy, platform, path):
    conversation = PlatformConversation(proxy.url, platform)
    for number in range(3):
        response = conversation.send_messages(path=path, system=f"Version {number}.", stream=True)
        assert (response.status, response.headers.get("thinkbind-repair")) == (
            200,
            "repaired=system" if number else None,
        )
        content = DIALECTS[platform].decode_stream(response.data)["content"]
        conversation.messages.extend([{"role": "assistant", "content": content}, make_user_message("Go on.")])


def test_bedrock_gets_betas_in_the_body_and_a_token_count_in_its_envelope(proxy):
    conversation = PlatformConversation(proxy.url, "bedrock").run_turns("thinking,text")
    body = json.dumps(conversation.body | {"system": "You plan cruises."}).encode()
    envelope = {"input": {"invokeModel": {"body": b64encode(body).decode()}}}
    response = send_request(proxy.url, "POST", f"{BEDROCK_PATH}/count-tokens", envelope)
    assert response.message["inputTokens"] and response.headers["thinkbind-repair"] == "repaired=system"
    conversation.send_messages(tools=[make_tool("pay")])
    assert (proxy.last_request["anthropic_beta"], proxy.sent_betas[-1]) == ([betas.BINDING_CONTROLS], frozenset())


def test_signed_and_converse_requests_pass_unchanged(proxy):
    conversation = PlatformConversation(proxy.url, "bedrock")
    signature = {"authorization": "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20270101/us-east-1/bedrock/aws4_request"}
    content = send_request(proxy.url, "POST", conversation.path, conversation.body, signature).message["content"]
    conversation.messages.extend([{"role": "assistant", "content": content}, make_user_message("Go on.")])
    converse_body = {"messages": [{"role": "user", "content": [{"text": "Hello."}]}]}
    for path, body, headers in (
        (conversation.path, conversation.body | {"system": "You plan cruises."}, signature),
        (f"{BEDROCK_PATH}/converse", converse_body, {}),
    ):
        send_request(proxy.url, "POST", path, body, headers)
        assert proxy.sent_bodies[-1] == json.dumps(body).encode()
    assert proxy.interceptor.summary.skipped_requests == 3

"""Malformed requests get a client error, never a 500."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ScriptedConversation, make_text_block, make_tool, make_user_message, send_request

from thinkbind.protocol import betas

BETAS = {"anthropic-beta": ",".join(value for name, value in vars(betas).items() if name.isupper())}
COMPACT_EARLY = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
MISSING = object()
INVALID_VALUES = [
    MISSING,
    None,
    True,
    -1,
    1e300,
    10**30,
    "",
    " ",
    "\0",
    "\ud800",
    "system",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": []},
]


def iter_json_paths(value, path=()):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from iter_json_paths(child, (*path, key))


@pytest.fixture(scope="module")
def mutation_targets(server_url):
    """A (URL path, body, JSON path) for every value in a set of valid requests that covers every feature."""
    conversation = ScriptedConversation(server_url).run_turns("thinking,redacted_thinking,text,tool_use")
    cache_control = {"type": "ephemeral", "ttl": "1h"}
    uses = {"type": "tool_uses", "value": 0}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    conversation.messages[2]["content"][0]["content"] = [image, {"type": "tool_reference", "tool_name": "book"}]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool("pay")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "book"}},
    ]
    system_message = {
        "role": "system",
        "content": [make_text_block("Note.")],
        "clear_at": "next_user_message",
    }
    conversation.messages.extend(
        [{"role": "system", "content": changes, "output_config": {"effort": "low"}}, system_message]
    )
    edits = [
        {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
        {"type": "clear_tool_uses_20250919", "trigger": uses, "keep": uses, "clear_tool_inputs": ["search"]},
        COMPACT_EARLY,
    ]
    full_request = conversation.body | {
        "thinking": {
            "type": "adaptive",
            "display": "omitted",
            "block_binding": {"prefix_mismatch_behavior": "drop_block"},
        },
        "context_management": {"edits": edits},
        "cache_control": cache_control,
        "fallbacks": [{"model": "claude-opus-5", "thinking": {"type": "adaptive"}}],
        "output_config": {"format": {"type": "json_schema", "schema": make_tool("x")["input_schema"]}},
        "tool_choice": {"type": "auto"},
    }
    compacting = conversation.body | {"compaction": {"type": "summarize", "instructions": "Brief."}}
    [block] = send_request(server_url, "POST", "/v1/messages", compacting, BETAS).message["content"]
    unsigned = {name: value for name, value in block.items() if name != "signature"}
    minimal_request = {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [make_user_message("Hi.")]}
    requests = [
        ("/v1/messages", full_request),
        ("/v1/messages", minimal_request | {"thread": {"type": "create"}}),
        ("/v1/messages", minimal_request | {"compaction": {"type": "summarize"}}),
        ("/v1/messages/batches", {"requests": [{"custom_id": "a", "params": minimal_request}]}),
        (
            "/model/claude-fable-5-1/invoke",
            minimal_request | {"anthropic_beta": ["x"], "system": [make_text_block("Be kind.")]},
        ),
    ]
    for compaction_block in (block, unsigned):
        messages = [{"role": "assistant", "content": [compaction_block]}, make_user_message("Go on.")]
        requests.append(("/v1/messages", conversation.body | {"messages": messages}))
    for path, body in requests:
        assert send_request(server_url, "POST", path, body, BETAS).message
    return [(path, body, json_path) for path, body in requests for json_path in iter_json_paths(body)]


def mutate_body(body, json_path, value):
    parent = body = copy.deepcopy(body)
    for key in json_path[:-1]:
        parent = parent[key]
    if value is MISSING:
        del parent[json_path[-1]]
    else:
        parent[json_path[-1]] = value
    return body


@settings(max_examples=600)
@given(st.data())
def test_invalid_value_at_any_json_path_is_never_a_500(server_url, mutation_targets, data):
    path, body, json_path = mutation_targets[data.draw(st.integers(0, len(mutation_targets) - 1))]
    response = send_request(
        server_url, "POST", path, mutate_body(body, json_path, data.draw(st.sampled_from(INVALID_VALUES))), BETAS
    )
    assert response.status in (200, 400, 404), json_path


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/batches", "/v1/files", "/model/m/count-tokens"])
def test_malformed_and_oversized_bodies_are_rejected(server_url, path):
    for body in (b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"messages":' + b"[" * 100_000, b'{"input": 1}'):
        for kind in ("application/json", "multipart/form-data", "multipart/form-data; boundary=x"):
            assert send_request(server_url, "POST", path, body, {"content-type": kind}).status == 400, (body[:20], kind)
    assert (
        send_request(server_url, "POST", path, b"x", {"content-length": str(2**30), "content-type": kind}).status == 413
    )


@pytest.mark.parametrize(
    ("ignored", "fields"),
    [
        (b'"\xb9": 1', {"thread": {"type": "create"}}),
        (b'"unknown": "\xb9"', {"context_management": {"edits": [COMPACT_EARLY]}}),
        (b'"unknown": 1e999', {"context_management": {"edits": [COMPACT_EARLY]}}),
    ],
)
def test_invalid_ignored_field_is_a_400_when_the_whole_body_is_decoded(server_url, ignored, fields):
    body = json.dumps(
        {"model": "claude-fable-5-1", "max_tokens": 99, "messages": [make_user_message("Hi. " * 60_000)], **fields}
    )
    response = send_request(server_url, "POST", "/v1/messages", b"{%b, %b" % (ignored, body[1:].encode()), BETAS)
    assert response.status == 400


@pytest.mark.parametrize(
    ("path", "status"),
    [("/", 404), ("/v1/files/%00", 404), ("/files?limit=0", 400), ("/files?page=x", 404), ("/models?after_id=x", 404)],
)
def test_invalid_paths_and_queries_are_rejected(server_url, path, status):
    assert send_request(server_url, "GET", path).status == status


@pytest.mark.parametrize("headers", [{"origin": "https://page.test"}, {"host": "rebound.test"}])
def test_browser_requests_are_rejected_without_accounts(server_url, headers):
    assert send_request(server_url, "GET", "/v1/models", headers=headers).status == 403

"""Tests for model discovery, aliases, block compatibility between models, and server startup."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from model_server import build_reasoning_reply, encode_delta, encode_stream_end, encode_tool_call, start_model_server
from services import find_free_port
from support import ROOT, ScriptedConversation, build_clean_environment, make_user_message, send_request, start_server

KEY_ENVIRONMENT = {"THINKBIND_API_KEY": "test-key"}


def list_drop_reasons(response):
    return [transformation["reason"] for transformation in response.message["input_transformations"]]


@contextmanager
def start_backend_conversation(home, model_server, *arguments):
    with start_server(home, "serve", "--backend", model_server.url, *arguments, env=KEY_ENVIRONMENT) as server:
        yield ScriptedConversation(server.url)


@pytest.mark.parametrize(
    ("issuing_model", "reading_model", "can_read"),
    [
        ("main", "alias", True),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", "main", True),
        ("main", "successor", True),
        ("alias", "second_successor", True),
        ("successor", "main", False),
        ("claude-opus-4-5", "bound", False),
        ("a-claude-opus-4-5", "b-claude-opus-4-5", False),
        ("a-claude-opus-4-5", "claude-opus-4-5", False),
    ],
)
def test_block_compatibility_follows_aliases_and_succession(
    conversation, model_server, issuing_model, reading_model, can_read
):
    model_server.enqueue_replies(build_reasoning_reply("SECRET"))
    assert conversation.run_turn(model=issuing_model)["model"] == issuing_model
    assert list_drop_reasons(conversation.send_messages(model=reading_model)) == (
        [] if can_read else ["model_binding_mismatch"]
    )
    assert ("SECRET" in str(model_server.last_request)) == can_read


def test_prefix_check_applies_to_legacy_account_and_unchecked_claude_alias(conversation):
    conversation.key = "second-key"
    conversation.body["model"] = "claude-opus-4-5"
    conversation.run_turn()
    assert "bound to a different conversation" in conversation.send_messages(system="Edited.").error


@pytest.mark.parametrize(("name", "expected"), [("main", []), ("bound", ["organization_binding_mismatch"])])
def test_only_an_account_bound_model_drops_blocks_of_another_account(conversation, name, expected):
    conversation.run_turn(model=name)
    conversation.key = "second-key"
    assert list_drop_reasons(conversation.send_messages(model=name)) == expected


def test_unknown_models_and_keys_are_rejected(conversation, model_server, sdk_client):
    for name in ("claude-fable-5-1", "org/main-7b", "MAIN", "c-claude-opus-4-5"):
        assert (
            conversation.send_messages(model=name).status
            == conversation.send_messages(model=name, path="/v1/messages/count_tokens").status
            == 404
        )
    conversation.key = "unknown"
    assert conversation.send_messages().status == 401 and not model_server.requests
    assert [listed.id for listed in sdk_client.models.list()][:2] == ["main", "successor"]
    assert sdk_client.models.retrieve("alias").id == "main"


@pytest.mark.parametrize("fallbacks", [[{"model": "other"}], "default"])
def test_fallback_server_receives_partial_text_but_no_reasoning(conversation, model_server, deployment, fallbacks):
    conversation.betas.append("server-side-fallback-2026-07-01")
    model_server.enqueue_replies(
        build_reasoning_reply("SECRET"),
        [*build_reasoning_reply("SECRET", "Well,")[:2], encode_stream_end("content_filter")],
    )
    deployment.other_server.enqueue_replies(build_reasoning_reply("Mine.", "yes."))
    conversation.run_turn()
    reply = conversation.run_turn(fallbacks=fallbacks)
    assert [block["type"] for block in reply["content"]] == ["thinking", "text", "fallback", "thinking", "text"]
    assert reply["model"] == "other" and "SECRET" not in str(deployment.other_server.requests)
    assert deployment.other_server.last_request["messages"][-2] == {"role": "assistant", "content": "Well,"}
    conversation.send_messages(model="other")
    assert deployment.other_server.last_request["messages"][-2]["reasoning"] == "Mine."


def test_single_model_accepts_any_name_and_its_replacement_drops_its_blocks(tmp_path):
    with (
        start_model_server("old.gguf") as model_server,
        start_backend_conversation(tmp_path, model_server, "--record", "log.jsonl") as conversation,
    ):
        model_server.enqueue_replies([encode_delta(content="<think>SECRET</think>Done."), encode_stream_end()])
        conversation.run_turn()
        assert (
            list_drop_reasons(conversation.send_messages(model="anything")) == []
            and model_server.last_request["model"] == "old.gguf"
        )
    recorded = (tmp_path / "log.jsonl").read_text()
    assert "Done." in recorded and "SECRET" not in recorded and "test-key" not in recorded
    with (
        start_model_server("new.gguf") as model_server,
        start_backend_conversation(tmp_path, model_server, "--workers", 2) as new_conversation,
    ):
        for name in ("claude-fable-5-1", "old.gguf"):
            assert list_drop_reasons(new_conversation.send_messages(messages=conversation.messages, model=name)) != []
        assert "SECRET" not in str(model_server.requests)


@pytest.mark.parametrize(("listed", "status"), [(["a", "b"], 404), ([], 200)])
def test_unlisted_model_is_rejected_only_if_the_server_lists_models(tmp_path, listed, status):
    with (
        start_model_server(*listed) as model_server,
        start_backend_conversation(tmp_path, model_server) as conversation,
    ):
        conversation.run_turn(model="a")
        assert (
            list_drop_reasons(conversation.send_messages(model="b")) == ["model_binding_mismatch"]
            and model_server.last_request["model"] == "b"
        )
        assert conversation.send_messages(model="c", messages=[make_user_message("Hi")]).status == status
        assert send_request(conversation.url, "GET", "/v1/models/a").message["capabilities"]["pdf_input"] == {
            "supported": False
        }


def test_unreachable_server_warns_at_startup_and_fails_requests(tmp_path):
    backend = f"http://127.0.0.1:{find_free_port()}/v1"
    with start_server(tmp_path, "serve", "--backend", backend, env=KEY_ENVIRONMENT, stderr=subprocess.PIPE) as server:
        assert "/v1/models does not answer" in server.process.stderr.readline()
        assert "cannot be reached" in ScriptedConversation(server.url).send_messages().json["error"]["message"]


@pytest.mark.parametrize("listing", [{"data": []}, {"ok": True}])
def test_empty_or_invalid_model_list_accepts_any_name(tmp_path, listing):
    with start_model_server() as model_server:
        model_server.responses_by_path = {"/v1/models": listing}
        with start_backend_conversation(tmp_path, model_server) as conversation:
            assert conversation.send_messages(model="a").status == 200 and model_server.last_request["model"] == "a"


@pytest.mark.parametrize(
    ("owner", "expected_named_choice", "expected_none_choice"),
    [("vllm", {"type": "function", "function": {"name": "book"}}, "none"), ("llamacpp", "required", None)],
)
def test_tool_choice_format_depends_on_server_type(tmp_path, owner, expected_named_choice, expected_none_choice):
    with start_model_server() as model_server:
        model_server.responses_by_path = {"/v1/models": {"data": [{"id": "a", "owned_by": owner}]}}
        model_server.enqueue_replies(*2 * [[encode_tool_call(0, name="book"), encode_stream_end()]])
        with start_backend_conversation(tmp_path, model_server) as conversation:
            assert conversation.send_messages(tool_choice={"type": "tool", "name": "book"}).status == 200
            assert model_server.last_request["tool_choice"] == expected_named_choice
            assert conversation.send_messages(tool_choice={"type": "none"}).status == 500  # the tool call is rejected
            assert model_server.last_request.get("tool_choice") == expected_none_choice and (
                "tools" in model_server.last_request
            ) == bool(expected_none_choice)


@pytest.mark.parametrize(
    ("arguments", "config", "env", "expected_text"),
    [
        ([], "", {}, "set THINKBIND_API_KEY"),
        (["--keep-going"], "", KEY_ENVIRONMENT, "--keep-going is for the simulator"),
        (["--record", "log"], "[models.a]\nshow = 'full'", KEY_ENVIRONMENT, "--record would write down"),
        (
            [],
            "[models.a]\nurl = 'http://me:SECRET@127.0.0.1'",
            KEY_ENVIRONMENT,
            "models.a: the URL may have a path, but no credentials",
        ),
        ([], "[models.a]\nkey_variable = 'SECRET'", KEY_ENVIRONMENT, "models.a: the environment variable"),
        ([], "[models.a]\naliases = ['b']\n[models.b]", KEY_ENVIRONMENT, "'b' already names 'b'"),
        ([], "[models.a]\nprefix_check = 'none'", KEY_ENVIRONMENT, "prefix_check"),
    ],
)
def test_invalid_startup_options_exit_with_one_line_error(cli, tmp_path, arguments, config, env, expected_text):
    (tmp_path / "server.toml").write_text(config)
    backend = f"http://127.0.0.1:{find_free_port()}/v1"
    result = cli("serve", "--port", 0, "--backend", backend, "--config", "server.toml", *arguments, env=env)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert expected_text in result.stderr and "SECRET" not in result.stderr


@pytest.mark.parametrize(
    ("prompt", "expected_types"), [("assistant\n<think>\n", ["thinking"]), ("assistant\n", ["text"])]
)
def test_think_tag_is_detected_from_llama_cpp_template(tmp_path, prompt, expected_types):
    with start_model_server() as model_server:
        model_server.responses_by_path = {
            "/v1/models": {"data": [{"id": "a", "owned_by": "llamacpp"}]},
            "/apply-template": {"prompt": prompt},
        }
        model_server.answer_think_tag_request = lambda _: [encode_delta(content="A sum.</think>5"), encode_stream_end()]
        model_server.enqueue_replies([encode_delta(content="Cut"), encode_stream_end("length")])
        with start_backend_conversation(tmp_path, model_server) as conversation:
            assert [block["type"] for block in conversation.run_turn()["content"]] == expected_types


def test_documentation_examples_run(tmp_path):
    examples = dict(re.findall(r"```(python|toml)\n(.*?)```", (ROOT / "docs" / "backend.md").read_text("utf-8"), re.S))
    (tmp_path / "server.toml").write_text(examples["toml"])
    with start_server(tmp_path, "serve", "--config", "server.toml", env=KEY_ENVIRONMENT) as server:
        assert send_request(server.url, "GET", "/v1/models/claude-opus-5-5").message["id"] == "large"
    with start_model_server("a") as model_server, start_backend_conversation(tmp_path, model_server) as conversation:
        command = [sys.executable, "-c", examples["python"].replace("http://127.0.0.1:8787", conversation.url)]
        assert "thinking=''" in subprocess.check_output(
            command, env=build_clean_environment(tmp_path, **KEY_ENVIRONMENT), text=True
        )

"""Tests that tags in an answer are preserved, and that a test request resolves `think_tag = "unknown"`."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from model_server import encode_content, encode_delta, encode_stream_end, encode_tool_call, start_model_server
from support import ScriptedConversation, start_server

ANSWERS = ['re.sub(r"<think>.*?</think>", "", s)', "Close it with </think> now.", "Open it with <think> now."]
JSON_FORMAT = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
_model_numbers = itertools.count()


def list_blocks(reply):
    return [block.get("text", block["type"]) for block in reply["content"]]


@pytest.fixture(scope="module")
def unlisted_deployment(tmp_path_factory):
    """The URL of a server that treats each name as a new model, and its model server."""
    home = tmp_path_factory.mktemp("think_tag")
    with (
        start_model_server() as model_server,
        start_server(home, "serve", "--backend", model_server.url, env={"THINKBIND_API_KEY": "test-key"}) as server,
    ):
        yield server.url, model_server


@pytest.fixture
def untested(unlisted_deployment):
    """A conversation with a model that has had no test request, and its model server."""
    url, model_server = unlisted_deployment
    model_server.think_tag_requests.clear()
    model_server.requests.clear()
    return ScriptedConversation(url, model=f"model-{next(_model_numbers)}"), model_server


@pytest.mark.parametrize("answer", [*ANSWERS, "<think>is a tag</think>"])
@pytest.mark.parametrize("name", ["main", "opened", "tagged"])
def test_tags_after_the_reasoning_are_part_of_the_answer(conversation, model_server, name, answer):
    model_server.enqueue_replies(
        [encode_delta(reasoning_content="SECRET"), *encode_content(answer)],
        encode_content(f"<think>SECRET</think>{answer}"),
    )
    for _ in range(2):
        assert list_blocks(conversation.send_messages(model=name).message) == ["thinking", answer]


@pytest.mark.parametrize("answer", ANSWERS)
def test_tags_in_a_reply_without_reasoning_are_part_of_the_answer(conversation, model_server, answer):
    model_server.enqueue_replies(encode_content(answer))
    assert list_blocks(conversation.send_messages().message) == [answer]


def test_json_answer_in_an_opened_tag_may_contain_the_closing_tag(conversation, model_server):
    answer = json.dumps({"tag": "</think>"})
    model_server.enqueue_replies(encode_content(answer), encode_content("SECRET"))
    assert list_blocks(conversation.send_messages(model="opened", output_config=JSON_FORMAT).message) == [answer]
    assert b"SECRET" not in conversation.send_messages(model="opened", output_config=JSON_FORMAT, stream=True).data


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
@pytest.mark.parametrize(
    ("test_reply", "expected"),
    [
        (encode_content("5"), ["Untagged"]),
        (encode_content("<think>A sum", "length"), ["Untagged"]),
        ([encode_delta(reasoning="A sum"), encode_stream_end("length")], ["Untagged"]),
        (encode_content("A sum.</think>5"), ["thinking"]),
    ],
)
def test_one_test_request_determines_how_untagged_text_is_read(untested, test_reply, expected, finish_reason):
    conversation, model_server = untested
    model_server.answer_think_tag_request = lambda _: test_reply
    for _ in range(2):
        model_server.enqueue_replies(encode_content("Untagged", finish_reason))
        assert list_blocks(conversation.send_messages().message) == expected
    assert len(model_server.think_tag_requests) == 1


def test_disabled_thinking_has_its_own_test_request(untested):
    conversation, model_server = untested
    model_server.answer_think_tag_request = lambda request: encode_content(
        "5" if "chat_template_kwargs" in request else "A sum.</think>5"
    )
    model_server.enqueue_replies(*[encode_content("Untagged", "length")] * 2)
    assert list_blocks(conversation.send_messages().message) == ["thinking"]
    assert list_blocks(conversation.send_messages(thinking={"type": "disabled"}).message) == ["Untagged"]


@pytest.mark.parametrize("test_reply", [encode_content("SECRET", "length"), encode_content(""), (400, [b"{}"])])
def test_inconclusive_test_request_gives_an_error_and_is_repeated(untested, test_reply):
    conversation, model_server = untested
    model_server.answer_think_tag_request = lambda _: test_reply
    response = conversation.send_messages()
    assert response.status == 500
    assert b"`think_tag`" in response.data and b"SECRET" not in response.data
    assert not model_server.requests
    model_server.answer_think_tag_request = lambda _: encode_content("5")
    assert conversation.send_messages().status == 200


def test_concurrent_first_requests_share_one_test_request(untested):
    conversation, model_server = untested
    model_server.answer_think_tag_request = lambda _: [lambda _: time.sleep(0.2), *encode_content("5")]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: conversation.send_messages().status, range(4))) == [200] * 4
    assert len(model_server.think_tag_requests) == 1


@pytest.mark.parametrize(
    ("part", "stop_reason"),
    [
        (encode_delta(content="Again again"), "end_turn"),
        (encode_tool_call(0, name="book", arguments='{"city": "again again'), "max_tokens"),
    ],
)
def test_repetition_is_a_stop(conversation, model_server, part, stop_reason):
    model_server.enqueue_replies([part, encode_stream_end("repetition", completion_tokens=5)])
    assert conversation.send_messages().message["stop_reason"] == stop_reason

"""The digests and metadata of blocks, and what only a parser with `serving=True` rejects or retains."""

import json

import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.history import EMPTY_HISTORY, Reference
from thinkbind.binding.parser import RequestParser
from thinkbind.protocol.errors import ApiError

CALL = {"type": "tool_use", "id": "t", "name": "book", "input": {}}
THINKING = {"type": "thinking", "thinking": "", "signature": "s"}
MARKER = {"type": "ephemeral"}
REFERENCE = {"type": "tool_reference", "tool_name": "pay"}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "pay"}}


def parse_request(*messages, serving=False, **fields):
    return RequestParser(serving=serving).parse(json.dumps({"messages": messages, **fields}).encode())


def digest_single_block(block, serving=False):
    [digested] = parse_request(make_user_message(block), serving=serving).history.message.blocks
    return digested


def list_digests(*messages):
    return [block.digest for node in parse_request(*messages).history.list_nodes() for block in node.message.blocks]


def make_system_message(content, **more):
    return {"role": "system", "content": content, **more}


def make_tool_result(**fields):
    return {"type": "tool_result", "tool_use_id": "t", **fields}


def make_media_block(kind, **source):
    return {"type": kind, "source": source}


def make_compaction_block(**fields):
    return {"type": "compaction", "content": "So far.", **fields}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ([], [{"type": "compaction", "content": None}], True),
        ([make_tool_result()], [make_tool_result(content=[{"type": "fallback"}])], True),
        (
            [make_compaction_block(tool_changes=[REMOVAL])],
            [make_compaction_block(tool_changes=[REMOVAL | {"cache_control": MARKER}])],
            True,
        ),
        ([{"type": "new", "text": "a"}], [{"type": "new", "text": "a "}], False),
        ([{"type": "new"}], [{"type": "new", "content": []}], False),
        (
            [{"type": "new", "parts": [make_text_block("a")]}],
            [{"type": "new", "parts": [make_text_block("a ")]}],
            False,
        ),
        ([{"type": "new", "a": {"definition": {}}}], [{"type": "new", "a": {"definition": {"strict": False}}}], False),
        ([make_media_block("new", type="url", url="a")], [make_media_block("new", type="url", url="b")], False),
        (
            [make_media_block("document", type="url", url="a")],
            [make_media_block("document", type="url", url="b")],
            True,
        ),
    ],
)
def test_digests_are_equal_only_for_equivalent_content(one, other, same):
    assert (list_digests(make_user_message(*one)) == list_digests(make_user_message(*other))) is same


@pytest.mark.parametrize("kind", ["tool_use", "server_tool_use", "web_search_tool_result", "new"])
@pytest.mark.parametrize("caller", [{"type": "direct"}, {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}])
def test_caller_is_ignored(kind, caller):
    assert digest_single_block({"type": kind}).digest == digest_single_block({"type": kind, "caller": caller}).digest


@pytest.mark.parametrize(
    ("fields", "is_edit"),
    [
        ({"input_examples": []}, False),
        ({"input_schema": {"properties": None, "required": None}}, False),
        ({"input_schema": {"required": []}}, True),
        ({"input_schema": {"default": None}}, True),
        ({"eager_input_streaming": None}, False),
        ({"eager_input_streaming": False}, True),
    ],
)
def test_only_tool_defaults_leave_the_digest_unchanged(fields, is_edit):
    tool = {"name": "clock", "input_schema": {}}
    assert (parse_request(tools=[tool]).tools.digest != parse_request(tools=[tool | fields]).tools.digest) is is_edit


def test_an_mcp_result_has_the_defaults_of_any_result():
    plain = {"type": "mcp_tool_result", "content": "Done."}
    assert (
        digest_single_block(plain).digest
        == digest_single_block(plain | {"content": [make_text_block("Done.")], "is_error": False}).digest
    )


@pytest.mark.parametrize("field", ["input", "input_schema", "input_examples", "output_schema"])
def test_a_null_in_user_data_changes_the_digest(field):
    assert (
        digest_single_block({"type": "new", field: {}}).digest
        != digest_single_block({"type": "new", field: {"a": None}}).digest
    )


def test_the_text_of_a_turn_scoped_message_changes_the_digest():
    one, other = (make_system_message(text, clear_at="next_user_message") for text in ("Be brief.", "Be long."))
    assert list_digests(one) != list_digests(other)
    assert [parse_request(item).history.message.clear_at for item in (one, make_system_message("Hi."))] == [
        "next_user_message",
        None,
    ]


def test_an_effort_message_needs_no_content_and_has_no_tokens():
    [effort] = parse_request({"role": "system", "output_config": {"effort": "low"}}).history.message.blocks
    assert (effort.kind, effort.token_count, effort.digest[:1]) == ("effort", 0, b"s")
    with pytest.raises(ApiError, match=r"messages\.0\.content: Field required"):
        parse_request({"role": "user"})


def test_an_empty_string_yields_no_block():
    assert parse_request(make_user_message("Hi."), system="", serving=True).system.blocks == ()
    assert parse_request({"role": "user", "content": ""}).history.message.sent_block_count == 0


def test_tool_calls_and_results_record_id_name_and_status():
    assert (
        digest_single_block(CALL).call_id,
        digest_single_block(CALL).tool_name,
        digest_single_block(make_tool_result()).call_id,
    ) == ("t", "book", "t")
    statuses = [
        digest_single_block(make_tool_result(**fields)).status
        for fields in ({}, {"is_error": True}, {"status": "running"})
    ]
    assert statuses == ["", "failed", "running"]
    abandoned = parse_request(make_user_message("Wait.", CALL, {"type": "fallback"})).history.message.abandoned_blocks
    assert [block.call_id for block in abandoned] == ["t"]


def test_only_blocks_with_a_signature_have_signed_status():
    blocks = (THINKING, {"type": "thinking"}, make_compaction_block(signature="s"), make_compaction_block())
    assert [digest_single_block(block).status for block in blocks] == ["signed", "", "signed", ""]


def test_visible_thinking_text_is_digested_separately_from_the_block_id():
    none, one, other = (digest_single_block(THINKING | {"thinking": text}) for text in (None, "Hm.", "Aha."))
    assert none.digest == one.digest == other.digest
    assert (
        digest_single_block(THINKING).visible_text_digest
        == none.visible_text_digest
        != one.visible_text_digest
        != other.visible_text_digest
    )


@pytest.mark.parametrize(
    ("block", "ttl"),
    [
        (make_text_block("a"), ""),
        (make_text_block("a", cache_control=MARKER), "5m"),
        (make_text_block("a", cache_control=MARKER | {"ttl": "1h"}), "1h"),
        (make_tool_result(content=[make_text_block("a", cache_control=MARKER), make_text_block("b")]), "5m"),
    ],
)
def test_cache_control_sets_the_ttl(block, ttl):
    assert digest_single_block(block).cache_ttl == ttl


@pytest.mark.parametrize(
    ("block", "references", "count"),
    [
        (make_media_block("document", type="file", file_id="f"), [("file", "f")], 1),
        (
            make_media_block("document", type="content", content=[make_media_block("image", type="url", url="u")]),
            [("url", "u")],
            2,
        ),
        (make_media_block("image", type="base64", data="AA"), [], 1),
        ({"type": "tool_search_tool_result", "content": {"tool_references": [REFERENCE]}}, [("tool", "pay")], 0),
    ],
)
def test_references_are_found_at_any_depth(block, references, count):
    assert (digest_single_block(block).references, digest_single_block(block).media_count) == (
        tuple(Reference(*item) for item in references),
        count,
    )


def test_token_count_depends_on_text_length_but_not_image_size():
    for block in (make_text_block("a" * 40_000), make_media_block("document", type="text", data="a" * 40_000)):
        assert digest_single_block(block).token_count == pytest.approx(10_000, abs=50)
    for data in ("AA", "A" * 40_000):
        assert digest_single_block(make_media_block("image", type="base64", data=data)).token_count == pytest.approx(
            1_500, abs=50
        )


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"messages": [make_user_message("")]}, "text content blocks must be non-empty"),
        ({"system": [{"type": "text"}]}, r"system\.0\.text: Field required"),
        ({"tools": [{"name": "a"}]}, "input_schema: Field required"),
        ({"tools": [make_tool("a", defer_loading=True, cache_control=MARKER)]}, "cannot have both"),
    ],
)
def test_only_a_serving_parser_validates_the_schema(fields, error):
    assert parse_request(**fields).body.messages is not None
    with pytest.raises(ApiError, match=error):
        parse_request(serving=True, **fields)


@pytest.mark.parametrize("serving", [True, False])
def test_only_a_serving_parser_retains_signatures_and_definitions(serving):
    addition = REMOVAL | {"type": "tool_addition"}
    request = parse_request(
        make_user_message(THINKING, make_compaction_block(), CALL),
        make_system_message([addition, REMOVAL]),
        tools=[make_tool("a")],
        serving=serving,
    )
    thinking, summary, call, *changes = (
        block for node in request.history.list_nodes() for block in node.message.blocks
    )
    kept = (
        thinking.signature,
        summary.canonical_form,
        *(item.canonical_form for item in changes),
        request.tools.tools["a"].definition,
    )
    assert [bool(item) for item in kept] == [serving] * 5
    assert call.canonical_form is None


def test_unnamed_toolsets_get_distinct_names():
    tools = [{"type": "mcp_toolset", "mcp_server_name": name} for name in "ab"]
    assert list(parse_request(tools=tools).tools.tools) == ["mcp_toolset:a", "mcp_toolset:b"]


def test_a_history_exposes_its_first_message_and_thinking_blocks():
    history = parse_request(
        make_user_message("Hi."),
        {"role": "assistant", "content": [make_text_block("So."), THINKING]},
        make_user_message("And?"),
    ).history
    assert {node.first_message for node in history.list_nodes()} == {history.list_nodes()[0].message}
    assert [node.format_path(block) for node, block in history.list_thinking_blocks()] == ["messages.1.content.1"]
    assert EMPTY_HISTORY.list_nodes() == []


def test_a_leading_system_message_is_not_merged():
    assert [
        node.merged_index
        for node in parse_request(make_system_message("Hi."), make_user_message("Hi.")).history.list_nodes()
    ] == [
        0,
        1,
    ]


@pytest.mark.parametrize("block", [THINKING | {"signature": "s" * 10**5}, make_compaction_block(content="s" * 10**5)])
def test_size_bytes_counts_only_retained_text(block):
    assert parse_request(make_user_message(block), make_user_message("Hi."), serving=True).history.size_bytes > 10**5
    assert parse_request(make_user_message(block), make_user_message("s" * 10**5)).history.size_bytes < 10**4


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_a_digest_starts_with_its_roles_initial(role):
    assert list_digests({"role": role, "content": "Hi."})[0][:1] == role[:1].encode()

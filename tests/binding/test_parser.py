"""Unusual and malformed request bodies either parse or raise `ApiError`."""

import copy
import json
import tracemalloc
from contextlib import suppress

import pytest
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.parser import RequestParser
from thinkbind.protocol.errors import ApiError

both_serving_modes = pytest.mark.parametrize("serving", [True, False])

BODY_WITH_ALL_FEATURES = {
    "system": [make_text_block("Hi.", cache_control={"type": "ephemeral", "ttl": "1h"})],
    "tools": [make_tool("search", type="custom", defer_loading=False)],
    "messages": [
        make_user_message({"type": "image", "source": {"type": "url", "url": "u"}}),
        {
            "role": "assistant",
            "content": [
                {"type": "compaction", "content": "So far.", "signature": "s", "tool_changes": []},
                {"type": "thinking", "thinking": "", "signature": "s"},
                {"type": "tool_use", "id": "t", "name": "search", "input": {}},
                {"type": "fallback"},
            ],
        },
        make_user_message(
            {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "a"}]}
        ),
        {
            "role": "system",
            "clear_at": "never",
            "output_config": {"effort": "low"},
            "content": [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool("pay")}}],
        },
    ],
}


def iter_single_replacements(value, replacement):
    yield replacement
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in iter_single_replacements(value[key], replacement):
            changed = copy.copy(value)
            changed[key] = inner
            yield changed


@both_serving_modes
@pytest.mark.parametrize("replacement", [None, 0, 1.5, True, "", "x", [], [[]], [None], {}, {"type": []}])
def test_any_value_at_any_path_parses_or_raises_api_error(serving, replacement):
    assert RequestParser(serving=serving).parse(json.dumps(BODY_WITH_ALL_FEATURES).encode()).history.index == 3
    for body in iter_single_replacements(BODY_WITH_ALL_FEATURES, replacement):
        with suppress(ApiError):
            RequestParser(serving=serving).parse(json.dumps(body).encode())


@both_serving_modes
@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"{}", "messages: Field required"),
        (b'{"messages": [', "The request body is not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "messages.0 is not valid JSON"),
        (b'{"messages": [{"role": "user", "content": 5}]}', "messages.0.content: Input should be a valid list"),
        (b'{"messages": [{"role": "user", "content": [{"type": []}]}]}', "messages.0.content.0.type: Input should"),
        (b'{"messages": [{"role": "user", "content": "a", "n": 1e999}]}', "Number out of range"),
        (b'{"messages": [], "system": false}', "system: Input should be a valid list"),
        (b'{"messages": [], "tools": {}}', "tools: Input should be a valid list"),
        (b'{"messages": [], "tool_choice": {}}', "tool_choice.type: Field required"),
        pytest.param(b'{"messages": [' + b"0," * 100_000 + b"0]}", "messages: at most 100000", id="too many"),
    ],
)
def test_the_error_names_the_path(serving, data, error):
    with pytest.raises(ApiError, match=error):
        RequestParser(serving=serving).parse(data)


def make_nested_message(levels):
    """Return the JSON of a message that is `levels` deep, in the shape that needs the most stack frames."""
    pairs, odd = divmod(levels, 2)
    opening = '{"role": "user", "type": "tool_result", "tool_use_id": "t", "content": ['
    return opening * pairs + '{"type": "x"}' * odd + "]}" * pairs


@both_serving_modes
def test_nesting_has_a_limit(serving):
    parser = RequestParser(serving=serving)
    assert parser.parse(f'{{"messages": [{make_nested_message(128)}]}}'.encode()).history.index == 0
    for levels in (129, 900, 100_000):
        deep = make_nested_message(levels)
        for fields in (f"[{deep}]", f'[], "tools": [{deep}]', f'[], "output_config": {{"format": {deep}}}'):
            with pytest.raises(ApiError, match="the limit is 128 levels"):
                parser.parse(f'{{"messages": {fields}}}'.encode())


def test_a_checkpoint_does_not_change_the_error_message(conversation):
    conversation.add_turns(12).messages.append({"role": "user", "content": 5})
    data = json.dumps(conversation.body).encode()
    for broken in (data, data[:-9]):
        with pytest.raises(ApiError) as warm:
            conversation.validate_request(broken)
        with pytest.raises(ApiError) as cold:
            conversation.copy_with_empty_caches().validate_request(broken)
        assert warm.value.message == cold.value.message


def make_tool_call(number):
    return f'{{"type": "tool_use", "id": "t", "name": "n", "input": {{"n": {number}}}}}'


def make_tool_result(**fields):
    return json.dumps({"type": "tool_result", "tool_use_id": "t", **fields})


def make_tool_addition(**fields):
    return json.dumps(
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool("a", **fields)}}
    )


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (make_tool_call("1e23"), make_tool_call(10**23), True),
        (make_tool_call("-0.0"), make_tool_call(0), True),
        (make_tool_call(2**53), make_tool_call(2**53 + 1), False),
        (make_tool_result(), make_tool_result(content=""), True),
        (make_tool_result(), make_tool_result(content=[]), True),
        (make_tool_result(), make_tool_result(content=0), False),
        (make_tool_addition(), make_tool_addition(strict=False, cache_control={"type": "ephemeral"}), True),
        (make_tool_addition(), make_tool_addition(strict=0), False),
        ('{"type": "x", "definition": {}}', '{"type": "x", "definition": {"strict": false}}', False),
    ],
)
def test_canonical_form_normalizes_numbers_and_defaults(one, other, same):
    bodies = (f'{{"messages": [{{"role": "user", "content": [{block}]}}]}}'.encode() for block in (one, other))
    messages = (RequestParser().parse(body).history.message for body in bodies)
    assert (len({message.blocks[0].digest for message in messages}) == 1) is same


def test_the_checkpoints_of_many_short_conversations_stay_near_the_cache_limit():
    max_cache_bytes = 2**18
    parser = RequestParser(max_cache_bytes=max_cache_bytes)
    tracemalloc.start()
    for number in range(400):
        messages = [{"role": "user", "content": f"{number} {index} " * 70} for index in range(16)]
        parser.parse(json.dumps({"model": "claude-fable-5-1", "messages": messages}).encode())
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 4 * max_cache_bytes

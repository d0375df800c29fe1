"""Property tests: equivalent requests pass, edits fail, and caching does not change a result."""

import copy
import json
import random

from hypothesis import example, given
from hypothesis import strategies as st
from support import make_text_block, make_tool, make_user_message

from thinkbind.binding.state import Account

MODELS = [
    "claude-fable-5-1",
    "claude-fable-5-2",
    "claude-opus-5-5",
    "claude-sonnet-5-5",
    "claude-opus-5",
    "claude-next",
]
ACCOUNTS = [Account("ann"), Account("ann", legacy=True), Account("bob"), Account("bob", linked=frozenset({"ann"}))]
MARKER = {"type": "ephemeral"}

texts = st.text(st.characters(codec="utf-8"), max_size=8).map(lambda middle: f"a {middle}z")
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
calls = values.map(lambda value: {"type": "tool_use", "id": "t", "name": "search", "input": {"n": 1, "q": value}})
results = texts.map(lambda text: {"type": "tool_result", "tool_use_id": "t", "content": [make_text_block(text)]})
unknown_blocks = texts.map(lambda text: {"type": "hologram", "scene": text})
thinking_types = st.sampled_from(["thinking", "redacted_thinking"])
turns = st.tuples(
    st.lists(thinking_types | texts.map(make_text_block) | calls | unknown_blocks, max_size=3).map(
        lambda more: ["thinking", *more]
    ),
    st.lists(texts.map(make_text_block) | results, min_size=1, max_size=2),
)
scripts = st.lists(turns, min_size=2, max_size=4)
rngs = st.integers(0, 2**32).map(random.Random)


def play_script(create_conversation, script):
    conversation = create_conversation(system=[make_text_block("You plan trips.")])
    for reply, next_content in script:
        conversation.add_turn(*reply, next_content=next_content)
    return conversation


def list_blocks(conversation, *kinds):
    return [
        (message_index, block_index, block)
        for message_index, message in enumerate(conversation.messages)
        for block_index, block in enumerate(message["content"])
        if block["type"] in kinds
    ]


def vary_json_syntax(value, rng):
    if isinstance(value, dict):
        return {key: vary_json_syntax(value[key], rng) for key in rng.sample(sorted(value), len(value))}
    if isinstance(value, list):
        return [vary_json_syntax(item, rng) for item in value]
    return float(value) if type(value) is int else value


@given(scripts, st.sampled_from(MODELS), st.sampled_from(ACCOUNTS), rngs)
def test_an_append_only_history_never_fails(create_conversation, script, model, account, rng):
    conversation = create_conversation()
    for reply, next_content in script:
        conversation.add_turn(*reply, next_content=next_content, model=model, account=account)
        if rng.random() < 0.3:
            conversation.messages.append({"role": "system", "content": "Be brief.", "clear_at": "next_user_message"})
        assert conversation.validate_request(model=model, account=account, behavior="error").state.mismatches == []


HARMLESS = {
    "text": [{"cache_control": MARKER}, {"citations": []}, {"citations": None}],
    "tool_use": [{"cache_control": MARKER}, {"caller": {"type": "direct"}}, {"toolset_name": None}],
    "tool_result": [{"cache_control": MARKER}, {"is_error": False}, {"status": "completed"}],
    "hologram": [{"cache_control": MARKER}, {"depth": None}],
    "thinking": [{"thinking": "Something else."}],
}
TOOL_DEFAULTS = {
    "type": "custom",
    "strict": False,
    "defer_loading": False,
    "input_examples": [],
    "allowed_callers": ["direct"],
    "cache_control": MARKER,
}


def vary_content_form(content, rng):
    """Return content with the same canonical form as `content`."""
    content = [block | rng.choice([{}, *HARMLESS.get(block["type"], [])]) for block in content]
    for block in content:
        if block["type"] == "text":
            block["text"] = rng.choice(["", " ", "\n"]) + block["text"] + rng.choice(["", "\t\n"])
        elif block["type"] == "tool_result":
            block["content"] = vary_content_form(block["content"], rng)
    if rng.random() < 0.3:
        content.insert(rng.randint(0, len(content)), make_text_block(" \n"))
    lone_text = len(content) == 1 and content[0]["type"] == "text"
    return content[0]["text"] if lone_text and rng.random() < 0.5 else content


@given(scripts, rngs)
def test_harmless_changes_pass_all_at_once(create_conversation, script, rng):
    conversation = play_script(create_conversation, script)
    messages = []
    for message in conversation.messages[: rng.randint(2, len(conversation.messages))]:
        split_index = rng.randrange(len(message["content"]))
        parts = filter(None, (message["content"][:split_index], message["content"][split_index:]))
        messages += [{"role": message["role"], "content": vary_content_form(part, rng)} for part in parts]
    tools = [item | dict(rng.sample(sorted(TOOL_DEFAULTS.items()), 3)) for item in conversation.body["tools"]]
    tools.append(make_tool("unused", defer_loading=True))
    body = {
        "system": vary_content_form(conversation.body["system"], rng),
        "tools": rng.sample(tools, len(tools)),
        "messages": [*messages, make_user_message("Another branch.")],
        "metadata": {"user_id": "u"},
        "tool_choice": {"type": "none"},
    }
    data = json.dumps(vary_json_syntax(body, rng), indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
    assert conversation.validate_request(data.encode()).state.mismatches == []


EDITS = {
    "text": [
        lambda block: [block | {"text": block["text"].replace(" ", "  ", 1)}],
        lambda block: [block | {"text": block["text"].upper()}],
        lambda block: [make_text_block(block["text"][:1]), make_text_block(block["text"][1:])],
        lambda block: [block | {"is_error": False}],
    ],
    "tool_use": [
        lambda block: [block | {"id": "other"}],
        lambda block: [block | {"input": block["input"] | {"more": None}}],
        lambda block: [block | {"input": block["input"] | {"cache_control": MARKER}}],
        lambda block: [block | {"input": block["input"] | {"n": True}}],
    ],
    "tool_result": [
        lambda block: [block | {"is_error": True}],
        lambda block: [block | {"is_error": 0}],
        lambda block: [block | {"content": "[cleared]"}],
    ],
    "hologram": [lambda block: [block | {"status": "completed"}], lambda block: [block | {"citations": []}]],
}
EDITS_OF_ANY = [
    lambda block: [],
    lambda block: [block, make_text_block("More.")],
    lambda block: [block | {"colour": "red"}],
]


@given(scripts, rngs)
def test_an_edit_fails_exactly_the_blocks_after_it(create_conversation, script, rng):
    original = play_script(create_conversation, script)
    for message_index, block_index, block in list_blocks(original, *EDITS):
        conversation = original.copy_with_empty_caches()
        edited = rng.choice(EDITS[block["type"]] + EDITS_OF_ANY)(block)
        conversation.messages[message_index]["content"][block_index : block_index + 1] = edited
        later = conversation.list_thinking_paths(after=(message_index, block_index - 1))
        assert conversation.validate_request(behavior="drop_block").failing_paths == later
        assert bool(conversation.validate_request().error) == bool(later)


@given(scripts, st.sampled_from(["system", "no system", "new tool", "no tool", "description", "schema", "deferral"]))
def test_an_edit_of_the_system_prompt_or_the_tools_fails_every_block(create_conversation, script, edit):
    conversation = play_script(create_conversation, script)
    search, book = conversation.body["tools"]
    conversation.body |= {
        "system": {"system": "You plan  trips."},
        "no system": {"system": None},
        "new tool": {"tools": [search, book, make_tool("pay")]},
        "no tool": {"tools": [book]},
        "description": {"tools": [search, book | {"description": ""}]},
        "schema": {"tools": [search, book | {"input_schema": book["input_schema"] | {"title": None}}]},
        "deferral": {"tools": [search, book | {"defer_loading": True}]},
    }[edit]
    assert conversation.validate_request(behavior="drop_block").failing_paths == conversation.list_thinking_paths()


def apply_random_edit(conversation, rng, earlier):
    """Apply a random edit that agents make to a history, or none. `earlier` holds bodies to rewind to."""
    index = rng.randrange(len(conversation.messages))
    content = conversation.messages[index]["content"]
    match rng.randrange(8):
        case 0 if content[-1]["type"] == "text":
            content[-1]["text"] = content[-1]["text"][:-1] + rng.choice("!?")  # the length stays
        case 1 if len(content) > 1:
            del content[0]
        case 2:
            conversation.body["system"] = rng.choice(["You plan trips.", "You plan feasts."])
        case 3:
            conversation.body = copy.deepcopy(rng.choice(earlier))
        case 4:
            del conversation.messages[: min(index, 2) // 2 * 2]
        case 5:
            conversation.body["tools"] = rng.sample([make_tool("search"), make_tool("book"), make_tool("pay")], 2)


def choose_random_options(rng):
    behavior = rng.choice([None, "error", "drop_block"])
    return {"model": rng.choice(MODELS), "account": rng.choice(ACCOUNTS), "behavior": behavior}


@given(rngs)
def test_a_block_just_issued_is_valid_on_the_next_turn(create_conversation, rng):
    conversation = create_conversation()
    earlier = []
    for _ in range(10):
        earlier.append(copy.deepcopy(conversation.body))
        apply_random_edit(conversation, rng, earlier)
        options = choose_random_options(rng)
        conversation.add_turn(
            "thinking", make_text_block("Well."), "redacted_thinking", make_text_block("So."), **options
        )
        newest = len(conversation.messages) - 2
        assert [
            item for item in conversation.validate_request(**options).state.mismatches if item.node.index == newest
        ] == []


LAYOUTS = [
    lambda body: json.dumps(body),
    lambda body: json.dumps(body, indent=2),
    lambda body: json.dumps(body, sort_keys=True, separators=(",", ":")),
    lambda body: json.dumps({"metadata": {"messages": body["messages"][:-3]}, **body}),
    lambda body: '{"messages": ' + json.dumps(body["messages"][:-1]) + ", " + json.dumps(body)[1:],
    lambda body: json.dumps(body)[:-1] + ', "messages": ' + json.dumps(body["messages"][2:] or body["messages"]) + "}",
]


def test_cached_and_cold_validation_agree(create_conversation):
    resumed = []

    @given(rngs)
    @example(random.Random(0))
    def check_agreement(rng):
        conversation = create_conversation()
        earlier = []
        for number in range(7):
            conversation.add_turn(next_content=[f"{number} " + "Tell me more. " * rng.randint(20, 90)])
        options = {}
        layout = LAYOUTS[0]
        for _ in range(8):
            earlier.append(copy.deepcopy(conversation.body))
            if rng.random() < 0.5:
                apply_random_edit(conversation, rng, earlier)
            if rng.random() < 0.3:
                options = choose_random_options(rng)
                layout = rng.choice(LAYOUTS)
            body = copy.deepcopy(conversation.body)
            rng.choice(body["messages"][-3:])["content"][-1]["cache_control"] = MARKER
            data = layout(body).encode()
            request = conversation.parser.parse(data)
            resumed.append(len(request.body.messages) <= request.history.index)
            warm = conversation.validate_request(data, **options)
            cold = conversation.copy_with_empty_caches().validate_request(data, **options)
            assert (warm.error, warm.transformations, warm.state.build_thinking_binding()) == (
                cold.error,
                cold.transformations,
                cold.state.build_thinking_binding(),
            )
            conversation.add_turn(**options)

    check_agreement()
    assert sum(resumed) > len(resumed) / 4, "the histories are too short to be resumed"


def test_a_resent_history_is_not_validated_again(conversation):
    conversation.add_turns(20)
    opened = []
    conversation.validator.lookup = lambda block: opened.append(block) or conversation.sealer.lookup_binding(block)
    conversation.validator.clear_cache()
    conversation.add_turn()
    assert len(opened) == 20
    assert conversation.validate_request().failing_paths == []
    assert len(opened) == 21

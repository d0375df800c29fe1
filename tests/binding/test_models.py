"""The built-in model table and rules files."""

import re
import runpy

import pytest
from support import ROOT, ScriptedConversation, start_server

from thinkbind.binding.models import load_rules
from thinkbind.errors import ThinkbindError

RULES = load_rules()
PAGE = (ROOT / "docs/rules.md").read_text("utf-8")
EXAMPLE = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
VERSION_5_MODELS = "opus-5 fable-5 mythos-5 mythos-preview"


@pytest.mark.parametrize(
    "name",
    [
        "claude-opus-4-5-20251101",
        "us.anthropic.claude-opus-4-5-20251101-v1:0",
        "claude-opus-4-5@20251101",
        "anthropic/claude-opus-4.5",
        "Claude-Opus-4-5-latest",
    ],
)
def test_platform_prefixes_and_dates_are_ignored(name):
    assert RULES.get_model(name).id == "claude-opus-4-5"


@pytest.mark.parametrize(
    ("model_name", "others"),
    [
        ("opus-5-6", "opus-5-5 opus-5 sonnet-5-5 haiku-5-5 sonnet-5-6 fable-5-2 mythos-5-2"),
        ("sonnet-5-6", "opus-5-5 opus-5 sonnet-5-5 haiku-5-5"),
        ("fable-5-2", f"mythos-5-2 fable-5-1 mythos-5-1 opus-5-5 sonnet-5-5 haiku-5-5 {VERSION_5_MODELS}"),
        ("mythos-5-1", f"fable-5-1 opus-5-5 {VERSION_5_MODELS}"),
        ("opus-5-5", "opus-5 sonnet-5-5 haiku-5-5"),
        ("sonnet-5-5", "haiku-5-5"),
        ("fable-5", VERSION_5_MODELS),
        ("opus-5", ""),
        ("haiku-4-5", ""),
    ],
)
def test_each_model_reads_the_expected_models(model_name, others):
    earlier = {name for name in RULES.models if re.match(r"claude-(3-|\w+-4|sonnet-5$)", name)}
    readable = {
        name for name in RULES.models if RULES.get_model(f"claude-{model_name}").can_read(RULES.get_model(name))
    }
    assert readable == earlier | {f"claude-{name}" for name in [model_name, *others.split()]}


def test_an_unknown_id_reads_all_and_always_checks():
    unknown = RULES.get_model("claude-next")
    assert unknown.prefix_check == "always"
    assert all(unknown.can_read(issuer) for issuer in RULES.models.values())


def test_mythos_only_records_on_bedrock_and_in_september():
    september = load_rules("2026-09")
    on_bedrock = [RULES.get_model("anthropic.claude-mythos-5-1", name) for name in ("bedrock", "converse", "mantle")]
    for model in (*on_bedrock, september.get_model("claude-mythos-5-1")):
        assert (model.prefix_check, model.records_prefix) == ("none", True)
    assert not september.get_model("claude-opus-5-5").known


@pytest.mark.parametrize(
    "content", [EXAMPLE, "\ufeff" + EXAMPLE.replace("\n", "\r\n\r\n"), EXAMPLE.replace("fable", "Fable")]
)
def test_a_file_adds_a_model(tmp_path, content):
    (path := tmp_path / "rules.toml").write_bytes(content.encode())
    rules = load_rules(path)
    new = rules.get_model("claude-fable-6")
    old = rules.get_model("claude-fable-5-2")
    assert new.known and not new.account_bound and new.thinking_types == ("adaptive",)
    assert new.can_read(old) and new.can_read(rules.get_model("claude-opus-5-6")) and not old.can_read(new)


def test_the_server_uses_the_rules_file(tmp_path):
    (tmp_path / "rules.toml").write_text(EXAMPLE)
    with start_server(tmp_path, "serve", "--rules", "rules.toml") as server:
        scripted = ScriptedConversation(server.url, model="claude-sonnet-5-6").run_turns("thinking,text")
        [dropped] = scripted.send_messages(model="claude-fable-6").message["input_transformations"]
    assert dropped["reason"] == "model_binding_mismatch"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"[[models", "Expected"),
        (b"\xff\xfe", "not UTF-8"),
        (b"version = 2", "version"),
        (b"extends = 'other'", "`extends` must be one of: 2026-09, current"),
        (b"forget = ['claude-nope']", "`forget` names an unknown model"),
        (b"[settings]\ncolour = 1", "settings: .*colour"),
        (b"[[models]]\nid = 'a'", "model 1: `ids` must be a list"),
        (b"[[models]]\nids = []", "model 1: `ids` must be a list"),
        (b"[[models]]\nids = ['a']\nlike = 'b'", "model 1: `like` names an unknown model, 'b'"),
        (b"[[models]]\nids = ['a']\nprefix_check = 'often'", "model 1: .*often.*prefix_check"),
        (b"[[models]]\nids = ['a']\nraeds = []", "model 1: .*raeds"),
    ],
)
def test_an_invalid_file_raises_a_one_line_error(tmp_path, content, problem):
    (path := tmp_path / "rules.toml").write_bytes(content)
    with pytest.raises(ThinkbindError, match=rf"\A.*rules\.toml: .*{problem}.*\Z"):
        load_rules(path)


@pytest.mark.parametrize("name", ["2026-10", "x" * 5000], ids=["unknown", "too long"])
def test_a_missing_file_raises_an_error(name):
    with pytest.raises(ThinkbindError, match="no such file"):
        load_rules(name)


def test_the_table_in_the_docs_is_current():
    assert runpy.run_path(ROOT / "docs/model_table.py")["update_model_table"](PAGE) == PAGE, "run docs/model_table.py"

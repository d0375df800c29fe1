import base64
import html
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, quote_plus

import anthropic
import pytest
from support import build_clean_environment, make_tool

from thinkbind import Conversation, ThinkbindError

TEST_DIRECTORY = Path(__file__).parent
SECRET = 'pässword "hunter2"'


@pytest.fixture
def history(chat_factory):
    """The messages of a closed journal with three turns."""
    with chat_factory() as chat:
        for text in ("One.", "Two.", "Three."):
            chat.send(text)
    return chat.messages


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_kill_at_any_time_loses_no_acknowledged_turn(url, tmp_path):
    command = [sys.executable, TEST_DIRECTORY / "kill_writers.py", url, os.environ.get("KILLS", "200")]
    process = subprocess.run(
        command, cwd=tmp_path, env=build_clean_environment(tmp_path), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["acknowledged"] > 50


def test_truncated_last_line_is_moved_to_a_sibling_file(history, journal_path, transport):
    data = journal_path.read_bytes().replace(b"\n", b"\r\n")
    client = transport.create_client()
    last_line_start = data.rindex(b"\n", 0, -1) + 1
    for end in range(last_line_start + 1, len(data) - 2, 3):
        journal_path.write_bytes(data[:end])
        with Conversation.open(journal_path, client=client) as chat:
            assert chat.messages == history[:4]
        [saved_path] = journal_path.parent.glob("chat.jsonl.cut-*")
        assert (saved_path.read_bytes(), get_mode(saved_path), journal_path.read_bytes()) == (
            data[last_line_start:end].rstrip(),
            0o600,
            data[:last_line_start],
        )
        saved_path.unlink()


@pytest.mark.parametrize(
    "transform",
    [
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: "".join(
            json.dumps(json.loads(line), sort_keys=True) + "\n" for line in data.splitlines()
        ).encode(),
        lambda data: data + b'{"event":"tu',
        lambda data: data + b"\0" * 100,
    ],
    ids=["no last newline", "windows", "rewritten by a tool", "cut", "power cut"],
)
def test_reformatted_or_truncated_journal_resumes(history, journal_path, journal_opener, cli, transform):
    journal_path.write_bytes(transform(journal_path.read_bytes()))
    with journal_opener() as chat:
        chat.send("Four.")
    assert (journal_opener().messages[:6], len(journal_opener().messages)) == (history, 8)
    assert json.loads(cli("check", "--format", "json", journal_path).stdout)["requests"] == 4


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (lambda lines: [*lines[:2], lines[2][:40] + b"\n", lines[3]], ":3: the line is damaged"),
        (lambda lines: [line.replace(b"Two.", b"Too.") for line in lines], ":3: the checksum is wrong"),
        (lambda lines: [line.replace(b"Three.", b"Tree.") for line in lines], ":4: the checksum is wrong"),
        (lambda lines: [lines[0], *lines[2:]], ":2: the checksum is wrong"),
        (lambda lines: [lines[0], b"[" * 100_000 + b"\n", *lines[1:]], ":2: the line is damaged"),
        (lambda lines: [lines[0].replace(b'journal":1', b'journal":2'), *lines[1:]], ":1: .* version 2.* upgrade"),
        (lambda lines: [b'{"request": {}}\n', b'{"requ'], ":1: not a conversation's journal"),
        (lambda lines: [], "the file is empty"),
    ],
)
def test_corrupt_journal_names_the_line_and_is_not_modified(
    history, journal_path, journal_opener, damage, expected_message
):
    journal_path.write_bytes(data := b"".join(damage(journal_path.read_bytes().splitlines(keepends=True))))
    with pytest.raises(ThinkbindError, match=expected_message):
        journal_opener()
    assert journal_path.read_bytes() == data


def test_second_writer_is_refused_until_the_first_is_released(chat_factory, journal_opener):
    chat = chat_factory()
    chat.send(SECRET)
    for _ in ("as created", "as rewritten"):
        with pytest.raises(ThinkbindError, match="another writer"):
            journal_opener()
        chat.update_context(SECRET)
        chat.forget(SECRET)
    del chat
    journal_opener().send("Two.")


def test_create_does_not_overwrite_an_existing_journal(history, chat_factory, journal_opener):
    with pytest.raises(ThinkbindError, match="the file exists"):
        chat_factory()
    assert journal_opener().messages == history


def test_journal_resumes_after_a_full_disk(history, journal_opener, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    with journal_opener() as chat:
        with monkeypatch.context() as patch, pytest.raises(ThinkbindError, match="No space left"):
            patch.setattr(os, "fsync", raise_disk_full)
            chat.send("A message that is far longer than the next. " * 20)
        chat.send("Four.")
    assert (journal_opener().messages, len(chat.messages)) == (chat.messages, 8)


def test_journal_has_mode_0600_and_no_credentials(chat_factory, journal_path, transport):
    server = {"type": "url", "name": "maps", "url": "https://maps.invalid", "authorization_token": "mcp-token"}
    chat = chat_factory(mcp_servers=[server], extra_headers={"x-gateway": "gateway-token"})
    chat.send("One.")
    assert (get_mode(journal_path), transport.last_request["mcp_servers"]) == (0o600, [server])
    assert not [word for word in ("test-key", "mcp-token", "gateway-token") if word in journal_path.read_text()]


def test_forget_removes_the_secret_and_all_later_thinking(chat_factory, journal_path, transport, journal_opener):
    with chat_factory() as chat:
        before, *after = (chat.send(text).content[0].signature for text in ("One.", f"Use {SECRET}!", "Three."))
    journal_path.write_bytes(journal_path.read_bytes() + b'{"event":"queue","context":"hunter2')
    with journal_opener() as chat:
        chat.forget(SECRET)
    on_disk = "".join(path.read_text() for path in journal_path.parent.glob("chat*"))
    assert not [text for text in ("hunter2", *after) if text in on_disk]
    assert journal_opener().send("Four.").input_transformations == []
    assert (transport.list_sent_signatures(), get_mode(journal_path)) == ([before], 0o600)
    assert transport.last_request["messages"][2]["content"][0]["text"] == "Use [removed]!"


def test_forget_removes_a_signed_summary_of_the_secret(chat_factory, journal_path):
    chat = chat_factory()
    chat.send(SECRET)
    chat.compact()
    chat.send("Two.")
    chat.forget(SECRET)
    assert not [word for word in ("hunter2", "signature") if word in journal_path.read_text()]
    assert chat.send("Three.").input_transformations == []


def test_journal_size_is_linear_in_the_turn_count(chat_factory, journal_path):
    chat = chat_factory()
    sizes = []
    for model in ["claude-fable-5-1"] * 20 + ["claude-sonnet-5"] * 20:
        chat.switch_model(model)
        chat.send("And then?")
        sizes.append(journal_path.stat().st_size)
    assert sizes[39] - sizes[29] < 1.2 * (sizes[19] - sizes[9])


def test_check_reconstructs_every_sent_request(chat_factory, journal_path, transport, cli):
    with chat_factory(tools=[make_tool("search")]) as chat:
        transport.shape = "thinking,tool_use"
        chat.send("One.")
        chat.instruct("Use yen.")
        chat.add_tool(make_tool("book"))
        transport.shape = "thinking,text"
        chat.send("Two.")
        chat.send("Three.")
        chat.compact(keep=1)
        for model in ("claude-sonnet-5", "claude-fable-5-1"):
            chat.switch_model(model)
            chat.send("And then?")
    process = cli("check", "--format", "json", journal_path)
    report = json.loads(process.stdout)
    assert (process.returncode, report["requests"], report["blocks"]["untraced"]) == (0, len(transport.requests), 0)


def test_check_rejects_a_modified_journal(history, journal_path, cli):
    journal_path.write_bytes(journal_path.read_bytes().replace(b"Three.", b"Tree."))
    process = cli("check", journal_path)
    assert process.returncode == 2
    assert "checksum is wrong" in process.stdout + process.stderr


def test_version_1_journal_opens(journal_path, journal_opener, cli):
    shutil.copy(TEST_DIRECTORY / "version-1.jsonl", journal_path)
    assert cli("check", journal_path).returncode == 0
    chat = journal_opener()
    assert (chat.model, chat.tools, get_mode(journal_path)) == ("claude-fable-5-1", ("book",), 0o600)
    assert [[block["type"] for block in message["content"]] for message in chat.messages] == [
        ["compaction"],
        ["text", "text"],
        ["text"],
        ["thinking", "redacted_thinking", "text"],
    ]


def replace_file(path, data):
    """Write `data` to a new file and rename it to `path`, as an editor does."""
    draft_path = path.with_name("draft")
    draft_path.write_bytes(data)
    draft_path.replace(path)


@pytest.mark.parametrize("write", [replace_file, Path.write_bytes], ids=["replaced", "in place"])
@pytest.mark.parametrize("transform", [bytes, bytes.rstrip, lambda data: data.replace(b"\n", b"\r\n")])
def test_turns_are_stored_after_the_file_is_saved_with_the_same_events(
    history, journal_path, journal_opener, write, transform
):
    with journal_opener() as chat:
        write(journal_path, transform(journal_path.read_bytes()))
        chat.send("Four.")
        with pytest.raises(ThinkbindError, match="another writer"):
            journal_opener()
    assert (get_mode(journal_path), len(chat.messages), journal_opener().messages) == (0o600, 8, chat.messages)


def test_turns_are_stored_after_a_symbolic_link_is_replaced_with_a_copy(history, journal_path, transport):
    link = journal_path.with_name("link.jsonl")
    link.symlink_to(journal_path)
    with Conversation.open(link, client=transport.create_client()) as chat:
        replace_file(link, link.read_bytes())
        chat.send("Four.")
    assert "Four." in link.read_text()


@pytest.mark.parametrize("is_during_request", [False, True])
@pytest.mark.parametrize(
    "change_file",
    [
        Path.unlink,
        lambda path: path.rename(path.with_name("renamed.jsonl")),
        lambda path: replace_file(path, b"".join(path.read_bytes().splitlines(keepends=True)[:-1])),
        lambda path: replace_file(path, path.read_bytes().replace(b"Two.", b"Too.")),
        lambda path: path.write_bytes(b""),
    ],
    ids=["deleted", "renamed", "older copy", "edited", "truncated"],
)
def test_no_turn_is_acknowledged_after_the_file_changes(
    history, journal_path, journal_opener, transport, change_file, is_during_request
):
    chat = journal_opener()
    if is_during_request:
        transport.edit_request = lambda *_: change_file(journal_path)
    else:
        change_file(journal_path)
    for operation in (lambda: chat.send("Four."), lambda: chat.instruct("Four."), lambda: chat.forget("Three.")):
        with pytest.raises(ThinkbindError, match="while it was open"):
            operation()
    assert len(transport.requests) == 3 + is_during_request
    assert not [path for path in journal_path.parent.glob("*.jsonl") if "Four." in path.read_text()]
    assert chat.fork(journal_path.with_name("saved.jsonl")).messages == history


ESCAPABLE_SECRET = "pä\\\\ss/'\"<😀>\n hunter2"
ENCODERS = {
    "json": json.dumps,
    "json in utf-8": lambda text: json.dumps(text, ensure_ascii=False),
    "nested json": lambda text: json.dumps({"a": json.dumps({"b": json.dumps(text)})}),
    "json with optional escapes": lambda text: json.dumps(text).replace("/", "\\/").replace("<", "\\u003C"),
    "repr": lambda text: repr(KeyError(text)),
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "url": quote,
    "form": lambda text: quote_plus(quote_plus(text)).replace("%2B", "+"),
    "html": html.escape,
    "hexadecimal": lambda text: text.encode().hex(),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "basic authentication": lambda text: base64.b64encode(f"bob:{text}".encode()).decode(),
    "wrapped base64": lambda text: base64.encodebytes(f"{'x' * 47}{text}".encode()).decode(),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_forget_removes_an_encoded_secret(chat_factory, journal_path, transport, encode):
    chat = chat_factory()
    signatures = [chat.send(text).content[0].signature for text in ("One.", f"Key: {encode(ESCAPABLE_SECRET)} End.")]
    chat.forget(ESCAPABLE_SECRET)
    text = chat.messages[2]["content"][0]["text"]
    assert (text[:5], text[-4:], text.count("[removed]")) == ("Key: ", "End.", 1)
    assert "hunter2" not in journal_path.read_text()
    chat.send("Three.")
    assert transport.list_sent_signatures() == signatures[:1]


def test_forget_removes_a_binary_attachment_with_the_secret(chat_factory, tmp_path):
    (tmp_path / "keys.pdf").write_bytes(b"%PDF-1.4 \xff" + SECRET.encode())
    chat = chat_factory()
    chat.attach(tmp_path / "keys.pdf")
    chat.send("Read this.")
    chat.forget(SECRET)
    assert [block["text"] for block in chat.messages[0]["content"]] == ["[removed]", "Read this."]


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize(
    ("next_content", "expected_texts"), [(None, ["Plan."]), ("Plan.", ["Plan."]), ("Hurry.", ["Plan.", "Hurry."])]
)
def test_exception_in_a_stream_keeps_the_user_message(
    chat_factory, journal_opener, transport, error_class, next_content, expected_texts
):
    with chat_factory() as chat:
        chat.update_context("It is noon.")
        chat.remind("Be brief.")
        with pytest.raises(error_class), chat.stream("Plan.") as stream:
            next(stream)
            raise error_class
    journal_opener().send(next_content)
    texts = [block["text"] for message in transport.last_request["messages"] for block in message["content"]]
    assert texts == ["It is noon.", *expected_texts, "Be brief."]


def test_stream_that_the_api_rejects_stores_nothing(chat_factory):
    chat = chat_factory()
    with pytest.raises(anthropic.BadRequestError), chat.stream("Plan.", max_tokens=-1):
        pass
    assert chat.messages == ()

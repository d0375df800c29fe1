"""Writes the compatibility samples with a released thinkbind, through its public interfaces only.

    PYTHONPATH=tests RELEASED_VENV/bin/python -m compatibility.samples tests/compatibility/VERSION

The directory must already hold server.toml, backend.toml and rules.toml. Its key ring is public and protects nothing.
0.1.0/ was written by commit 41f42f5. The tests share this module's helpers, so both releases get the same requests.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
from model_server import build_reasoning_reply, start_model_server
from services import wait_until
from support import BINDING_BETA, ScriptedConversation, make_tool, run_thinkbind, send_request, start_server

from thinkbind import Conversation

API_KEY = "secret"  # of the account `product` in server.toml
RESEARCH_KEY = "research-key"
MODEL = "claude-sample-1"  # defined in rules.toml
BETAS = (BINDING_BETA, "message-threads-2026-08-12", "compact-2026-09-04")
FILE_TEXT = "Notes on 京都."
REASONING = "Somewhere with temples."
JOURNALS = ("journal-stripped.jsonl", "journal-dropped.jsonl")


@contextmanager
def start_sample_server(home, *arguments):
    """Start `thinkbind serve` with the sample accounts and rules in `home`, and yield its URL."""
    options = ["--config", "server.toml", "--rules", "rules.toml", *arguments]
    with start_server(home, "serve", *options, env={"RESEARCH_KEY": RESEARCH_KEY}) as server:
        yield server.url


@contextmanager
def start_sample_backend(home):
    """Start `thinkbind serve --backend` with the sample config in `home`, and yield its URL and the model server."""
    env = {"THINKBIND_API_KEY": API_KEY, "RESEARCH_KEY": RESEARCH_KEY}
    with (
        start_model_server() as model_server,
        start_server(home, "serve", "--config", "backend.toml", "--backend", model_server.url, env=env) as server,
    ):
        yield server.url, model_server


def fetch_resource(url, path):
    """Return the response to a GET of `path` as the account `product`."""
    return send_request(url, "GET", path, headers={"x-api-key": API_KEY})


def resume_journal(home, name):
    """Open a copy of the journal `name` and send one turn. Return the initial state and the request that was sent."""
    copy = shutil.copy(home / name, home / f"resumed-{name}")
    capture = home / f"request-{name}"
    with (
        start_sample_server(home, "--record", capture) as url,
        anthropic.Anthropic(base_url=url, api_key=API_KEY, max_retries=0) as client,
        Conversation.open(copy, client=client) as chat,
    ):
        state = json.loads(json.dumps({"model": chat.model, "tools": chat.tools, "messages": chat.messages}))
        assert chat.send("Continue.").input_transformations == []
    [exchange] = map(json.loads, capture.read_text("utf-8").splitlines())
    return {"state": state, "next_request": exchange["request"]}


def write_capture(home):
    """Record a conversation with each type of signature, then an edit. Return its last valid request."""
    with start_sample_server(home, "--record", "capture.jsonl") as url:
        conversation = ScriptedConversation(url, API_KEY, BETAS, model=MODEL, tools=[make_tool("search")])
        conversation.run_turns("thinking,text", "thinking,redacted_thinking,tool_use")
        summary = conversation.send_messages(
            messages=conversation.messages[:2], compaction={"type": "summarize"}
        ).message
        conversation.messages[:2] = [{"role": "assistant", "content": summary["content"]}]
        conversation.run_turn()
        assert conversation.send_messages(system="Changed.").status == 400
    return conversation.body


def write_resources(url):
    """Store a thread, a file and a finished batch. Return what the API says about them."""
    conversation = ScriptedConversation(url, API_KEY, BETAS, model=MODEL, tools=[])
    reply = conversation.run_turn(thread={"type": "create"})
    with anthropic.Anthropic(base_url=url, api_key=API_KEY) as client:
        file = client.beta.files.upload(file=("notes.txt", FILE_TEXT.encode(), "text/plain"))
        batch = client.messages.batches.create(requests=[{"custom_id": "one", "params": conversation.body}])
    batch_path = f"/v1/messages/batches/{batch.id}"
    wait_until(lambda: fetch_resource(url, batch_path).message["processing_status"] == "ended")
    return {
        "thread": {"message_id": reply["id"], "request": conversation.body},
        "file": fetch_resource(url, f"/v1/files/{file.id}").message,
        "batch": fetch_resource(url, batch_path).message,
        "batch_result": fetch_resource(url, f"{batch_path}/results").message,
    }


@anthropic.beta_tool
def search(query: str) -> str:
    """Search the timetable."""
    return f"{query}: three trains a day."


def write_journal(url, path, **parameters):
    """Write a journal that starts from an edited history, recovers from the 400, and then uses every kind of change."""
    model = "claude-sonnet-5-5"
    history = ScriptedConversation(url, API_KEY, model=model).run_turns("thinking,text").messages[:2]
    client = anthropic.Anthropic(base_url=url, api_key=API_KEY)
    settings = {"model": model, "system": "Edited.", "tools": [search], "messages": history}
    with Conversation.create(path, client=client, **settings) as chat:
        chat.send("Go on.", use_tools=False, **parameters)
        chat.switch_model("claude-fable-5-1")
        chat.compact(simple=True)
        chat.configure(max_tokens=3000)
        chat.instruct("Use yen.")
        chat.set_effort("low")
        chat.send("Find a train.", extra_headers={"thinkbind-shape": "thinking,tool_use"})
        chat.run_tools()
        chat.remove_tool("search")
        chat.add_tool(make_tool("book"))
        chat.send(extra_headers={"thinkbind-shape": "thinking,text"})
        chat.send("Never mind.", use_tools=False)
        chat.rewind()
    vertex = anthropic.AnthropicVertex(base_url=f"{url}/v1", access_token=API_KEY, region="global", project_id="sample")
    with Conversation.open(path, client=vertex) as chat:
        chat.update_context("It is noon.")
        chat.remind("Be brief.")
        chat.send("Book it.", use_tools=False)
    with Conversation.open(path, client=client) as chat:
        chat.compact(keep=1)
        chat.update_context("It is evening.")


def write_samples(output_directory, home):
    """Write all samples and expected.json to `output_directory`, using `home` as the working directory."""
    shutil.copytree(output_directory, home, dirs_exist_ok=True)
    expected = {"request": write_capture(home)}
    assert run_thinkbind(home, "keys", "rotate").returncode == 0  # so that the samples need both keys
    with start_sample_server(home) as url:
        expected |= write_resources(url)
        write_journal(url, home / JOURNALS[0], thinking={"type": "between_tools"})  # cannot carry "drop_block"
        write_journal(url, home / JOURNALS[1])
    with closing(sqlite3.connect(home / "thinkbind/thinkbind.db")) as database:
        (output_directory / "database.sql").write_text("\n".join(database.iterdump()) + "\n", "utf-8")
    with start_sample_backend(home) as (url, model_server):
        model_server.enqueue_replies(build_reasoning_reply(REASONING, "Kyoto."))
        expected["backend_request"] = ScriptedConversation(url, API_KEY, model="claude-opus-5-5").run_turns("").body
    expected["journals"] = {name: resume_journal(home, name) for name in JOURNALS}
    report = run_thinkbind(home, "check", "--rules", "rules.toml", "--format", "json", "capture.jsonl").stdout
    (output_directory / "report.json").write_text(report, "utf-8")
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", "utf-8")
    for name in ("thinkbind/keys.json", "capture.jsonl", *JOURNALS):
        shutil.copyfile(home / name, output_directory / Path(name).name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_samples(Path(sys.argv[1]), Path(temporary_directory))

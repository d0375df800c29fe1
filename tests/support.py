"""Shared test helpers: the command line, server subprocesses, and a minimal Messages client."""

import copy
import http.client
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

ROOT = Path(__file__).parent.parent
BINDING_BETA = "thinking-binding-controls-2026-08-01"
THINKBIND = [sys.executable, "-m", "thinkbind"]


def build_clean_environment(home, **variables):
    """Return an environment with `home` as HOME, plus `variables`, and no credentials, proxy or telemetry."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HOME": str(home),
        "THINKBIND_HOME": str(Path(home, "thinkbind")),
        "LANG": "C.UTF-8",
        "DO_NOT_TRACK": "1",
        "LANGSMITH_TRACING": "false",
        "AWS_EC2_METADATA_DISABLED": "true",
        **variables,
    }


def run_thinkbind(home, *arguments, env=None, **options):
    """Run `thinkbind ARGUMENTS...` in the directory `home`, and return the completed process."""
    options = {"capture_output": True, "text": True, "timeout": 120, "cwd": home, **options}
    return subprocess.run([*THINKBIND, *map(str, arguments)], env=build_clean_environment(home, **env or {}), **options)


class RunningServer(NamedTuple):
    """The base URL and the process of a server that `start_server` started."""

    url: str
    process: subprocess.Popen


@contextmanager
def start_server(home, command, *arguments, env=None, **options):
    """Start `thinkbind serve` or `thinkbind proxy`, on a free port unless `arguments` sets one, and yield it."""
    argv = [*THINKBIND, command, "--port", "0", *map(str, arguments)]
    environment = build_clean_environment(home, **env or {})
    with subprocess.Popen(argv, env=environment, cwd=home, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            first_line = process.stdout.readline()
            assert first_line.startswith("listening on "), first_line
            yield RunningServer(first_line.split()[-1], process)
        finally:
            process.terminate()


class HttpResponse(NamedTuple):
    """A complete HTTP response. Header names are in lower case."""

    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        """The body, decoded as JSON."""
        return json.loads(self.data)

    @property
    def message(self):
        """The decoded body. Asserts that the status is 200."""
        assert self.status == 200, self.data[:500]
        return self.json

    @property
    def error(self):
        """The error message in the body. Asserts that the status is 4xx."""
        assert 400 <= self.status < 500, (self.status, self.data[:500])
        return self.json["error"]["message"]


def send_request(url, method, path, body=None, headers=None):
    """Send one HTTP request without the SDK, and return the response. A dict or list `body` is sent as JSON."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method, path, data, {"x-api-key": "test-key", **(headers or {})})
        response = connection.getresponse()
        return HttpResponse(
            response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()
        )
    finally:
        connection.close()


def make_text_block(text, **fields):
    """Return a text block with `text` and any extra `fields`."""
    return {"type": "text", "text": text, **fields}


def make_user_message(*content):
    """Return a user message. Each string in `content` becomes a text block."""
    return {"role": "user", "content": [make_text_block(part) if isinstance(part, str) else part for part in content]}


def make_tool(name, **fields):
    """Return a tool definition that has one required string parameter, `query`."""
    schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    return {"name": name, "description": f"The {name} tool.", "input_schema": schema, **fields}


class ScriptedConversation:
    """A conversation stored as plain JSON, for a test to edit. `log` holds its exchanges in the capture format."""

    def __init__(self, url, key="test-key", betas=(BINDING_BETA,), **fields):
        self.url = url
        self.key = key
        self.betas = list(betas)
        self.log = []
        self.body = {
            "model": "claude-fable-5-1",
            "max_tokens": 2000,
            "system": "You plan trips.",
            "tools": [make_tool("search"), make_tool("book")],
            "messages": [make_user_message("Plan a weekend in Kyoto.")],
            **fields,
        }

    @property
    def messages(self):
        """The mutable message list of `body`."""
        return self.body["messages"]

    def send_messages(self, shape="thinking,text", on_mismatch=None, path="/v1/messages", **fields):
        """Send `body` with `fields` overridden, and return the response. The history is not modified."""
        body = copy.deepcopy(self.body | fields)
        if on_mismatch:
            body["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": on_mismatch}}
        betas = {"anthropic-beta": ",".join(self.betas)}
        response = send_request(
            self.url, "POST", path, body, {**betas, "x-api-key": self.key, "thinkbind-shape": shape}
        )
        if not body.get("stream"):
            self.log.append({"request": body, "headers": betas, "status": response.status, "response": response.json})
        return response

    def run_turn(self, shape="thinking,text", on_mismatch=None, **fields):
        """Send a request, append the reply and the next user message to the history, and return the reply."""
        reply = self.send_messages(shape, on_mismatch, **fields).message
        call_ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": "Three trains a day."} for call_id in call_ids
        ]
        follow_up = make_user_message(*results or [f"And then? ({len(self.log)})"])
        self.messages.extend([{"role": "assistant", "content": reply["content"]}, follow_up])
        return reply

    def run_turns(self, *shapes):
        """Run one turn for each reply shape in `shapes`, and return `self`."""
        for shape in shapes:
            self.run_turn(shape)
        return self

    def format_capture(self):
        """Return `log` as JSON Lines."""
        return "".join(json.dumps(exchange) + "\n" for exchange in self.log)

    def drop_thinking(self, *indexes):
        """Remove all thinking blocks from the messages at `indexes`."""
        for message in (self.messages[index] for index in indexes):
            message["content"] = [block for block in message["content"] if "thinking" not in block["type"]]

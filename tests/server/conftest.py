"""Fixtures that serve the simulator from a thread and send it requests through the official SDK."""

import json
import os
from hashlib import sha256

import anthropic
import pytest
from services import wait_until
from support import BINDING_BETA, make_tool, make_user_message

from thinkbind.backends.simulator import Simulator, SimulatorOptions
from thinkbind.binding.models import load_rules
from thinkbind.server import hosting
from thinkbind.server.factory import ServerOptions, build_app

STRICT_CLIENT_OPTIONS = {"_strict_response_validation": True, "max_retries": 0, "timeout": 60}


class RecordingBackend:
    """The simulator, which also stores the last generation request and its transcript."""

    is_remote = False

    def __init__(self):
        self._simulator = Simulator(SimulatorOptions())

    async def generate_reply(self, generation_request, emit):
        self.generation_request = generation_request
        self.transcript = await generation_request.read_transcript()
        return await self._simulator.generate_reply(generation_request, emit)

    async def close(self):
        await self._simulator.close()

    @property
    def text(self):
        """The messages of the last transcript, as JSON."""
        return json.dumps(self.transcript.messages)

    def list_blocks(self, kind):
        """Return the blocks of type `kind` in the last transcript."""
        return [block for message in self.transcript.messages for block in message["content"] if block["type"] == kind]


def create_client(url, platform="anthropic", key="test-key"):
    """Return the SDK's client for `platform`, with `url` as its server."""
    if platform == "bedrock":
        aws = {"aws_access_key": key, "aws_secret_key": "dummy", "aws_region": "us-east-1"}
        return anthropic.AnthropicBedrock(base_url=url, **aws, **STRICT_CLIENT_OPTIONS)
    if platform == "mantle":
        return anthropic.AnthropicBedrockMantle(base_url=f"{url}/anthropic", api_key=key, **STRICT_CLIENT_OPTIONS)
    if platform == "vertex":
        google = {"region": "global", "project_id": "trips", "access_token": key}
        return anthropic.AnthropicVertex(base_url=f"{url}/v1", **google, **STRICT_CLIENT_OPTIONS)
    return anthropic.Anthropic(base_url=url, api_key=key, **STRICT_CLIENT_OPTIONS)


class SdkChat:
    """A conversation through the official SDK."""

    def __init__(self, url, platform="anthropic", stream=False, key="test-key"):
        self.client = create_client(url, platform, key)
        self.platform = platform
        self.stream = stream
        self.betas = [BINDING_BETA]
        self.messages = [make_user_message("Plan a weekend in Kyoto.")]
        self.fields = {"system": "You plan trips.", "tools": [make_tool("search"), make_tool("book")]}

    @property
    def batches(self):
        return BatchClient(self)

    def format_model_id(self, model):
        """Return the id of `model` on this chat's platform."""
        return {"bedrock": "us.anthropic.{}-v1:0", "mantle": "anthropic.{}"}.get(self.platform, "{}").format(model)

    def send(self, shape="thinking,text", model="claude-fable-5-1", on_mismatch=None, **fields):
        """Send the conversation and return the reply, without appending it."""
        fields = {"max_tokens": 2000, "messages": self.messages, "betas": self.betas, **self.fields, **fields}
        fields |= {"model": self.format_model_id(model), "extra_headers": {"thinkbind-shape": shape}}
        if on_mismatch:
            fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": on_mismatch}}
        if not self.stream:
            return self.client.beta.messages.create(**fields)
        with self.client.beta.messages.stream(**fields) as events:
            return events.get_final_message()

    def add_turn(self, shape="thinking,text", result="Three trains a day.", **fields):
        """Send the conversation, append the reply and the next user message, and return the reply."""
        reply = self.send(shape, **fields)
        tool_use_ids = [block.id for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in tool_use_ids]
        self.messages += [
            self.to_assistant_message(reply),
            make_user_message(*results or [f"And then? ({len(self.messages)})"]),
        ]
        return reply

    def add_turns(self, count, *arguments, **fields):
        return [self.add_turn(*arguments, **fields) for _ in range(count)]

    def to_assistant_message(self, reply):
        return {"role": "assistant", "content": [block.to_dict(exclude_none=True) for block in reply.content]}

    def add_system_message(self, content, **fields):
        self.messages.append({"role": "system", "content": content, **fields})

    def get_transformations(self, **fields):
        """Send the conversation, and return the reply's `input_transformations` as (type, path, reason)."""
        return [(entry.type, entry.path, entry.reason) for entry in self.send(**fields).input_transformations]

    def expect_error(self, **fields):
        """Send the conversation, assert that the status is 400 or 404, and return the `error` object."""
        with pytest.raises(anthropic.APIStatusError) as error_info:
            self.send(**fields)
        assert error_info.value.status_code in (400, 404)
        return error_info.value.body.get("error", error_info.value.body)


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "AWS_", "GOOGLE_", "CLOUD_ML_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def backend():
    return RecordingBackend()


@pytest.fixture(scope="session")
def server_factory(backend, tmp_path_factory):
    """`with server_factory() as url:` serves `backend` from a thread."""

    def start_server(rules="current", interceptors=(), **options):
        options = ServerOptions(**{"home": tmp_path_factory.mktemp("home"), "fetch_hosts": ("127.0.0.1",), **options})
        return hosting.serve_in_background(
            build_app(load_rules(rules), backend, options, interceptors=interceptors),
            hosting.create_listener("127.0.0.1", 0),
        )

    return start_server


@pytest.fixture(scope="session")
def server_url(server_factory):
    """The URL of a server that all tests share."""
    with server_factory() as url:
        yield url


@pytest.fixture
def chat_factory():
    chats = []
    yield lambda *arguments, **options: chats.append(SdkChat(*arguments, **options)) or chats[-1]
    for chat in chats:
        chat.client.close()


@pytest.fixture(params=[False, True], ids=["unstreamed", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture(params=["anthropic", "bedrock", "mantle", "vertex"])
def platform(request):
    return request.param


@pytest.fixture
def platform_chat(chat_factory, server_url, platform, streamed):
    """An `SdkChat` for each platform's client, with and without streaming."""
    return chat_factory(server_url, platform, streamed)


@pytest.fixture
def chat(chat_factory, server_url):
    return chat_factory(server_url)


@pytest.fixture
def accounts(tmp_path):
    """The arguments and the environment of a `serve` with accounts. Each key is the account's name."""
    (tmp_path / "server.toml").write_text(
        f'[accounts.new]\nkey_hashes = ["sha256:{sha256(b"new").hexdigest()}"]\nlinks = ["linked"]\n'
        '[accounts.linked]\nkey_variables = ["LINKED_KEY"]\ncreated = 2026-08-31\n'
        '[accounts.old]\nkey_variables = ["OLD_KEY"]\ncreated = 2026-08-31T08:59:59+09:00\n'
    )
    return ["--config", tmp_path / "server.toml"], {"LINKED_KEY": "linked", "OLD_KEY": "old"}


class BatchClient:
    """Creates batches from an `SdkChat`'s conversation, and reads their results."""

    def __init__(self, chat):
        self.chat = chat
        self.api = chat.client.beta.messages.batches

    def create_batch(self, *overrides):
        """Create a batch with one item for each dictionary of parameter `overrides`, and return its id."""
        params = {"model": "claude-fable-5-1", "max_tokens": 2000, "messages": self.chat.messages, **self.chat.fields}
        requests = [{"custom_id": str(index), "params": params | fields} for index, fields in enumerate(overrides)]
        return self.api.create(requests=requests, betas=self.chat.betas).id

    def wait_for_results(self, batch_id):
        """Wait until the batch has ended, and return its results in request order."""
        wait_until(lambda: self.api.retrieve(batch_id).processing_status == "ended")
        lines = list(self.api.results(batch_id))
        assert [line.custom_id for line in lines] == [str(index) for index in range(len(lines))]
        return [line.result for line in lines]

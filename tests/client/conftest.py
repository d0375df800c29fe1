"""Fixtures for `Conversation`: a recording transport, and a factory of conversations that use it."""

import json
import threading
from contextlib import contextmanager

import anthropic
import httpx2
import pytest

from thinkbind import Conversation


class RecordingTransport(httpx2.HTTPTransport):
    """Records what the client sends. Set `edit_request` to act as an editing gateway, or `mock_response` to answer."""

    def __init__(self, url):
        super().__init__(verify=False)  # plain HTTP on loopback; loading certificates is slow
        self.url = url
        self.requests = []
        self.betas = []
        self.statuses = []
        self.shape = "thinking,text"
        self.edit_request = self.mock_response = None
        self._summaries_allowed = threading.Event()
        self._summaries_allowed.set()

    def handle_request(self, request):
        if threading.current_thread().name.startswith("thinkbind-compaction"):
            self._summaries_allowed.wait()
            request.headers["thinkbind-shape"] = "thinking,text"
        body = json.loads(request.content)
        self.requests.append(json.loads(request.content))
        self.betas.append(set(body.get("anthropic_beta") or request.headers.get("anthropic-beta", "").split(",")))
        headers = {name: value for name, value in request.headers.items() if name != "content-length"}
        headers.setdefault("thinkbind-shape", self.shape)
        if self.edit_request:
            self.edit_request(body, headers)
        response = self.mock_response and self.mock_response(body)
        response = response or super().handle_request(httpx2.Request("POST", request.url, headers=headers, json=body))
        self.statuses.append(response.status_code)
        return response

    @contextmanager
    def block_summaries(self):
        """Make background summary requests wait until the block exits."""
        self._summaries_allowed.clear()
        try:
            yield
        finally:
            self._summaries_allowed.set()

    @property
    def last_request(self):
        return self.requests[-1]

    def list_sent_signatures(self):
        """Return the signatures of the thinking blocks in the last request."""
        blocks = (block for message in self.last_request["messages"] for block in message["content"])
        return [block.get("signature") or block["data"] for block in blocks if "thinking" in block["type"]]

    def list_sent_results(self):
        """Return the `tool_result` blocks in the last request."""
        blocks = (block for message in self.last_request["messages"] for block in message["content"])
        return [block for block in blocks if block["type"] == "tool_result"]

    def create_client(self, platform="anthropic"):
        """Return an SDK client for `platform` that sends through this transport."""
        options = {"http_client": httpx2.Client(transport=self, trust_env=False), "max_retries": 0}
        if platform == "bedrock":
            return anthropic.AnthropicBedrock(base_url=self.url, api_key="test-key", aws_region="us-east-1", **options)
        if platform == "mantle":
            return anthropic.AnthropicBedrockMantle(base_url=f"{self.url}/anthropic", api_key="test-key", **options)
        if platform == "vertex":
            vertex_options = {"region": "global", "project_id": "trips", "access_token": "test-key"}
            return anthropic.AnthropicVertex(base_url=f"{self.url}/v1", **vertex_options, **options)
        return anthropic.Anthropic(base_url=self.url, api_key="test-key", **options)


@pytest.fixture
def transport_factory(url):
    return lambda: RecordingTransport(url)


@pytest.fixture
def transport(transport_factory):
    with transport_factory() as transport:
        yield transport


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "chat.jsonl"


@pytest.fixture
def journal_opener(transport, journal_path):
    return lambda **options: Conversation.open(journal_path, client=transport.create_client(), **options)


@pytest.fixture
def chat_factory(transport, journal_path):
    def create_chat(platform="anthropic", path=journal_path, **options):
        options = {"model": "claude-fable-5-1", "system": "You plan trips.", **options}
        return Conversation.create(path, client=transport.create_client(platform), **options)

    return create_chat

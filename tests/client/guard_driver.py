"""A conversation on the plain SDK, and middleware that records its requests, for the tests of `Guard`."""

import copy

import anthropic
import httpx2

MODEL = "claude-fable-5-1"
CLIENTS = {
    "anthropic": (anthropic.Anthropic, {"api_key": "test-key"}, "", MODEL),
    "bedrock": (
        anthropic.AnthropicBedrock,
        {"api_key": "test-key", "aws_region": "us-east-1"},
        "",
        f"us.anthropic.{MODEL}-v1:0",
    ),
    "vertex": (anthropic.AnthropicVertex, {"access_token": "test-key", "project_id": "p", "region": "r"}, "/v1", MODEL),
}


class RequestRecorder(anthropic.Middleware):
    """Middleware after the guard, which records each request as it is sent."""

    def __init__(self):
        self.bodies = []
        self.betas = []
        self.statuses = []

    def handle(self, request, call_next):
        self.bodies.append(copy.deepcopy(request.json))
        headers = {name: value for name, value in request.headers.items() if not isinstance(value, anthropic.Omit)}
        self.betas.append(httpx2.Headers(headers).get("anthropic-beta"))
        response = call_next(request)
        self.statuses.append(response.status_code)
        return response


def remove_betas(request, call_next):
    return call_next(request.copy(headers={**request.headers, "anthropic-beta": ""}))


class ChatDriver:
    """A conversation on the plain SDK, whose `messages` and `fields` a test may edit."""

    def __init__(self, url, *middleware, platform="anthropic", streamed=False, key=None, **fields):
        client_class, credentials, suffix, model = CLIENTS[platform]
        self.recorder = RequestRecorder()
        self.streamed = streamed
        self.messages = []
        credentials = {"api_key": key} if key else credentials
        self.client = client_class(
            base_url=url + suffix, middleware=[*middleware, self.recorder], max_retries=0, **credentials
        )
        self.fields = {"model": model, "max_tokens": 2000, "system": "You plan trips.", **fields}

    def send_turn(self, text="Go on.", **changes):
        self.fields |= changes
        messages = [*self.messages, {"role": "user", "content": text}]
        if self.streamed:
            with self.client.messages.stream(messages=messages, **self.fields) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(messages=messages, **self.fields)
        self.messages = [*messages, {"role": "assistant", "content": reply.content}]
        return self

    def copy_history(self, other):
        self.messages = list(other.messages)
        return self


def list_thinking_blocks(body):
    blocks = (block for message in body["messages"] if message["role"] == "assistant" for block in message["content"])
    return [block for block in blocks if "thinking" in block["type"]]

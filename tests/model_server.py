"""A mock OpenAI-compatible model server that returns queued replies over a real socket."""

import json
import threading
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import IPPROTO_TCP, TCP_NODELAY

from thinkbind.backends.openai.request import THINK_TAG_TEST_PROMPT


def encode_event(payload):
    """Return `payload` as a server-sent event."""
    return b"data: %b\n\n" % json.dumps(payload, ensure_ascii=False).encode()


def encode_delta(finish_reason=None, **fields):
    """Return the event for a completion chunk whose delta has `fields`."""
    return encode_event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def encode_tool_call(index=None, id=None, **function):
    """Return the event for a chunk of one tool call."""
    return encode_delta(tool_calls=[{"index": index, "id": id, "function": function}])


def encode_stream_end(finish_reason="stop", prompt_tokens=70, completion_tokens=2000):
    """Return the final events of a stream: the finish reason, the usage and `[DONE]`."""
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return encode_delta(finish_reason) + encode_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def build_reasoning_reply(reasoning, answer="Done."):
    """Return the events of a complete reply with `reasoning` and `answer`."""
    return [encode_delta(reasoning_content=reasoning), encode_delta(content=answer), encode_stream_end()]


def encode_content(text, finish_reason="stop"):
    """Return the events of a reply that has `text` in its `content` field, one character at a time."""
    return [*(encode_delta(content=character) for character in text), encode_stream_end(finish_reason)]


class _ModelRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        payload = self.server.responses_by_path.get(self.path)
        self.send_chunks(200 if payload else 404, [json.dumps(payload).encode()])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path != "/v1/chat/completions":
            return self.do_GET()
        if THINK_TAG_TEST_PROMPT.encode() in body:
            self.server.think_tag_requests.append(request := json.loads(body))
            reply = self.server.answer_think_tag_request(request)
        else:
            self.server.requests.append((dict(self.headers), body))
            reply = self.server.replies.popleft() if self.server.replies else build_reasoning_reply("Nothing to add.")
        return self.send_chunks(*reply) if isinstance(reply, tuple) else self.send_chunks(200, reply)

    def send_chunks(self, status, parts, headers=()):
        self.connection.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        self.send_response(status)
        for header in [("transfer-encoding", "chunked"), *headers]:
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            for part in parts:
                if callable(part):
                    part(self.connection)
                else:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class ModelServer(ThreadingHTTPServer):
    """Answers chat completions from the queue `replies`, and records each request's headers and body in `requests`.

    The test request for `think_tag` goes to `think_tag_requests` instead, and `answer_think_tag_request` returns its
    reply. Other paths are answered from `responses_by_path`.
    """

    def __init__(self, models):
        super().__init__(("127.0.0.1", 0), _ModelRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.responses_by_path = {"/v1/models": {"data": [{"id": model} for model in models]}} if models else {}
        self.replies = deque()
        self.requests = []
        self.think_tag_requests = []
        self.answer_think_tag_request = lambda _: build_reasoning_reply("A sum.", "5")

    def enqueue_replies(self, *replies):
        """Queue `replies`. Each is a list of parts, or a tuple of a status, such a list and optional headers.

        A part is bytes to send, or a function to call with the socket.
        """
        self.replies.extend(replies)

    @property
    def last_request(self):
        """The decoded body of the latest chat completion request."""
        return json.loads(self.requests[-1][1])


@contextmanager
def start_model_server(*models):
    """Run a `ModelServer` that lists `models` in a background thread, and yield it."""
    with ModelServer(models) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

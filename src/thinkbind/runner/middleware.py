"""ASGI middleware around a session's server or proxy."""

from collections.abc import Callable

from thinkbind.protocol.dialects import parse_route
from thinkbind.protocol.errors import ApiError
from thinkbind.server.http import Application, Message, Receive, Scope, Send, send_error


class SessionMiddleware:
    """Enforces a session's request limit, and reports failed POST requests to any path.

    `admit_request` is called for each Messages request, and returns the reason to refuse it, or None.
    `on_error_status` gets the path and the status of each POST that was answered with 400 or above.
    `on_batch` gets the body of each request that creates a message batch.
    """

    def __init__(
        self,
        app: Application,
        admit_request: Callable[[], str | None],
        on_error_status: Callable[[str, int], None],
        on_batch: Callable[[bytes], None],
    ) -> None:
        self._app = app
        self._admit_request = admit_request
        self._on_error_status = on_error_status
        self._on_batch = on_batch

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the request, or pass it to the wrapped application."""

        async def send_and_report_status(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                self._on_error_status(scope["path"], message["status"])
            await send(message)

        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif parse_route(scope["path"]) and (reason := self._admit_request()):
            await send_error(send, ApiError(f"thinkbind: {reason}"))
        elif scope["path"].rstrip("/").endswith("/messages/batches"):
            await self._app(scope, self._tee_batch_body(receive), send_and_report_status)
        else:
            await self._app(scope, receive, send_and_report_status)

    def _tee_batch_body(self, receive: Receive) -> Receive:
        chunks: list[bytes] = []

        async def receive_and_copy() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                chunks.append(message.get("body", b""))
                if not message.get("more_body"):
                    self._on_batch(b"".join(chunks))
            return message

        return receive_and_copy

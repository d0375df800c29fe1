"""The server's ASGI application. It handles Messages requests itself, and passes other routes to Starlette."""

from __future__ import annotations

import logging
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct

from thinkbind.backends.faults import ConnectionCutError
from thinkbind.binding.state import Account
from thinkbind.flow import FlowError
from thinkbind.protocol.body import MAX_REQUEST_BYTES, Json
from thinkbind.protocol.dialects import DIALECTS, Dialect, ResponseEncoder, parse_route
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.protocol.routes import Route
from thinkbind.server import http
from thinkbind.server.accounts import Accounts
from thinkbind.server.bodies import BufferBudget, decode_body
from thinkbind.server.http import Application, ClientDisconnectedError, Message, Receive, Scope, Send
from thinkbind.server.messages.generation import MessagesService
from thinkbind.server.messages.request import IncomingRequest

if TYPE_CHECKING:
    from thinkbind.server.resources.batch_runner import BatchRunner

_LOOPBACK_HOST = re.compile(rb"(127(\.\d+){3}|\[::1\]|localhost\.?)(:\d+)?", re.IGNORECASE)
_is_loopback_host = lru_cache(maxsize=1)(_LOOPBACK_HOST.fullmatch)
_log = logging.getLogger("thinkbind")


class ServerApp:
    """The ASGI application of `thinkbind serve`. With `resume_batches`, it processes stored batches at startup."""

    def __init__(
        self, service: MessagesService, accounts: Accounts, buffer_budget: BufferBudget, resume_batches: bool = False
    ) -> None:
        self.service = service
        self.accounts = accounts
        self._buffer_budget = buffer_budget
        self._resume_batches = resume_batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request, or the lifespan."""
        if scope["type"] == "lifespan":
            await http.run_lifespan(self._manage_resources(), receive, send)
            return
        route = parse_route(scope["path"]) if scope["method"] == "POST" else None
        dialect = DIALECTS[route.dialect if route else "anthropic"]
        writer = _ResponseWriter(scope, send, generate_id("req"), dialect, encoder=dialect)
        try:
            if scope["path"] == "/healthz":
                await writer.send_json(200, {"status": "ok"})
                return
            headers = http.index_headers(scope["headers"])
            account = self._authenticate_request(headers)
            receive = decode_body(receive, headers)
            metered_receive = self._buffer_budget.meter_body(writer.request_id, receive)
            if not route:
                scope["state"].update(account=account, request_id=writer.request_id, metered_receive=metered_receive)
                await self._resource_app(scope, receive, writer.send_asgi_message)
                return
            if not dialect.has_messages_body:
                self._check_model_vendor(route)
            incoming = writer.incoming = IncomingRequest(
                raw_body=await http.read_body(metered_receive, headers, MAX_REQUEST_BYTES),
                account=account,
                betas=http.parse_beta_header(headers),
                route=route,
                path=scope["path"],
                headers=headers,
                shape=headers.get(b"thinkbind-shape", b"").decode("latin-1"),
            )
            writer.encoder = dialect.create_encoder(incoming.raw_body)
            if self.service.backend.is_remote:
                with http.cancel_on_disconnect(scope):
                    response = await self.service.handle_request(incoming, writer.send_events)
            else:
                response = await self.service.handle_request(incoming, writer.send_events)
            if response:
                await writer.send_json(200, writer.encoder.encode_response(response, route))
        except ApiError as error:
            await writer.send_error(error)
        except ClientDisconnectedError:
            pass
        except Exception as error:
            _log.error("%s failed: a bug in thinkbind", writer.request_id, exc_info=error)
            if writer.incoming:
                writer.incoming.error = FlowError.INTERNAL_ERROR
                self.service.interceptors.error(writer.incoming)
            await writer.send_error(ApiError("Internal server error", 500))
        finally:
            self._buffer_budget.release_body(writer.request_id)

    @cached_property
    def batches(self) -> BatchRunner:
        """The batch runner, which is imported and created on first use."""
        from thinkbind.server.resources.batch_runner import BatchRunner

        return BatchRunner(self.service, self.accounts)

    @cached_property
    def _resource_app(self) -> Application:
        from thinkbind.server.resources import create_resource_app

        return create_resource_app(self.service.validator.storage, self.service.validator.rules, self.batches)

    @asynccontextmanager
    async def _manage_resources(self) -> AsyncIterator[None]:
        """Resume stored batches on entry. Close the batch runner, the HTTP clients and the database on exit."""
        if self._resume_batches:
            self.batches.schedule_processing()
        yield
        if "batches" in vars(self):
            await self.batches.close()
        await self.service.backend.close()
        await self.service.validator.sources.close()
        self.service.validator.storage.close()

    def _authenticate_request(self, headers: dict[bytes, bytes]) -> Account:
        # If any key is accepted, a web page could otherwise use the server from the user's browser.
        if self.accounts.accepts_any_key and (
            b"origin" in headers or not _is_loopback_host(headers.get(b"host", b"localhost"))
        ):
            raise ApiError("Without accounts, this server answers neither web pages nor other host names", 403)
        return self.accounts.authenticate(headers)

    def _check_model_vendor(self, route: Route) -> None:
        """Raise `ApiError` (404) if the simulator is asked for another vendor's model, which it cannot imitate."""
        model = route.model or ""
        if not (
            self.service.backend.is_remote
            or PLATFORMS[route.platform].is_claude_model(model)
            or self.service.validator.rules.get_model(model).known
        ):
            raise ApiError(f"model: {model} is not a Claude model, and the simulator serves no others", 404)


class _ResponseWriter(Struct):
    """Sends one response in the route's dialect, and tracks whether an error can still set the status."""

    scope: Scope
    send: Send
    request_id: str
    dialect: Dialect
    encoder: ResponseEncoder
    incoming: IncomingRequest | None = None
    is_started: bool = False
    is_event_stream: bool = False

    async def send_asgi_message(self, message: Message) -> None:
        self.is_started = True
        await self.send(message)

    async def send_json(self, status: int, document: Json, error_headers: Mapping[bytes, bytes] = {}) -> None:
        headers = {**error_headers, **self._build_extra_headers(status)}
        await http.send_json(self.send, self.dialect.convert_status(status), document, self.request_id, headers)

    async def send_events(self, events: list[Json], is_last: bool) -> None:
        if not self.is_started:
            self.is_started = self.is_event_stream = True
            headers = http.build_stream_headers(self.dialect.stream_content_type, self.request_id)
            await http.start_response(self.send, 200, http.merge_headers(headers, self._build_extra_headers(200)))
        await http.send_chunk(self.send, self.encoder.encode_events(events), is_last)

    async def send_error(self, error: ApiError) -> None:
        """Send `error` as the response or as the stream's last event. Any other response in progress is truncated."""
        if self.is_event_stream and not isinstance(error, ConnectionCutError):
            await self.send_events([error.build_envelope(self.request_id)], is_last=True)
        elif self.is_started or isinstance(error, ConnectionCutError):
            await http.close_connection(self.scope)
        else:
            await self.send_json(error.status, self.dialect.encode_error(error, self.request_id), error.headers)

    def _build_extra_headers(self, status: int) -> dict[bytes, bytes]:
        """Return the dialect's headers, and those of the flow's response, which take precedence."""
        headers = self.dialect.build_headers(status, self.request_id)
        if self.incoming and self.incoming.response:
            headers.update(self.incoming.added_headers)
            headers.update(self.incoming.response.headers)
        return headers

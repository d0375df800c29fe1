"""Passes the SDK's requests through the repair interceptor."""

from pathlib import Path
from typing import Any

import msgspec
from anthropic import APIRequest

from thinkbind.binding.models import Rules
from thinkbind.client.guard.flows import get_body, replace_request
from thinkbind.client.guard.parsing import encode_json
from thinkbind.client.parameters import parse_header_betas
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Response
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.protocol.routes import Route
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.repair.options import RepairOptions
from thinkbind.repair.record_store import RecordStore
from thinkbind.rewrite.recovery import parse_binding_error


class SdkRepairCall:
    """The repair of one SDK call. `request` is the request to send."""

    def __init__(self, interceptor: RepairInterceptor, request: APIRequest, route: Route) -> None:
        headers = {
            name.lower().encode(): value.encode() for name, value in request.headers.items() if isinstance(value, str)
        }
        self._interceptor = interceptor
        self._original = request
        self._original_body = encode_json(get_body(request))
        self._original_betas = parse_header_betas(request.headers)
        self._flow = Flow(
            route=_refine_platform(route, headers.get(b"user-agent", b"").decode()),
            raw_body=self._original_body,
            betas=self._original_betas,
            headers=headers,
        )
        interceptor.request(self._flow)
        self.request = self._build_request()

    def prepare_retry(self, response: Response) -> bool:
        """Set `request` to the client's own if the 400 in `response` refuses the repair, and return whether it does."""
        if parse_binding_error(response.body):
            return False  # Guard's own recovery keeps the repairs, and so the blocks that are still valid
        self._flow.response = response
        if not self._interceptor.retry(self._flow):
            return False
        self.request = self._build_request()
        return True

    def add_headers(self, http_response: Any) -> None:
        """Add the header that discloses the repair to an `httpx2.Response`."""
        http_response.headers.update(self._flow.added_headers)

    def record_response(self, response: Response) -> None:
        """Count the call, and save the state of the reply in `response`."""
        self._flow.response = response
        self._interceptor.response(self._flow)

    def _build_request(self) -> APIRequest:
        flow = self._flow
        if flow.raw_body is self._original_body and flow.betas == self._original_betas:
            return self._original
        return replace_request(self._original, msgspec.json.decode(flow.raw_body), flow.betas - self._original_betas)


def create_repair_interceptor(rules: Rules, options: RepairOptions, state: str | Path | None) -> RepairInterceptor:
    """Return an interceptor whose state is in the SQLite file `state`, or in memory. Raises `ThinkbindError`."""
    return RepairInterceptor(rules, options, None if state is None else _open_state_file(Path(state).expanduser()))


def _open_state_file(path: Path) -> RecordStore:
    from thinkbind.repair.database_store import DatabaseStore  # it imports SQLAlchemy
    from thinkbind.sealing.keyring import KeyRing

    if path.is_dir() or not path.parent.is_dir():
        raise ThinkbindError(f"Guard: `state` must be the path of a file in an existing directory, not {path}")
    store = DatabaseStore(path.absolute(), KeyRing())
    store.connect()
    return store


def _refine_platform(route: Route, user_agent: str) -> Route:
    """Return `route` with the platform of the SDK's client class, whose name starts the `user_agent` header."""
    class_name = user_agent.partition("/")[0].removeprefix("Async")
    platform = next((name for name, features in PLATFORMS.items() if class_name in features.sdk_clients), None)
    return route._replace(platform=platform) if platform else route

"""The routes for files, batches and models."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Mount, Router

from thinkbind.binding.models import Rules
from thinkbind.protocol.errors import ApiError
from thinkbind.server.http import Application, ClientDisconnectedError, Receive, Scope, Send
from thinkbind.server.resources import batches, files, models
from thinkbind.server.resources.batch_runner import BatchRunner
from thinkbind.storage import Storage


def create_resource_app(storage: Storage, rules: Rules, runner: BatchRunner) -> Application:
    """Return an ASGI application that raises `ApiError` for its caller to send.

    The scope's state must hold the `account`, the `request_id`, and the `metered_receive` for a body that is kept in
    memory. Each route works with and without `/v1`. Foundry's prefix, `/anthropic/v1`, has no batches.
    """
    shared_routes = [*files.build_routes(storage), *models.build_routes(rules)]
    routes = [*shared_routes, *batches.create_routes(storage, runner)]
    mounts = [
        Mount("/v1", Router(routes, redirect_slashes=False)),
        Mount("/anthropic/v1", Router(shared_routes, redirect_slashes=False)),
    ]
    router = Router([*mounts, *routes], redirect_slashes=False)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = handle_request  # makes Starlette raise its errors instead of sending them as plain text
        try:
            await router(scope, receive, send)
        except HTTPException as error:
            raise ApiError(error.detail, error.status_code) from None
        except ClientDisconnect:
            raise ClientDisconnectedError from None

    return handle_request

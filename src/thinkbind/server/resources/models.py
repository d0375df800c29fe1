"""The Models API, answered from the model table."""

from typing import get_args

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from thinkbind.backends.openai.catalog import HostedRules
from thinkbind.binding.models import Model, Rules, ThinkingType
from thinkbind.protocol.body import Json
from thinkbind.protocol.errors import ApiError
from thinkbind.server.resources.common import Page, build_json_response, convert_to_datetime


def _build_capabilities(**flags: bool) -> Json:
    return {name: {"supported": flag} for name, flag in flags.items()}


def _serialize_model(model: Model, rules: Rules) -> Json:
    """Return the model object. Its capabilities are this server's, so they exclude the vendor's server tools."""
    effort = "adaptive" in model.thinking_types
    edits = _build_capabilities(
        clear_thinking_20251015=True, clear_tool_uses_20250919=True, compact_20260112=model.compaction
    )
    thinking = {kind: kind in model.thinking_types for kind in get_args(ThinkingType)}
    self_hosted = rules.hosted_models.find_config(model.id) if isinstance(rules, HostedRules) else None
    capabilities = {
        **_build_capabilities(async_tools=True, batch=True, structured_outputs=True),
        **_build_capabilities(image_input=not self_hosted or self_hosted.images, pdf_input=not self_hosted),
        **_build_capabilities(citations=False, code_execution=False),
        "server_tools": {"supported": False, **_build_capabilities(code_execution=False, web_search=False)},
        "compaction": {"supported": model.compaction, **_build_capabilities(summarize=model.compaction)},
        "context_management": {"supported": True, **edits},
        "effort": {"supported": effort, **_build_capabilities(low=effort, medium=effort, high=effort, max=effort)},
        "thinking": {"supported": True, "types": _build_capabilities(**thinking)},
    }
    return {
        "id": model.id,
        "type": "model",
        "display_name": model.id,
        "created_at": convert_to_datetime(0),
        "lifecycle": "active",
        "max_input_tokens": model.context_window,
        "capabilities": capabilities,
    }


def build_routes(rules: Rules) -> list[Route]:
    """Return the routes that list and retrieve the models of `rules`."""

    async def list_models(request: Request) -> Response:
        page = Page.from_request(request)
        model_ids = list(rules.models)[:: -1 if page.before else 1]
        if cursor := page.before or page.after:
            if cursor not in model_ids:
                raise ApiError(f"No such id to page from: {cursor}", 404)
            model_ids = model_ids[model_ids.index(cursor) + 1 :]
        return build_json_response(
            request,
            page.build_list_body(
                [_serialize_model(rules.get_model(model_id), rules) for model_id in model_ids[: page.limit + 1]]
            ),
        )

    async def retrieve_model(request: Request) -> Response:
        model = rules.get_requested_model(request.path_params["id"])
        if not model.known:
            raise ApiError(f"model: {request.path_params['id']}", 404)
        return build_json_response(request, _serialize_model(model, rules))

    return [Route("/models", list_models), Route("/models/{id:path}", retrieve_model)]

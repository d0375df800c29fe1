"""Validates a request's parameters against its model, betas and platform."""

from msgspec.structs import asdict, replace

from thinkbind.binding.models import Model, RuleSettings
from thinkbind.protocol import betas
from thinkbind.protocol.body import Fallback, Json, RequestBody
from thinkbind.protocol.errors import ApiError, build_extra_input_error, build_missing_beta_error
from thinkbind.protocol.platforms import PLATFORMS, is_platform_listed
from thinkbind.server.messages.request import IncomingRequest

_THINKING_TYPES = ("adaptive", "enabled", "disabled", "between_tools")
_THINKING_OFF_TYPES = ("disabled", "between_tools")
_THINKING_ONLY_EFFORTS = ("xhigh", "max")


def check_parameters(body: RequestBody, model: Model, incoming: IncomingRequest, settings: RuleSettings) -> None:
    """Raise the API's `ApiError` for the first parameter of `body` that is missing, invalid or unsupported."""
    if not body.model:
        raise ApiError("model: Field required")
    if body.max_tokens is None and not incoming.route.counts_tokens:
        raise ApiError("max_tokens: Field required")
    if body.thinking is not None:
        _check_thinking(body.thinking, model, incoming.betas)
    if body.tool_choice and body.tool_choice.forced:
        if not model.forced_tool_choice:
            raise ApiError('tool_choice: type "tool" and "any" are not supported for this model.')
        if get_thinking_type(body, model) == "enabled":
            raise ApiError("Thinking may not be enabled when tool_choice forces tool use.")
    if not model.sampling:
        _check_no_sampling(body)
    if body.compaction:
        _check_compaction(body, model, incoming, settings)
    if body.fallbacks:
        _check_fallbacks(body, model, incoming)
    if incoming.is_batch and (
        field := next((name for name in ("fallbacks", "stream", "thread") if getattr(body, name)), "")
    ):
        raise ApiError(f"{field}: not supported in a batch")


def get_thinking_type(body: RequestBody, model: Model) -> str:
    """Return the `thinking.type` of `body`, or the default of `model`."""
    return body.thinking["type"] if body.thinking else model.default_thinking_type


def check_effort(body: RequestBody, model: Model, message_efforts: frozenset[str]) -> None:
    """Raise `ApiError` if thinking is off and the effort requires it. System messages set the `message_efforts`."""
    if not model.effort_needs_thinking or get_thinking_type(body, model) not in _THINKING_OFF_TYPES:
        return
    effort = body.output_config.effort if body.output_config else None
    if effort in _THINKING_ONLY_EFFORTS:
        raise ApiError(f"output_config.effort: '{effort}' is not supported on this model when thinking is off")
    if message_efforts - {effort}:
        raise ApiError("output_config.effort: a per-message change of effort is not supported when thinking is off")


def build_fallback_body(body: RequestBody, fallback: Fallback, model: Model) -> RequestBody:
    """Return `body` with the overrides of `fallback`, and with a `thinking.type` that its `model` supports."""
    overrides = {field: value for field, value in asdict(fallback).items() if value is not None}
    if body.thinking and "thinking" not in overrides and body.thinking["type"] not in model.thinking_types:
        stays_off = body.thinking["type"] == "between_tools" and "disabled" in model.thinking_types
        kind = "disabled" if stays_off else model.default_thinking_type
        overrides["thinking"] = {"type": kind} if kind == "disabled" else {**body.thinking, "type": kind}
    return replace(body, **overrides, fallbacks=None)


def _check_no_sampling(body: RequestBody) -> None:
    if body.temperature not in (None, 1):
        raise ApiError("`temperature` is not supported for this model.")
    if body.top_p is not None or body.top_k is not None:
        raise ApiError(f"`{'top_k' if body.top_p is None else 'top_p'}` is not supported for this model.")


def _check_fallbacks(body: RequestBody, model: Model, incoming: IncomingRequest) -> None:
    is_list = isinstance(body.fallbacks, list)
    has_beta = betas.FALLBACK in incoming.betas or (is_list and betas.FALLBACK_LIST in incoming.betas)
    if not has_beta or not PLATFORMS[incoming.route.platform].fallback:
        raise build_extra_input_error("fallbacks")
    if is_list and not model.fallback:
        raise ApiError("fallbacks: not supported on this model")


def _check_thinking(thinking: Json, model: Model, request_betas: frozenset[str]) -> None:
    kind = thinking.get("type")
    binding = thinking.get("block_binding")
    if kind is None:
        raise ApiError("thinking.type: Field required")
    if kind not in _THINKING_TYPES:
        raise ApiError("thinking.type: Input should be 'adaptive', 'enabled', 'disabled' or 'between_tools'")
    if binding is not None:
        path = f"thinking.{kind}.block_binding"
        if betas.BINDING_CONTROLS not in request_betas or kind not in ("adaptive", "enabled"):
            raise build_extra_input_error(path)
        if not isinstance(binding, dict):
            raise ApiError(f"{path}: Input should be a valid dictionary")
        if binding.get("prefix_mismatch_behavior") not in (None, "error", "drop_block"):
            raise ApiError(f"{path}.prefix_mismatch_behavior: Input should be 'error' or 'drop_block'")
    if kind not in model.thinking_types:
        if kind == "adaptive":
            raise ApiError("adaptive thinking is not supported on this model")
        raise ApiError(
            f'"thinking.type.{kind}" is not supported for this model. '
            'Use "thinking.type.adaptive" and "output_config.effort" to control thinking behavior.'
        )


def _check_compaction(body: RequestBody, model: Model, incoming: IncomingRequest, settings: RuleSettings) -> None:
    if is_platform_listed(incoming.route.platform, settings.no_on_demand_compaction):
        raise build_extra_input_error("compaction")
    if betas.ON_DEMAND_COMPACTION not in incoming.betas:
        raise build_missing_beta_error("compaction: this parameter", betas.ON_DEMAND_COMPACTION)
    if incoming.route.counts_tokens:
        return
    if not model.compaction:
        raise ApiError("compaction is not supported on this model")
    conflicts = {
        "context_management": body.context_management is not None,
        "stop_sequences": body.stop_sequences,
        "output_config.format": body.output_config and body.output_config.format,
        "a forced tool_choice": body.tool_choice and body.tool_choice.forced,
    }
    if conflict := next((name for name, present in conflicts.items() if present), None):
        raise ApiError(f"compaction: cannot be used together with {conflict}")

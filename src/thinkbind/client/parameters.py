"""The SDK's keyword arguments: which a user may pass, which are stored, and which a model accepts."""

import inspect
from collections.abc import Mapping
from typing import Any

import msgspec
from anthropic.resources.beta.messages import Messages

from thinkbind.binding.models import Model
from thinkbind.client.inputs import copy_as_json
from thinkbind.errors import ThinkbindError
from thinkbind.protocol import betas
from thinkbind.protocol.body import Json
from thinkbind.protocol.platforms import PLATFORMS, PlatformName

DEFAULT_MAX_TOKENS = 16_000
_SDK_PARAMETERS = frozenset(inspect.signature(Messages.create).parameters) - {"self"}
# These may hold credentials, so they are kept in memory only.
_NEVER_STORED = ("mcp_servers", "extra_headers", "extra_query", "extra_body", "timeout", "fallback_credit_token")
_MANAGED_PARAMETER_ALTERNATIVES = {
    "model": "`switch_model`",
    "system": "`instruct` or `remind`",
    "tools": "`add_tool`, `remove_tool` or `use_tools=False`",
    "messages": "`send`, `rewind` or `compact`",
    "compaction": "`compact`",
    "stream": "`stream`",
    "thread": "the journal",
}
BETA_HEADER = "anthropic-beta"


class _ThinkingSchema(msgspec.Struct):
    block_binding: Json | None = None


class _ContextManagementSchema(msgspec.Struct):
    edits: list[Json] | None = None


class _ParameterSchema(msgspec.Struct):
    """The types of the parameters that thinkbind reads. The API validates the others."""

    max_tokens: int | None = None
    betas: list[str] | None = None
    thinking: _ThinkingSchema | None = None
    tool_choice: Json | None = None
    cache_control: Json | None = None
    output_config: Json | None = None
    context_management: _ContextManagementSchema | None = None
    extra_headers: Mapping[str, Any] | None = None
    extra_body: Mapping[str, Any] | None = None


def validate_parameters(parameters: Mapping[str, Any]) -> Json:
    """Return a copy of `parameters`. Raises `ThinkbindError` for an unknown, managed or mistyped one."""
    _reject_managed_parameters(parameters)
    if unknown := parameters.keys() - _SDK_PARAMETERS:
        raise ThinkbindError(f"`{min(unknown)}` is not a parameter of the Messages API; pass a new one in `extra_body`")
    copied = {name: value if name in _NEVER_STORED else copy_as_json(value, name) for name, value in parameters.items()}
    try:
        parsed = msgspec.convert(copied, _ParameterSchema)
    except msgspec.ValidationError as error:
        raise ThinkbindError(f"a parameter has the wrong type: {error}") from None
    _reject_managed_parameters(parsed.extra_body or {})
    return copied


def _reject_managed_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise `ThinkbindError` for a parameter that the conversation sets itself."""
    for name in parameters:
        if name in _MANAGED_PARAMETER_ALTERNATIVES:
            raise ThinkbindError(f"`{name}` cannot be set here; use {_MANAGED_PARAMETER_ALTERNATIVES[name]}")


def parse_header_betas(headers: Mapping[str, Any]) -> frozenset[str]:
    """Return the betas in all `anthropic-beta` entries of `headers`, whatever their case."""
    values = [value for name, value in headers.items() if name.lower() == BETA_HEADER and isinstance(value, str)]
    return betas.parse_betas(",".join(values))


def remove_beta_header(headers: Mapping[str, Any]) -> Json:
    """Return a copy of `headers` without `anthropic-beta`."""
    return {name: value for name, value in headers.items() if name.lower() != BETA_HEADER}


def merge_header_betas(parameters: Json, client_headers: Mapping[str, Any]) -> Json:
    """Return `parameters` with the betas of all headers in `betas`, since the SDK lets one header replace another."""
    extra_headers = parameters.get("extra_headers") or {}
    if BETA_HEADER not in map(str.lower, (*client_headers, *extra_headers)):
        return parameters
    header_betas = parse_header_betas(client_headers) | parse_header_betas(extra_headers)
    return parameters | {
        "betas": [*parameters["betas"], *header_betas],
        "extra_headers": remove_beta_header(extra_headers),
    }


def split_by_persistence(parameters: Mapping[str, Any]) -> tuple[Json, Json]:
    """Validate `parameters`, and return those to store in the journal and those to keep in memory."""
    stored = validate_parameters(parameters)
    return stored, {name: stored.pop(name) for name in _NEVER_STORED if name in stored}


def is_effort_restricted(parameters: Json, model: Model) -> bool:
    """Return whether `model` refuses the highest efforts and effort messages, because thinking is off."""
    thinking_type = (parameters.get("thinking") or {}).get("type")
    if thinking_type not in model.thinking_types:
        thinking_type = model.default_thinking_type
    return model.effort_needs_thinking and thinking_type in ("disabled", "between_tools")


def adapt_to_model(parameters: Json, model: Model, platform: PlatformName, effort: str | None) -> Json:
    """Return `parameters` without those that `model` or `platform` would refuse, and with the betas for the rest.

    Raises `ThinkbindError` for a forced `tool_choice` that would be refused, since the caller relies on the call.
    """
    adapted = {name: value for name, value in parameters.items() if value is not None}
    adapted.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
    required_betas = set(adapted.get("betas", ()))
    if "thinking" in adapted and adapted["thinking"].get("type") not in model.thinking_types:
        del adapted["thinking"]
    _check_tool_choice(adapted, model)
    is_restricted = is_effort_restricted(adapted, model)
    if effort and (is_restricted or not model.per_message_effort) and "adaptive" in model.thinking_types:
        adapted["output_config"] = {**adapted.get("output_config", {}), "effort": effort}
    if is_restricted and adapted.get("output_config", {}).get("effort") in ("xhigh", "max"):
        adapted["output_config"] = {**adapted["output_config"], "effort": "high"}
    if not model.sampling:
        adapted = _remove_sampling(adapted)
        if "extra_body" in adapted:
            adapted["extra_body"] = _remove_sampling(adapted["extra_body"])
    if not (model.fallback and PLATFORMS[platform].fallback):
        adapted.pop("fallbacks", None)
    if adapted.get("fallbacks"):
        required_betas.add(betas.FALLBACK)
    management = adapted.pop("context_management", {})
    if edits := [edit for edit in management.get("edits") or () if model.compaction or not _is_compaction_edit(edit)]:
        adapted["context_management"] = {**management, "edits": edits}
        required_betas.update(
            betas.THRESHOLD_COMPACTION if _is_compaction_edit(edit) else betas.CONTEXT_MANAGEMENT for edit in edits
        )
    return adapted | {"betas": required_betas}


def _remove_sampling(parameters: Mapping[str, Any]) -> Json:
    return {name: value for name, value in parameters.items() if name not in ("temperature", "top_p", "top_k")}


def _check_tool_choice(parameters: Json, model: Model) -> None:
    if parameters.get("tool_choice", {}).get("type") not in ("any", "tool"):
        return
    if not model.forced_tool_choice:
        raise ThinkbindError(f"{model.id} refuses a forced `tool_choice`; ask for the call with `remind` instead")
    if parameters.get("thinking", {}).get("type") == "enabled":
        raise ThinkbindError('the API refuses a forced `tool_choice` together with `thinking` of type "enabled"')


def adapt_for_summary(parameters: Json) -> Json:
    """Return `parameters` without those that constrain a reply, which the API refuses together with `compaction`."""
    omitted = ("context_management", "stop_sequences", "tool_choice", "fallbacks")
    config = {name: value for name, value in (parameters.get("output_config") or {}).items() if name != "format"}
    max_tokens = max(parameters.get("max_tokens") or 0, DEFAULT_MAX_TOKENS)  # never lowered: a thinking budget must fit
    return parameters | dict.fromkeys(omitted) | {"output_config": config or None, "max_tokens": max_tokens}


def set_compaction_threshold(management: Json | None, tokens: int | None, instructions: str | None) -> Json | None:
    """Return the `context_management` parameter with its compaction edit set to `tokens`, or removed if None."""
    edits = [edit for edit in (management or {}).get("edits") or () if not _is_compaction_edit(edit)]
    if tokens is not None:
        edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": tokens}}
        edits.append(edit | ({"instructions": instructions} if instructions else {}))
    return {**(management or {}), "edits": edits} if edits else None


def _is_compaction_edit(edit: Json) -> bool:
    return str(edit.get("type")).startswith("compact_")

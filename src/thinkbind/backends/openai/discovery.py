"""Queries a model server for its models, if the config file defines none."""

import asyncio
import logging
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from thinkbind.backends.openai.catalog import WILDCARD_ALIAS, HostedModels
from thinkbind.backends.openai.config import KEY_VARIABLE, ModelConfig
from thinkbind.backends.openai.connection import NETWORK_ERRORS, ModelServerClient
from thinkbind.backends.openai.reasoning import THINK_CLOSE_TAG, THINK_OPEN_TAG
from thinkbind.protocol.body import DECODE_ERRORS, Json

T = TypeVar("T")

_TIMEOUT_SECONDS = 5
_OWNERS_IGNORING_TOOL_CHOICE = ("llamacpp", "library")  # `owned_by` of llama.cpp and Ollama
_logger = logging.getLogger("thinkbind")


class _ModelMetadata(Struct):
    n_ctx: int | None = None


class _ListedModel(Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None  # vLLM
    meta: _ModelMetadata | None = None  # llama.cpp


class _ModelList(Struct):
    data: list[_ListedModel] | None  # Ollama sends null for an empty list


class _ServerProperties(Struct):
    chat_template: str
    modalities: dict[str, bool] = {}


class _RenderedTemplate(Struct):
    prompt: str


def discover_models(url: str) -> HostedModels:
    """Return the models of the model server at `url`. If it lists none, the result accepts any model name."""
    return asyncio.run(_query_models(ModelConfig().resolve_defaults("", url, "--backend")))


async def _query_models(config: ModelConfig) -> HostedModels:
    client = ModelServerClient()
    try:
        listing = await _fetch_json(client, config, f"{config.url}/models", _ModelList)
        listed = listing.data if listing and listing.data else []
        config = replace(config, narrow_tools=any(model.owned_by in _OWNERS_IGNORING_TOOL_CHOICE for model in listed))
        if not listed:
            return HostedModels({}, unlisted=config)
        if len(listed) == 1:  # single-model servers usually ignore the model name, so accept any name
            config = replace(config, aliases=(WILDCARD_ALIAS,))
            if listed[0].owned_by == "llamacpp":
                config = await _detect_template_settings(client, config)
        return HostedModels({model.id: _build_model_config(config, model) for model in listed})
    finally:
        await client.close()


def _build_model_config(config: ModelConfig, model: _ListedModel) -> ModelConfig:
    context_window = model.max_model_len or (model.meta and model.meta.n_ctx) or config.context_window
    return replace(config, name=model.id, context_window=context_window)


async def _detect_template_settings(client: ModelServerClient, config: ModelConfig) -> ModelConfig:
    """Return `config` with `replay`, `images` and `think_tag` derived from llama.cpp's template endpoints."""
    root_url = config.url.removesuffix("/v1")
    if properties := await _fetch_json(client, config, f"{root_url}/props", _ServerProperties):
        has_reasoning_field = "reasoning" in properties.chat_template or "thinking" in properties.chat_template
        images = properties.modalities.get("vision", True)
        config = replace(config, replay="fields" if has_reasoning_field else "tags", images=images)
    probe = {"messages": [{"role": "user", "content": "Hello"}], "chat_template_kwargs": {"enable_thinking": True}}
    rendered = await _fetch_json(client, config, f"{root_url}/apply-template", _RenderedTemplate, probe)
    if rendered and THINK_OPEN_TAG not in rendered.prompt.rpartition(THINK_CLOSE_TAG)[2]:
        config = replace(config, think_tag="model")
    return config


async def _fetch_json(
    client: ModelServerClient, config: ModelConfig, url: str, response_type: type[T], body: Json | None = None
) -> T | None:
    """Return the response from `url` decoded as `response_type`, or None if the request fails.

    A failure is at most a warning, because the model server may still be starting.
    """
    try:
        response = await client.send_request(replace(config, timeout=_TIMEOUT_SECONDS), url, body)
        async with response:
            if response.status == 200:
                return msgspec.json.decode(
                    await asyncio.wait_for(response.read(), _TIMEOUT_SECONDS), type=response_type
                )
            if response.status in (404, 405, 501):
                return None
            advice = f"set {KEY_VARIABLE} to its key" if response.status in (401, 403) else "is it still loading?"
            problem = f"answers {response.status}; {advice}"
    except DECODE_ERRORS:
        problem = "is not OpenAI-compatible; the URL usually ends in /v1"
    except aiohttp.ClientSSLError:
        problem = "has no valid certificate"
    except NETWORK_ERRORS:
        problem = "does not answer"
    _logger.warning("warning: %s %s (continuing with defaults; restart thinkbind to retry)", url, problem)
    return None

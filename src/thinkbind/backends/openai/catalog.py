"""Builds the model table for self-hosted models."""

import re

from msgspec import Struct
from msgspec.structs import replace

from thinkbind.backends.openai.config import ModelConfig
from thinkbind.binding.models import Model, Rules, RuleSettings, normalize_model_id
from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.platforms import PlatformName

WILDCARD_ALIAS = "*"
_CLAUDE_ID_PATTERN = re.compile(r"([a-z]+\.)*claude-")


class HostedModels(Struct):
    """The configurations of the self-hosted models, by id. Picklable, so that worker processes can receive it."""

    models: dict[str, ModelConfig]
    default_fallback: str = ""
    unlisted: ModelConfig | None = None  # set if the server lists no models; each name is then a distinct model

    def find_config(self, model_id: str) -> ModelConfig:
        """Return the configuration of the model `model_id`."""
        return replace(self.unlisted, name=model_id) if self.unlisted else self.models[model_id]


class HostedRules(Rules):
    """A model table of only the self-hosted models. Ids match exactly, and the vendor's models do not apply.

    A signature records the id, never an alias, so reassigning an alias gives the new model no earlier reasoning.
    """

    def __init__(self, hosted: HostedModels, source: str) -> None:
        super().__init__(
            {name: _build_model(name, hosted.models) for name in hosted.models},
            RuleSettings(default_fallback=hosted.default_fallback or "default"),
        )
        self.hosted_models = hosted
        self._ids_by_name = {name: name for name in hosted.models}
        for name, config in hosted.models.items():
            for alias in config.aliases:
                if (owner := self._ids_by_name.setdefault(_normalize_name(alias), name)) != name:
                    raise ThinkbindError(f"{source}: models.{name}.aliases: {alias!r} already names {owner!r}")
        for name, config in hosted.models.items():
            if aliased := [
                predecessor
                for predecessor in config.succeeds
                if self._ids_by_name.get(_normalize_name(predecessor), predecessor) != predecessor
            ]:
                raise ThinkbindError(f"{source}: models.{name}.succeeds: {aliased[0]!r} is an alias; use the model id")
        if hosted.default_fallback and not self._resolve_model_id(hosted.default_fallback):
            raise ThinkbindError(f"{source}: default_fallback: there is no model {hosted.default_fallback!r}")

    def get_requested_model(self, name: str, platform: PlatformName = "anthropic") -> Model:
        """Return the model with the id or alias `name`. Raises `ApiError` if `name` is empty or unknown."""
        if not name:
            raise ApiError("model: Field required")
        if not (model_id := name if self.hosted_models.unlisted else self._resolve_model_id(name)):
            raise ApiError(f"model: {name}", 404)
        return self.get_model(model_id)

    def _resolve_model_id(self, name: str) -> str | None:
        return (
            self._ids_by_name.get(name)
            or self._ids_by_name.get(_normalize_name(name))
            or self._ids_by_name.get(WILDCARD_ALIAS)
        )

    def _resolve_model(self, name: str, platform: PlatformName = "anthropic") -> Model:
        # The `account_bound` setting of a model that is no longer configured is unknown, so assume true.
        return self.models.get(name) or _build_model(
            name, {name: self.hosted_models.unlisted or ModelConfig(account_bound=True)}
        )


def _normalize_name(name: str) -> str:
    """Return a Claude model id without its date and platform prefix, and any other `name` unchanged.

    A name that only contains a Claude id, such as `my-claude-opus-4-5`, is not a Claude id.
    """
    return normalize_model_id(name) if _CLAUDE_ID_PATTERN.match(name) else name


def _build_model(name: str, models: dict[str, ModelConfig]) -> Model:
    """Return the table entry for `name`, which reads its own blocks and, transitively, those of its predecessors."""
    readable = [name]
    for model_id in readable:  # breadth-first traversal: the loop appends to `readable`
        readable += [
            predecessor for predecessor in models.get(model_id, ModelConfig()).succeeds if predecessor not in readable
        ]
    return Model(
        id=name,
        known=True,
        reads_earlier=False,
        reads=frozenset(readable),
        account_bound=models[name].account_bound,
        forced_tool_choice=True,
        context_window=models[name].context_window,
    )

"""The model table (docs/rules.md, "Models"): what each model reads, records and checks. The data is in `rules/`."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from thinkbind.errors import ThinkbindError
from thinkbind.files import read_toml
from thinkbind.protocol.platforms import PLATFORMS, PlatformName, is_platform_listed

ThinkingType = Literal["adaptive", "enabled", "disabled", "between_tools"]

CURRENT = "current"
_BUILT_IN_DIRECTORY = Path(__file__).with_name("rules")
CLAUDE_ID = re.compile(r"claude-[a-z0-9.-]+")
_SUFFIXES = re.compile(r"(-\d{8}|-latest)?(-v\d+)?$")


class Model(Struct, kw_only=True, frozen=True, eq=False, forbid_unknown_fields=True):
    """The properties of one model. The defaults apply to an id that is not in the table."""

    id: str
    known: bool = False
    earlier: bool = False  # every model with `reads_earlier` reads its blocks
    reads_earlier: bool = True
    reads: frozenset[str] = frozenset()
    succeeds: tuple[str, ...] = ()  # reads the blocks of these models, and all that they read
    prefix_check: Literal["always", "by_account", "none"] = "always"
    records_prefix: bool = True
    unchecked_on: tuple[PlatformName, ...] = ()
    account_bound: bool = False
    thinking_types: tuple[ThinkingType, ...] = ("adaptive", "enabled", "disabled", "between_tools")
    thinks_by_default: bool = True
    default_display: Literal["omitted", "summarized"] = "omitted"
    system_messages: bool = True
    no_system_messages_on: tuple[PlatformName, ...] = ()
    per_message_effort: bool = True
    effort_needs_thinking: bool = False  # with thinking off, it refuses `xhigh`, `max` and a per-message change
    sampling: bool = True  # accepts `temperature`, `top_p` and `top_k`
    fallback: bool = True
    compaction: bool = True
    prefill: bool = False
    forced_tool_choice: bool = False
    context_window: Annotated[int, Meta(gt=0)] = 1_000_000
    reports_full_context: bool = True  # has the stop reason `model_context_window_exceeded`
    assumed: tuple[str, ...] = ()  # the fields that no source confirms

    @property
    def default_thinking_type(self) -> ThinkingType:
        """The `thinking.type` of a request that has no `thinking`."""
        return "adaptive" if self.thinks_by_default else "disabled"

    def can_read(self, issuer: "Model") -> bool:
        """Return whether this model can read the thinking blocks that `issuer` produced."""
        return (
            issuer.id == self.id or issuer.id in self.reads or (issuer.earlier and self.reads_earlier) or not self.known
        )


class RuleSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[settings]` table of a rules file: the rules that do not depend on the model."""

    effort_applies_at_once: bool = True  # for an effort message directly after a user turn with new input
    no_on_demand_compaction: tuple[PlatformName, ...] = tuple(
        name for name, platform in PLATFORMS.items() if not platform.on_demand_compaction
    )
    default_fallback: str = ""


class _RulesFile(Struct, forbid_unknown_fields=True):
    """The schema of a rules file."""

    version: Literal[1] = 1
    extends: str = CURRENT
    forget: tuple[str, ...] = ()
    settings: dict[str, Any] = {}
    models: list[dict[str, Any]] = []


def normalize_model_id(name: str) -> str:
    """Return the model `name` without a platform prefix, date or version suffix. Non-Claude names are unchanged."""
    match = CLAUDE_ID.search(name.lower())
    return _SUFFIXES.sub("", match[0].replace(".", "-"), count=1) if match else name


class Rules:
    """A model table with its settings. `get_model(name, platform)` is the cached form of `_resolve_model`."""

    def __init__(self, models: dict[str, Model], settings: RuleSettings) -> None:
        self.models = models
        self.settings = settings
        self.get_model = lru_cache(maxsize=1024)(self._resolve_model)

    def __reduce__(self) -> tuple[type["Rules"], tuple[dict[str, Model], RuleSettings]]:
        """Pickle the table and the settings, without the cache."""
        return Rules, (self.models, self.settings)

    def get_requested_model(self, name: str, platform: PlatformName = "anthropic") -> Model:
        """Return the model for the `name` in a request. A server with its own models overrides this method."""
        return self.get_model(name, platform)

    def _resolve_model(self, name: str, platform: PlatformName = "anthropic") -> Model:
        """Return the model `name` as it behaves on `platform`, with `reads` expanded through `succeeds`."""
        model = self.models.get(normalize_model_id(name))
        if model is None:
            return Model(id=normalize_model_id(name))
        model = structs.replace(model, reads=frozenset(self._collect_readable_ids(model.id, set())))
        if is_platform_listed(platform, model.unchecked_on):
            model = structs.replace(model, prefix_check="none", forced_tool_choice=True)
        if is_platform_listed(platform, model.no_system_messages_on):
            model = structs.replace(model, system_messages=False)
        return model

    def _collect_readable_ids(self, model_id: str, visited: set[str]) -> set[str]:
        """Return `model_id` and the ids of the models that it reads. `visited` breaks cycles in `succeeds`."""
        readable = {model_id}
        if model_id not in visited and (model := self.models.get(model_id)):
            visited.add(model_id)
            inherited = (self._collect_readable_ids(normalize_model_id(older), visited) for older in model.succeeds)
            readable.update(map(normalize_model_id, model.reads), *inherited)
        return readable

    def merge_models(self, rows: list[dict[str, Any]], source: str) -> "Rules":
        """Return a copy in which `rows` add or change models. `source` names their origin in errors.

        A row has `ids`, optionally `like`, and the fields of `Model` that differ.
        """
        models = dict(self.models)
        for row_number, row in enumerate(rows, 1):
            changes = {field: value for field, value in row.items() if field not in ("ids", "like")}
            ids: list[str] = []
            try:
                ids = msgspec.convert(row.get("ids"), Annotated[list[str], Meta(min_length=1)])
                template = models[normalize_model_id(str(row["like"]))] if "like" in row else None
                for model_id in map(normalize_model_id, ids):
                    base = template or models.get(model_id) or Model(id=model_id)
                    fields = {**structs.asdict(base), **changes, "id": model_id, "known": True}
                    if "prefix_check" in changes and "records_prefix" not in changes:
                        fields["records_prefix"] = changes["prefix_check"] != "none"
                    if template and "succeeds" not in changes:
                        fields["succeeds"] = (template.id,)
                    models[model_id] = msgspec.convert(fields, Model)
            except KeyError as error:
                raise ThinkbindError(f"{source}: model {row_number}: `like` names an unknown model, {error}") from None
            except msgspec.ValidationError as error:
                problem = error if ids else "`ids` must be a list of model ids"
                raise ThinkbindError(f"{source}: model {row_number}: {problem}") from None
        return Rules(models, self.settings)


def list_built_in_rules() -> list[str]:
    """Return the names of the built-in rule sets."""
    return sorted(path.stem for path in _BUILT_IN_DIRECTORY.glob("*.toml"))


def load_rules(name: str | Path = CURRENT) -> Rules:
    """Load the built-in rule set `name`, or the rules file at that path. Raises `ThinkbindError` if it is invalid."""
    choices = list_built_in_rules()
    path = _BUILT_IN_DIRECTORY / f"{name}.toml" if name in choices else Path(name)
    if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long)
        raise ThinkbindError(f"{path}: no such file; rules are a TOML file or one of: {', '.join(choices)}")
    rules_file = read_toml(path, _RulesFile)
    if rules_file.extends and rules_file.extends not in choices:
        raise ThinkbindError(f"{path}: `extends` must be one of: {', '.join(choices)}")
    base = load_rules(rules_file.extends) if rules_file.extends else Rules({}, RuleSettings())
    try:
        settings = msgspec.convert({**structs.asdict(base.settings), **rules_file.settings}, RuleSettings)
    except msgspec.ValidationError as error:
        raise ThinkbindError(f"{path}: settings: {error}") from None
    forgotten_ids = set(map(normalize_model_id, rules_file.forget))
    if unknown_ids := forgotten_ids - base.models.keys():
        raise ThinkbindError(f"{path}: `forget` names an unknown model, {min(unknown_ids)!r}")
    kept_models = {model_id: model for model_id, model in base.models.items() if model_id not in forgotten_ids}
    return Rules(kept_models, settings).merge_models(rules_file.models, str(path))

"""`ModelSubstitution`: answers requests as another model than the one that they name."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from thinkbind.binding.models import CLAUDE_ID, Model, Rules, normalize_model_id
from thinkbind.errors import ThinkbindError
from thinkbind.flow import Flow, Interceptor
from thinkbind.protocol.body import DECODE_ERRORS, RequestBody
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.platforms import PlatformName
from thinkbind.server.messages.parameters import check_parameters
from thinkbind.server.messages.request import IncomingRequest, Substitute

# The fields of `Model` that are true if the model accepts something.
_PERMISSIONS = ("sampling", "forced_tool_choice", "prefill", "fallback", "compaction", "per_message_effort")
_MODEL_DEPENDENT_PARAMETERS = ("thinking", "tool_choice", "temperature", "top_p", "top_k", "fallbacks", "compaction")
_FAMILY = re.compile(r"claude-(?:[\d-]+-)?([a-z]+)")
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class ModelSubstitution(Interceptor):
    """Replaces the model of each request by `model_id`, or if that is None, by the newest model of its family.

    It changes the request itself, so that analysis and a recording name the model that answered. `on_warning` is
    called once, for the first request with a parameter that only the substitute refuses.
    """

    def __init__(
        self, rules: Rules, model_id: str | None = None, on_warning: Callable[[str], None] | None = None
    ) -> None:
        check_model_id(rules, model_id)
        self.substitute_ids: dict[str, str] = {}  # by the id of the requested model
        self._rules = rules
        self._on_warning = on_warning
        self._model_id = model_id and normalize_model_id(model_id)
        self._newest_by_family = _find_newest_models(rules)
        self._refused_parameters: dict[str, set[str]] = {}  # by the id of the substitute
        self._get_substitute = lru_cache(maxsize=256)(self._build_substitute)

    def request(self, flow: Flow) -> None:
        """Replace the model in the path or the body of `flow`."""
        assert isinstance(flow, IncomingRequest)
        fields: dict[str, Raw] = {}
        if (name := flow.route.model) is None:
            try:
                fields = _decode_fields(flow.raw_body)
                name = msgspec.json.decode(fields["model"], type=str)
            except (*DECODE_ERRORS, KeyError):
                return  # the server refuses the request
        requested_id = normalize_model_id(name)
        substitute_id = self._model_id or self._newest_by_family.get(_get_family(requested_id))
        if not substitute_id or substitute_id == requested_id:
            return
        self.substitute_ids[requested_id] = substitute_id
        flow.substitute = self._get_substitute(requested_id, substitute_id, flow.route.platform)
        match = CLAUDE_ID.search(name.lower())
        new_name = (name[: match.start()] if match else "") + substitute_id  # the prefix identifies the platform
        if fields:
            flow.raw_body = msgspec.json.encode({**fields, "model": new_name})
        else:
            flow.route = flow.route._replace(model=new_name)
            flow.path = flow.path.replace(name, new_name)

    def response(self, flow: Flow) -> None:
        """Note the parameters of an accepted request that the substitute itself would refuse."""
        assert isinstance(flow, IncomingRequest) and flow.response
        if flow.substitute and flow.request and flow.response.status == 200:
            model = self._rules.get_model(flow.substitute.model.id, flow.route.platform)
            had_warning = bool(self._refused_parameters)
            for parameter in self._iter_refused_parameters(flow, model):
                self._refused_parameters.setdefault(model.id, set()).add(parameter)
            if not had_warning and self._on_warning and (warning := self.format_warning()):
                self._on_warning(warning)

    def format_warning(self) -> str | None:
        """Return one sentence that names the parameters accepted only through the substitution, or None."""
        clauses = [
            f"{model_id} refuses the agent's {', '.join(sorted(parameters))}"
            for model_id, parameters in self._refused_parameters.items()
        ]
        return f"{'; '.join(clauses)}: accepted here, but the API would answer 400" if clauses else None

    def _build_substitute(self, requested_id: str, substitute_id: str, platform: PlatformName) -> Substitute:
        requested = self._rules.get_model(requested_id, platform)
        model = self._rules.get_model(substitute_id, platform)
        ignored_types = [kind for kind in requested.thinking_types if kind not in model.thinking_types]
        permissive_model = replace(
            model,
            thinking_types=(*model.thinking_types, *ignored_types),
            effort_needs_thinking=model.effort_needs_thinking and requested.effort_needs_thinking,
            **{field: getattr(model, field) or getattr(requested, field) for field in _PERMISSIONS},
        )
        return Substitute(permissive_model, frozenset(ignored_types))

    def _iter_refused_parameters(self, flow: IncomingRequest, model: Model) -> Iterator[str]:
        assert flow.request
        body = flow.request.body
        minimal_body = RequestBody(model=body.model, max_tokens=1)
        for name in _MODEL_DEPENDENT_PARAMETERS:
            try:
                if (value := getattr(body, name)) is not None:
                    check_parameters(replace(minimal_body, **{name: value}), model, flow, self._rules.settings)
            except ApiError:
                yield f"`{name}`"
        message = flow.request.history.message
        if not model.prefill and message.role == "assistant" and message.blocks and message.blocks[-1].kind == "text":
            yield "prefill"


def check_model_id(rules: Rules, model_id: str | None) -> None:
    """Raise `ThinkbindError` if `model_id` is given and is not in the model table."""
    if model_id is not None and not rules.get_model(model_id).known:
        newest_ids = ", ".join(sorted(_find_newest_models(rules).values()))
        raise ThinkbindError(f"--model {model_id}: not in the model table, whose newest models are {newest_ids}")


def _get_family(model_id: str) -> str:
    match = _FAMILY.match(model_id)
    return match[1] if match else ""


def _find_newest_models(rules: Rules) -> dict[str, str]:
    """Return the id of the newest model of each family, such as "sonnet", in the model table."""
    by_version = sorted(rules.models, key=lambda model_id: [int(part) for part in re.findall(r"\d+", model_id)])
    return {family: model_id for model_id in by_version if (family := _get_family(model_id))}

"""The platforms that serve the Messages API, and the one table of what each supports."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple, TypeAlias

# Journals and rules files store these names.
PlatformName: TypeAlias = Literal["anthropic", "foundry", "vertex", "mantle", "bedrock", "converse"]


class Platform(NamedTuple):
    """The features of one platform."""

    system_messages: bool  # a model may still lack them: see `Model.no_system_messages_on`
    tool_references: bool  # `tool_addition` and `tool_removal` with a `tool_reference`
    inline_tools: bool  # `tool_addition` with a `tool_definition`
    on_demand_compaction: bool  # the default of the rules setting `no_on_demand_compaction`
    threads: bool
    batches: bool
    fallback: bool

    parent: PlatformName | None = None  # a rules file that names `parent` also means this platform
    betas_in_body: bool = True  # reads `anthropic_beta` from the body, in addition to the header
    uses_aws_identity: bool = False
    sdk_clients: tuple[str, ...] = ()  # the class names of the official Python SDK's synchronous clients
    has_generic_path: bool = False  # unrelated services also have paths that end in `/messages`
    claude_model_pattern: str = ""  # matches Claude's model ids, if the same paths serve other vendors' models
    messages_path: str = "/v1/messages"  # a path in the Claude API's dialect that selects the same model rules

    def is_claude_model(self, model: str) -> bool:
        """Return whether the id `model` can refer to a Claude model on this platform."""
        return re.search(self.claude_model_pattern, model, re.IGNORECASE) is not None


_SHARED_PATH = "/anthropic/v1/messages"  # of Mantle and Foundry

_CLAUDE_API = Platform(
    system_messages=True,
    tool_references=True,
    inline_tools=True,
    on_demand_compaction=True,
    threads=True,
    batches=True,
    fallback=True,
    betas_in_body=False,
    has_generic_path=True,
)
_VERTEX = Platform(
    system_messages=True,
    tool_references=True,
    inline_tools=False,
    on_demand_compaction=True,
    threads=False,
    batches=False,
    fallback=False,
    sdk_clients=("AnthropicVertex",),
)
_BEDROCK = Platform(
    system_messages=True,
    tool_references=False,
    inline_tools=False,
    on_demand_compaction=False,
    threads=False,
    batches=False,
    fallback=False,
    uses_aws_identity=True,
    sdk_clients=("AnthropicBedrock",),
    claude_model_pattern="anthropic|claude|application-inference-profile|provisioned-model",
    messages_path=_SHARED_PATH,
)

PLATFORMS: dict[PlatformName, Platform] = {
    "anthropic": _CLAUDE_API,
    "foundry": _CLAUDE_API._replace(
        batches=False,
        fallback=False,
        parent="anthropic",
        sdk_clients=("AnthropicFoundry",),
        has_generic_path=False,
        messages_path=_SHARED_PATH,
    ),
    "vertex": _VERTEX,
    "mantle": _VERTEX._replace(
        uses_aws_identity=True, sdk_clients=("AnthropicBedrockMantle",), messages_path=_SHARED_PATH
    ),
    "bedrock": _BEDROCK,
    "converse": _BEDROCK._replace(system_messages=False, parent="bedrock", sdk_clients=()),
}


def is_platform_listed(platform: PlatformName, names: Collection[PlatformName]) -> bool:
    """Return whether the list `names` from a rules file covers `platform`. Use this instead of `platform in names`."""
    return platform in names or PLATFORMS[platform].parent in names


def is_aws_model_id(model: str) -> bool:
    """Return whether `model` has AWS's `anthropic.` prefix, with or without a region or an ARN before it."""
    return "anthropic." in model


def detect_platform(*, client: object = None, model: str = "") -> PlatformName:
    """Return the platform of a request whose URL does not identify it.

    The class of the SDK `client` decides if it is given. Otherwise only an AWS `model` id tells the platforms apart.
    """
    if client is None:
        return "bedrock" if is_aws_model_id(model) else "anthropic"
    class_names = {base.__name__.removeprefix("Async") for base in type(client).__mro__}
    return next(
        (name for name, platform in PLATFORMS.items() if class_names.intersection(platform.sdk_clients)), "anthropic"
    )

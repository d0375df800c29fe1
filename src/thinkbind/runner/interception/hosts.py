"""Decides which hosts are intercepted, and which of their requests are for the session."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from thinkbind.errors import ThinkbindError
from thinkbind.protocol.dialects import parse_route
from thinkbind.protocol.platforms import PLATFORMS
from thinkbind.urls import get_address, parse_base_url


class HostKind(Enum):
    """The kinds of intercepted hosts. They differ in the requests that go on to the host itself."""

    VENDOR = auto()  # none
    CLOUD = auto()  # all that are not for Claude
    GATEWAY = auto()  # those that name another vendor's model
    UPSTREAM = auto()  # those outside the upstream's base path


class _HostRule(NamedTuple):
    pattern: str  # a host name; `*` matches any characters of one label
    kind: HostKind
    port: int | None = None  # None matches any port

    def build_expression(self) -> str:
        """Return a regular expression for `host:port`, in the syntax that Python and JavaScript share."""
        return "[^.]*".join(map(re.escape, self.pattern.split("*"))) + f":{self.port or '[0-9]+'}"


_VENDOR_HOSTS = ("api.anthropic.com", "aws-external-anthropic.*.api.aws", "claude.googleapis.com")
_CLOUD_HOSTS = (
    "bedrock-runtime*.*.amazonaws.com",
    "bedrock-runtime*.*.api.aws",
    "*.bedrock-runtime*.*.vpce.amazonaws.com",
    "bedrock-mantle*.*.api.aws",
    "aiplatform.googleapis.com",
    "*-aiplatform.googleapis.com",
    "aiplatform.*.rep.googleapis.com",
    "*.services.ai.azure.com",
    "*.openai.azure.com",
    "*.cognitiveservices.azure.com",
)
_HOST_OPTION = re.compile(r"([a-z0-9_*-]{1,63}(?:\.[a-z0-9_*-]{1,63})*)\.?(?::([0-9]{1,5}))?")
# Bedrock's, Vertex's and Azure's paths, including those of operations that the simulator does not serve.
_MODEL_IN_PATH = re.compile(r"/model/(.+)/[^/]+$|/publishers/([^/]+/models/[^/:]+)|/openai/deployments/([^/]+)")
_CLAUDE_MODEL = re.compile(f"{PLATFORMS['bedrock'].claude_model_pattern}|opus|sonnet|haiku|fable|mythos", re.IGNORECASE)
# A gateway also takes aliases in Messages requests, so only these names count as another vendor's there.
_OTHER_VENDOR_MODEL = re.compile(
    r"\b(openai|gpt|o\d\b|gemini|gemma|llama|mistral|deepseek|qwen|kimi|glm|grok|minimax|nova|cohere)", re.IGNORECASE
)


class _ModelField(msgspec.Struct):
    model: str = ""


class HostTable:
    """The model endpoints plus `extra_hosts`, or else only the host of `upstream_url`."""

    def __init__(self, extra_hosts: Sequence[str] = (), upstream_url: str | None = None) -> None:
        self._base_path = ""
        if upstream_url is None:
            self._rules = [_HostRule(pattern, HostKind.VENDOR) for pattern in _VENDOR_HOSTS]
            self._rules += [_HostRule(pattern, HostKind.CLOUD) for pattern in _CLOUD_HOSTS]
            self._rules += [_HostRule(host, HostKind.GATEWAY, port) for host, port in map(parse_host, extra_hosts)]
        else:
            url = parse_base_url(upstream_url, "--upstream", "https://api.anthropic.com")
            host, port = get_address(url)
            self._rules = [_HostRule(normalize_host(host), HostKind.UPSTREAM, port)]
            self._base_path = url.path

    def list_literal_names(self) -> list[str]:
        """Return the intercepted host names that have no wildcard."""
        names = dict.fromkeys(rule.pattern for rule in self._rules)
        return [name for name in names if "*" not in name and not _is_ip_address(name)]

    def list_address_patterns(self) -> list[str]:
        """Return a regular expression for each intercepted `host:port`."""
        return [rule.build_expression() for rule in self._rules]

    def classify_host(self, host: str, port: int | None = None) -> HostKind | None:
        """Return the kind of the normalized `host`, or None if it is not intercepted. `port` is None if unknown."""
        for rule in self._rules:
            if re.fullmatch(rule.build_expression(), f"{host}:{port or rule.port or 443}"):
                return rule.kind
        return None

    def find_session_target(self, kind: HostKind, target: str, body: bytes) -> str | None:
        """Return the request target to send to the session, or None if the request is for the host itself.

        `target` is a path with any query. `body` is read only for the `CLOUD` and `GATEWAY` kinds.
        """
        if kind is HostKind.UPSTREAM:
            return target.removeprefix(self._base_path) if target.startswith(f"{self._base_path}/") else None
        if kind is HostKind.VENDOR or _is_claude_request(kind, unquote(target.partition("?")[0]), body):
            return target
        return None


def parse_host(text: str) -> tuple[str, int | None]:
    """Return the host pattern and any port of an `--intercept` value. Raises `ThinkbindError`."""
    match = _HOST_OPTION.fullmatch(text.lower())
    if not match or not 0 < int(match[2] or 443) < 65536:
        # `text` is not quoted, since a URL may hold a password.
        raise ThinkbindError("--intercept: expected HOST or HOST:PORT, such as gateway.example.com, and no URL")
    if is_loopback_host(match[1]):
        raise ThinkbindError(
            f"--intercept {text}: clients use no proxy for loopback addresses; point the agent at a fixed --port"
        )
    return match[1], int(match[2]) if match[2] else None


def normalize_host(host: str) -> str:
    """Return `host` in lowercase ASCII, without a trailing dot. Raises `ValueError` if a label is invalid."""
    return host.encode("idna").decode().lower().removesuffix(".")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    return ip_address(host).is_loopback if _is_ip_address(host) else host == "localhost"


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _is_claude_request(kind: HostKind, path: str, body: bytes) -> bool:
    """Return whether a request to a host that serves several vendors can be for Claude."""
    if path.startswith("/anthropic/") and kind is HostKind.CLOUD:  # Foundry's deployments have arbitrary names
        return True
    if match := _MODEL_IN_PATH.search(path):
        return bool(_CLAUDE_MODEL.search(next(filter(None, match.groups()))))
    model = _parse_model(body)
    if _CLAUDE_MODEL.search(model):
        return True
    if parse_route(path):
        return not _OTHER_VENDOR_MODEL.search(model)
    return kind is HostKind.GATEWAY and not model


def _parse_model(body: bytes) -> str:
    """Return the `model` of a JSON `body`, or an empty string."""
    try:
        return msgspec.json.decode(body, type=_ModelField).model
    except (ValueError, RecursionError, msgspec.DecodeError):
        return ""

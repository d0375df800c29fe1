"""Builds the environment variables that point a client at thinkbind and hide real credentials from it."""

import os
from collections.abc import Mapping
from pathlib import Path

DUMMY_KEY = "sk-ant-thinkbind-not-a-real-key"

_API_URL_VARIABLES = ("THINKBIND_URL", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")
# Each base URL variable, with the path that follows the server's URL in it.
_BASE_URL_PATHS = {
    **dict.fromkeys(_API_URL_VARIABLES, ""),
    "ANTHROPIC_AWS_BASE_URL": "",
    "ANTHROPIC_BEDROCK_BASE_URL": "",
    "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "/anthropic",
    "ANTHROPIC_FOUNDRY_BASE_URL": "/anthropic",
    "ANTHROPIC_GOOGLE_CLOUD_BASE_URL": "",
    "ANTHROPIC_VERTEX_BASE_URL": "/v1",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "",  # without it, an AWS SDK would reach the real Bedrock
}
_API_KEY_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AWS_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY")
# Replaced only if set, because the SDK rejects it together with an explicit AWS identity.
_OPTIONAL_KEY_VARIABLES = ("AWS_BEARER_TOKEN_BEDROCK",)
_REMOVED_VARIABLES = (
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_OAUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "ANTHROPIC_IDENTITY_TOKEN",
    "ANTHROPIC_IDENTITY_TOKEN_FILE",
    "ANTHROPIC_FOUNDRY_RESOURCE",  # the SDK rejects it together with a base URL
)
# The cloud clients do not start without these.
_CLOUD_DEFAULTS = {
    "CLOUD_ML_REGION": "global",
    "ANTHROPIC_VERTEX_PROJECT_ID": "thinkbind",
    "ANTHROPIC_AWS_WORKSPACE_ID": "thinkbind",
}
_AWS_IDENTITY_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CONFIG_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_CREDENTIAL_HEADERS = ("authorization", "x-api-key")
_XDG_DIRECTORY_VARIABLES = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")
_CONFIG_VARIABLES = ("ANTHROPIC_CONFIG_DIR", "ANTHROPIC_PROFILE", "CLAUDE_CONFIG_DIR", "AWS_PROFILE")


def build_simulator_environment(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with the base URL of every platform set to the simulator at `url`."""
    return _bypass_proxy_for_loopback(environment) | {name: url + path for name, path in _BASE_URL_PATHS.items()}


def build_proxy_environment(url: str, upstream: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with the API's base URLs set to the proxy at `url`.

    A cloud platform's variable is redirected only if it starts with `upstream`. Otherwise the proxy would send that
    platform's credentials to an unrelated host.
    """
    variables = _bypass_proxy_for_loopback(environment) | dict.fromkeys(_API_URL_VARIABLES, url)
    for name in _BASE_URL_PATHS.keys() - _API_URL_VARIABLES:
        if f"{variables.get(name)}/".startswith(f"{upstream}/"):
            variables[name] = url + variables[name].removeprefix(upstream)
    return variables


def _bypass_proxy_for_loopback(environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment`, changed so that requests to 127.0.0.1 use no HTTP proxy."""
    variables = dict(environment)
    variables.pop("ANTHROPIC_PROXY", None)  # LangChain sends even loopback requests through it
    for name in ("NO_PROXY", "no_proxy"):
        hosts = environment.get(name) or environment.get(name.swapcase())
        variables[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, "127.0.0.1")))
    return variables


def add_dummy_credentials(environment: Mapping[str, str], key: str = DUMMY_KEY) -> dict[str, str]:
    """Return `environment` with API credentials removed or replaced by `key`."""
    variables = _CLOUD_DEFAULTS | {name: value for name, value in environment.items() if name not in _REMOVED_VARIABLES}
    variables |= {name: key for name in _OPTIONAL_KEY_VARIABLES if name in environment}
    variables |= dict.fromkeys(_API_KEY_VARIABLES, key)
    # The agent's own AWS identity is kept for its tools. A request signed with it does not reveal the secret key.
    if not _has_aws_identity(environment):
        variables |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": key}
        variables.setdefault("AWS_REGION", environment.get("AWS_DEFAULT_REGION", "us-east-1"))
        variables.setdefault("AWS_DEFAULT_REGION", variables["AWS_REGION"])  # boto3 reads only this one
    # With this header the Vertex client does not ask Google for a token.
    headers = environment.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines()
    kept = [header for header in headers if header.partition(":")[0].strip().lower() not in _CREDENTIAL_HEADERS]
    variables["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join([*kept, f"Authorization: Bearer {key}"])
    return variables


def _has_aws_identity(environment: Mapping[str, str]) -> bool:
    home = environment.get("HOME") or environment.get("USERPROFILE")
    return any(environment.get(name) for name in _AWS_IDENTITY_VARIABLES) or bool(
        home and os.access(Path(home, ".aws"), os.R_OK)
    )


def replace_home_directory(directory: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return `environment` with `directory` as the home directory, and no variable that selects another config."""
    kept = {
        name: value for name, value in environment.items() if name not in _XDG_DIRECTORY_VARIABLES + _CONFIG_VARIABLES
    }
    return {**kept, "HOME": directory, "USERPROFILE": directory}

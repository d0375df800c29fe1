"""The server's TOML config file."""

import os
from pathlib import Path
from typing import Literal

from msgspec import Struct

from thinkbind.backends.openai.config import ModelConfig
from thinkbind.errors import ThinkbindError
from thinkbind.files import read_toml
from thinkbind.server.accounts import AccountConfig

_KEY_VARIABLE = "THINKBIND_API_KEY"
_DEFAULT_ACCOUNT = "default"


class ServerConfig(Struct, forbid_unknown_fields=True):
    """The schema of the file given with `--config`."""

    version: Literal[1] = 1
    accounts: dict[str, AccountConfig] = {}
    models: dict[str, ModelConfig] = {}
    default_fallback: str = ""


def load_config(path: Path | None, backend: str | None = None) -> ServerConfig:
    """Read and validate the config file at `path`, or return the defaults if `path` is None.

    `backend` is the URL for models that do not set their own. Raises `ThinkbindError` for an invalid config.
    """
    config = read_toml(path, ServerConfig) if path else ServerConfig()
    config.models = {
        name: model_config.resolve_defaults(name, backend, f"{path}: models.{name}")
        for name, model_config in config.models.items()
    }
    if config.default_fallback and not config.models:
        raise ThinkbindError(f"{path}: default_fallback: there is no [models.NAME] table")
    if backend is not None or config.models:
        if os.environ.get(_KEY_VARIABLE, "").strip():
            config.accounts.setdefault(_DEFAULT_ACCOUNT, AccountConfig()).key_variables.append(_KEY_VARIABLE)
        if not config.accounts:
            raise ThinkbindError(
                f"a self-hosted model requires authentication: set {_KEY_VARIABLE}, or define accounts in --config"
            )
    if path and not config.accounts:  # an empty file must not make the server accept every key
        raise ThinkbindError(f"{path}: there is no account; add an [accounts.NAME] table")
    return config

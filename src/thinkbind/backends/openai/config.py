"""The schema of a `[models.NAME]` table in the server's config file."""

import os
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from thinkbind.errors import ThinkbindError
from thinkbind.protocol.body import Json
from thinkbind.urls import parse_base_url

KEY_VARIABLE = "THINKBIND_BACKEND_KEY"

# What produces the opening `<think>` tag, if the model server leaves reasoning in the reply text.
ThinkTagSource: TypeAlias = Literal["unknown", "template", "model"]


class ModelConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    """The settings of one self-hosted model. Field names are the TOML keys, which docs/backend.md describes."""

    url: str = ""
    name: str = ""  # the model's name on the model server
    key_variable: str = ""
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 300

    aliases: tuple[str, ...] = ()
    succeeds: tuple[str, ...] = ()
    account_bound: bool = False
    show: Literal["nothing", "summary", "full"] = "nothing"

    think_tag: ThinkTagSource = "unknown"
    replay: Literal["fields", "reasoning_content", "reasoning", "tags"] = "fields"
    system_role: bool = False  # whether the template takes a system message in mid-conversation
    narrow_tools: bool = True  # for a server that may ignore `none` or a named tool in `tool_choice`
    special_text: tuple[Annotated[str, Meta(min_length=2)], ...] = ()
    images: bool = True
    context_window: Annotated[int, Meta(gt=0)] = 32_768
    extra: Json = {}
    thinking_off: Json = field(default_factory=lambda: {"chat_template_kwargs": {"enable_thinking": False}})

    def resolve_defaults(self, name: str, default_url: str | None, location: str) -> "ModelConfig":
        """Return a validated copy with `url`, `name` and `key_variable` filled in.

        The key in `KEY_VARIABLE` is used only with `default_url`. Raises `ThinkbindError`, prefixed with `location`.
        """
        url = self.url or default_url
        key_variable = self.key_variable
        if not url:
            raise ThinkbindError(f"{location}: set `url` for the model, or pass --backend URL")
        url = parse_base_url(url, location, "http://127.0.0.1:8080/v1").geturl()
        if not (key_variable or self.url) and os.environ.get(KEY_VARIABLE):
            key_variable = KEY_VARIABLE
        config = replace(self, url=url, name=self.name or name, key_variable=key_variable)
        if key_variable and not (config.key and config.key.isascii() and config.key.isprintable()):
            raise ThinkbindError(
                f"{location}: the environment variable for the model server's key must hold one line of ASCII"
            )
        if not all(
            isinstance(fields.get("chat_template_kwargs", {}), dict) for fields in (self.extra, self.thinking_off)
        ):
            raise ThinkbindError(f"{location}: `chat_template_kwargs` must be a table")
        return config

    @property
    def key(self) -> str:
        """The model server's API key, read from the environment variable `key_variable`."""
        return os.environ.get(self.key_variable, "").strip()

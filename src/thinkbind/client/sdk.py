"""Checks the installed Anthropic SDK and its clients. thinkbind installs beside any version of the SDK."""

import inspect
import re
from typing import Literal

from thinkbind.errors import ThinkbindError

MIN_SDK_VERSION = (2, 0, 0)


class UnsupportedSdkError(ThinkbindError, ImportError):
    """The Anthropic SDK is missing, or too old for `Guard` and `Conversation`."""


def check_sdk_version() -> None:
    """Raise `UnsupportedSdkError` unless `anthropic` can be imported and is `MIN_SDK_VERSION` or later."""
    try:
        import anthropic
    except ImportError as error:
        raise _build_sdk_error(f"it cannot be imported ({error})") from error
    installed = getattr(anthropic, "__version__", "of an unknown version")
    if tuple(map(int, re.findall(r"\d+", installed)[:3])) < MIN_SDK_VERSION:
        raise _build_sdk_error(f"anthropic {installed} is installed")


def get_client_kind(client: object) -> Literal["sync", "async"] | None:
    """Return the kind of an SDK client for any platform, or None if `client` is not one.

    The clients have no public base class, so this checks the package of their classes and their `post` method.
    """
    is_from_sdk = any(base.__module__.partition(".")[0] == "anthropic" for base in type(client).__mro__)
    if not (is_from_sdk and hasattr(client, "beta") and (post := getattr(client, "post", None))):
        return None
    return "async" if inspect.iscoroutinefunction(inspect.unwrap(post)) else "sync"


def _build_sdk_error(problem: str) -> UnsupportedSdkError:
    required = ".".join(map(str, MIN_SDK_VERSION))
    return UnsupportedSdkError(
        f"Guard and Conversation need anthropic {required} or later, but {problem}; "
        f'run: pip install --upgrade "anthropic>={required}"'
    )

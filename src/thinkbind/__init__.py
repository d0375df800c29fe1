"""thinkbind finds the edit that breaks an agent's preserved thinking."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkbind.errors import ThinkbindError

if TYPE_CHECKING:
    from thinkbind.analysis.report import Report
    from thinkbind.checker.api import check
    from thinkbind.client.conversation import AsyncConversation, Conversation
    from thinkbind.client.guard import BrokenThinkingError, Guard
    from thinkbind.journal.usage import Usage
    from thinkbind.rewrite.recovery import Dropped

__all__ = [
    "AsyncConversation",
    "BrokenThinkingError",
    "Conversation",
    "Dropped",
    "Guard",
    "Report",
    "ThinkbindError",
    "Usage",
    "check",
]

# Imported on first use: the SDK and the analysis are slow to load, and `--help` and the pytest plugin need neither.
_LAZY_MODULES = {
    "AsyncConversation": "client.conversation",
    "Conversation": "client.conversation",
    "BrokenThinkingError": "client.guard",
    "Guard": "client.guard",
    "Dropped": "rewrite.recovery",
    "Usage": "journal.usage",
    "Report": "analysis.report",
    "check": "checker.api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"thinkbind.{_LAZY_MODULES[name]}"), name)

"""`IncomingRequest`: the `Flow` of a request that the server handles."""

from typing import NamedTuple

from thinkbind.binding.models import Model
from thinkbind.binding.state import Account
from thinkbind.flow import Flow


class Substitute(NamedTuple):
    """The model that answers in place of the requested one."""

    model: Model  # it also accepts the parameters that the requested model accepts
    ignored_thinking_types: frozenset[str]  # the values of `thinking.type` that only the requested model has


class IncomingRequest(Flow, kw_only=True, eq=False):
    """An authenticated request. The server sets `request`, with its thread expanded, once the body is parsed."""

    account: Account
    shape: str | None = None  # the value of the `thinkbind-shape` header
    substitute: Substitute | None = None
    thread_fingerprint: dict[str, str] | None = None  # the stored fingerprint of the thread that it continues

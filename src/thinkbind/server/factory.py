"""Builds a server from its options."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from thinkbind.backends.base import Backend
from thinkbind.binding.models import Rules
from thinkbind.binding.parser import RequestParser, TextStore
from thinkbind.flow import Interceptor
from thinkbind.sealing import KeyRing, Sealer
from thinkbind.server.accounts import Accounts
from thinkbind.server.app import ServerApp
from thinkbind.server.bodies import DEFAULT_MAX_BUFFERED_BYTES, BufferBudget
from thinkbind.server.messages.generation import MessagesService
from thinkbind.server.messages.prompt_cache import InMemoryPrefixStore, PrefixStore
from thinkbind.server.messages.sources import SourceResolver
from thinkbind.server.messages.validation import RequestValidator
from thinkbind.server.offloading import OffloadingValidator
from thinkbind.storage import DEFAULT_CAPACITY, Storage


class ServerOptions(Struct, kw_only=True):
    """The settings of a server, apart from its rules, backend and accounts."""

    home: Path | None = None  # the directory of the key ring and the default database; None means `THINKBIND_HOME`
    database: str | None = None
    capacity_bytes: int = DEFAULT_CAPACITY  # the storage limit in bytes
    max_buffered_bytes: int = DEFAULT_MAX_BUFFERED_BYTES  # of concurrent request bodies; see `BufferBudget`
    fetch_hosts: tuple[str, ...] = ()  # private hosts that URL sources may use
    keep_going: bool = False  # serve requests that would be rejected for a prefix mismatch
    is_multiprocess: bool = False  # several processes serve the same clients, so keep the prompt cache in the database
    resume_batches: bool = False  # process stored unfinished batches at startup


def build_app(
    rules: Rules,
    backend: Backend,
    options: ServerOptions,
    accounts: Accounts | None = None,
    interceptors: Sequence[Interceptor] = (),
    text_store: TextStore | None = None,
) -> ServerApp:
    """Return a server application that enforces `rules` and generates replies with `backend`."""
    ring = KeyRing(options.home and options.home / "keys.json")
    # Separate databases, so that the simulator and a real model never process each other's pending batches.
    default_database = ring.path.with_name("backend.db" if backend.is_remote else "thinkbind.db")
    storage = Storage(options.database or default_database, options.capacity_bytes)

    def create_validator(ring: KeyRing, constructor: Callable[..., RequestValidator]) -> RequestValidator:
        sealer = Sealer(ring, "backend" if backend.is_remote else "simulator")
        parser = RequestParser(serving=True, text_store=text_store)
        sources = SourceResolver(storage, options.fetch_hosts)
        return constructor(rules, sealer, storage, sources, parser, options.keep_going)

    offloading_constructor = partial(
        OffloadingValidator, create_validator=lambda: create_validator(KeyRing(ring.path), RequestValidator)
    )
    # A text store cannot be shared between threads.
    validator = create_validator(ring, offloading_constructor if text_store is None else RequestValidator)
    prefix_store: PrefixStore = storage if options.is_multiprocess else InMemoryPrefixStore()
    service = MessagesService(validator, backend, prefix_store, interceptors)
    return ServerApp(service, accounts or Accounts(), BufferBudget(options.max_buffered_bytes), options.resume_batches)

"""Assembles `thinkbind proxy`, and runs it until SIGINT or SIGTERM."""

import logging
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from socket import socket
from typing import TYPE_CHECKING

from thinkbind.binding.models import Rules
from thinkbind.captures.writer import CaptureWriter
from thinkbind.flow import Interceptor
from thinkbind.proxy.dashboard import create_dashboard
from thinkbind.proxy.forwarding import Proxy
from thinkbind.proxy.logs import JsonLogHandler
from thinkbind.proxy.monitor import Monitor
from thinkbind.proxy.owner_labels import OwnerLabels
from thinkbind.proxy.upstream import Upstream
from thinkbind.proxy.worker import AnalysisWorker
from thinkbind.repair.interceptor import RepairInterceptor
from thinkbind.repair.options import RepairOptions
from thinkbind.server import hosting

if TYPE_CHECKING:  # it imports SQLAlchemy, which only repair needs
    from thinkbind.repair.database_store import DatabaseStore

_GIL_SWITCH_INTERVAL_SECONDS = 0.001  # the longest that the analysis can keep the event loop waiting for the GIL
_OPEN_FILE_LIMIT = 65_536


@dataclass
class ProxySettings:
    """The options of `thinkbind proxy`. Two thirds of `max_memory_bytes` are for the ledger, the rest for bodies."""

    rules: Rules
    max_memory_bytes: int
    writer: CaptureWriter | None = None
    owner_labels: OwnerLabels | None = None
    repair_options: RepairOptions | None = None
    repair_store: "DatabaseStore | None" = None


def run_proxy(upstream: Upstream, listener: socket, monitoring_listener: socket, settings: ProxySettings) -> None:
    """Serve the proxy and its dashboard."""
    upstream.check_no_loop(listener, monitoring_listener)
    log_handler = JsonLogHandler()
    monitor = Monitor(settings.rules, settings.max_memory_bytes * 2 // 3, has_owners=bool(settings.owner_labels))
    worker = AnalysisWorker(monitor, settings.max_memory_bytes // 3, settings.writer, settings.owner_labels)
    monitor.metrics.add_reading("backlog_bytes", "Bytes buffered for the analysis.", lambda: worker.buffered_bytes)
    monitor.metrics.add_reading(
        "dropped_log_lines_total", "Log lines dropped because the queue was full.", lambda: log_handler.dropped_count
    )
    allowed_hosts = None
    if hosting.is_loopback(monitoring_listener):
        allowed_hosts = ["localhost", "127.0.0.1", "[::1]", monitoring_listener.getsockname()[0]]

    logging.getLogger().addHandler(log_handler)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the `finally` clause writes the queued log
    _raise_open_file_limit()
    try:
        inline_interceptors = _create_inline_interceptors(settings, monitor)
        with hosting.serve_in_background(create_dashboard(monitor, worker, allowed_hosts), monitoring_listener) as url:
            sys.stdout.write(f"listening on {hosting.get_listener_url(listener)}\nmonitoring on {url}\n")
            sys.stdout.flush()
            hosting.serve_forever(lambda: Proxy(upstream, worker, inline_interceptors), listener)
    finally:
        log_handler.stop_listener()


def _create_inline_interceptors(settings: ProxySettings, monitor: Monitor) -> list[Interceptor]:
    """Return the repair interceptor, connected to its database and to `monitor`, or nothing if repair is off."""
    if not (settings.repair_options and (store := settings.repair_store)):
        return []
    store.connect()
    repair = RepairInterceptor(settings.rules, settings.repair_options._replace(skips_accepted_edits=True), store)
    monitor.analyzer.ignore_repair_insertions(repair.omitted_insertions)
    monitor.metrics.add_repair_readings(repair.summary, lambda: store.error_count)
    return [repair]


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files. Each stream needs two, and the usual default is 1,024."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        requested = _OPEN_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _OPEN_FILE_LIMIT)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, requested), hard_limit))

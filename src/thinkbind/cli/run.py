"""The `thinkbind run` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import IntRange, option

from thinkbind.cli import options
from thinkbind.cli.interception_options import intercept_options
from thinkbind.cli.output import check_writable, write_report
from thinkbind.cli.repair_options import repair_options
from thinkbind.cli.report_options import baseline_option
from thinkbind.errors import ThinkbindError
from thinkbind.repair.options import RepairOptions
from thinkbind.reports import ReportFormat

if TYPE_CHECKING:
    from thinkbind.analysis.baseline import Baseline


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...", shell_complete=options.PATH.shell_complete)
@option("--upstream", metavar="URL", help="Use this API, with your own key, instead of the simulator.")
@options.simulator
@options.model
@options.keep_going
@option(
    "--max-requests",
    default=1000,
    type=IntRange(1),
    metavar="N",
    help="Stop the command if it sends more than N requests.",
)
@option("--timeout", type=options.SecondsRange(0), metavar="SECONDS", help="Stop the command after this many seconds.")
@option("--require", multiple=True, metavar="NAME", help="Exit 3 unless this coverage item or beta was seen.")
@options.agent_environment
@intercept_options
@options.verbose
@baseline_option
@options.record
@options.report
@options.fetch_host
@options.rules
@repair_options
def run_and_report(
    command: tuple[str, ...],
    upstream: str | None,
    model: str | None,
    keep_going: bool,
    max_requests: int,
    timeout: float | None,
    require: tuple[str, ...],
    port: int,
    fresh_home: bool,
    intercept_hosts: tuple[str, ...],
    no_intercept: bool,
    verbose: bool,
    baseline: "Baseline | None",
    repair: RepairOptions | None,
    record: Path | None,
    report_format: ReportFormat,
    output: Path | None,
    no_content: bool,
    allow: tuple[str, ...],
    fetch_hosts: tuple[str, ...],
    rules: str,
    **simulator_arguments: Any,
) -> None:
    """Run an agent against the simulator, and report any edit."""
    from thinkbind.analysis.baseline import apply_baseline
    from thinkbind.backends.simulator import Simulator
    from thinkbind.binding.models import load_rules
    from thinkbind.runner.request_log import RequestLog
    from thinkbind.runner.run import RunOptions, run_agent
    from thinkbind.runner.session import BaseSession
    from thinkbind.runner.simulator_session import SimulatorSession
    from thinkbind.server.factory import ServerOptions
    from thinkbind.server.messages.substitution import ModelSubstitution

    if not command:
        raise ThinkbindError("give the command to run, as in: thinkbind run -- python agent.py")
    run_options = RunOptions(
        port=port,
        fresh_home=fresh_home,
        intercept=not no_intercept,
        intercept_hosts=intercept_hosts,
        upstream_url=upstream,
        timeout=timeout,
        allowed=options.parse_cause_names(allow),
        required=tuple(map(options.parse_coverage_item, require)),
        redirects_stdout=report_format is not ReportFormat.text and output is None,
    )
    check_writable(output, [simulator_arguments["script"], record])
    check_writable(record, [simulator_arguments["script"]])
    loaded_rules = load_rules(rules)
    session: BaseSession
    if upstream is None:
        simulator_options = options.build_simulator_options(**simulator_arguments)
        simulator_options.requires_allowlist = True
        simulator = Simulator(simulator_options)
        server_options = ServerOptions(fetch_hosts=fetch_hosts, keep_going=keep_going)
        substitution = None if model is None else ModelSubstitution(loaded_rules, model)
        session = SimulatorSession(
            loaded_rules, simulator, server_options, record, not no_content, max_requests, substitution, repair
        )
    elif flag := options.find_explicit_option(*simulator_arguments, "model", "keep_going", "fetch_hosts"):
        raise ThinkbindError(
            f"{flag} configures the simulator; with --upstream the real model chooses the replies and the tool calls"
        )
    elif intercept_hosts:
        raise ThinkbindError("--intercept cannot be combined with --upstream, which intercepts only its own host")
    else:
        from thinkbind.proxy.upstream import Upstream
        from thinkbind.runner.proxy_session import ProxySession

        upstream_client = Upstream(upstream, _find_upstream_proxy(upstream))
        session = ProxySession(loaded_rules, upstream_client, record, not no_content, max_requests, repair)
    if verbose:
        session.exchange_listeners.append(RequestLog().print_exchange)
    report = apply_baseline(run_agent(command, session, run_options), baseline)
    write_report(report, report_format, output, session.list_conversations())
    sys.exit(report.exit_status)


def _find_upstream_proxy(upstream: str) -> str | None:
    """Return the user's HTTP proxy for the URL `upstream`, or None. `Upstream` cannot use a SOCKS proxy."""
    from thinkbind.runner.interception.user_proxy import UserProxy, is_socks_url
    from thinkbind.urls import get_address, parse_base_url, parse_proxy_url

    url = parse_base_url(upstream, "--upstream", "https://api.anthropic.com")
    proxy_url = UserProxy().select_url(url.scheme, *get_address(url))
    if proxy_url is None or is_socks_url(proxy_url):
        return None
    return parse_proxy_url(proxy_url, f"{url.scheme.upper()}_PROXY").geturl()

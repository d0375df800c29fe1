"""`AgentDriver`: starts the agent's processes in a workspace, feeds them prompts, and stops those that hang."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import IO

from msgspec import Struct

from thinkbind.runner.clock import Clock
from thinkbind.runner.scenarios.base import Scenario
from thinkbind.runner.session import BaseSession
from thinkbind.runner.terminal import END_OF_INPUT, Terminal
from thinkbind.runner.workspace import Workspace, WorkspaceProcess

PROMPT_VARIABLE = "THINKBIND_PROMPT"
_POLL_SECONDS = 0.05
_STARTUP_TIMEOUT_FACTOR = 3  # importing a framework on a busy machine takes longer than a tool call
_EXIT_TIMEOUT_FACTOR = 0.25  # for a command that has answered every prompt
_QUIET_SECONDS = 0.1  # after a turn, before a terminal gets the next prompt
_RESEND_SECONDS = 2  # before a terminal gets a prompt that the agent has discarded, or needs within a turn
_COMPLETE_REASON = "the scenario is complete"


class DriverOptions(Struct, frozen=True, kw_only=True):
    """The commands that run the agent, and the limits on them."""

    command: Sequence[str]
    resume_command: str | None = None  # for a shell
    timeout: float | None = None  # in seconds, for a whole scenario
    idle_timeout: float = 30  # in seconds, between two requests
    uses_terminal: bool = False  # send one prompt at a time to a pseudo-terminal


class AgentDriver:
    """Implements `scenarios.base.Agent` for one scenario. The agent's output is appended to `output`."""

    def __init__(
        self,
        options: DriverOptions,
        scenario: Scenario,
        session: BaseSession,
        workspace: Workspace,
        variables: Mapping[str, str],
        clock: Clock | None,
        output: IO[bytes],
        cancellation: threading.Event,
    ) -> None:
        self.failure: str | None = None
        self.has_exited = False  # the last process ended by itself
        self.has_avoided_tool = False
        self.stop_reason: str | None = None  # the limit that ended the whole scenario
        self._options = options
        self._scenario = scenario
        self._session = session
        self._workspace = workspace
        self._variables = variables
        self._clock = clock
        self._output = output
        self._cancellation = cancellation
        self._start_time = time.monotonic()
        self._input_time = 0.0  # of the last input to a terminal
        self._sent_prompt_number = 0
        self._final_turn_count: int | None = None  # when the scenario became complete

    def stop_if_complete(self) -> None:
        """End the session once a turn has begun after the scenario became complete. Call it after each exchange."""
        if self._scenario.is_complete:
            turn_count = self._scenario.turns.turn_count
            self._final_turn_count = self._final_turn_count or turn_count
            if turn_count > self._final_turn_count:
                self._session.stop_reason = self._session.stop_reason or _COMPLETE_REASON

    def run_turns(self, count: int) -> None:
        """Start the command with `count` prompts, or with `--resume`, run one process for each prompt."""
        self.has_avoided_tool = False
        if not self._options.resume_command:
            self._run_process(self._options.command, count)
            return
        request_count = self._session.request_count
        self._run_process(self._options.command, 1)
        for _ in range(count - 1):
            if self._scenario.is_complete or self.has_avoided_tool or self._session.request_count == request_count:
                return
            request_count = self._session.request_count
            self.resume()

    def resume(self) -> None:
        """Run one turn through the `--resume` command."""
        assert self._options.resume_command
        shell = (os.environ.get("COMSPEC", "cmd.exe"), "/c") if os.name == "nt" else ("/bin/sh", "-c")
        self._run_process((*shell, self._options.resume_command), 1)

    def advance_clock(self, seconds: int) -> None:
        """Move the agent's wall clock forward, if libfaketime is installed."""
        if self._clock:
            self._clock.advance(seconds)

    def append_to_file(self, name: str, text: str) -> bool:
        """Append `text` to the file `name` in the sandbox. Return False if there is no sandbox."""
        return self._workspace.append_to_file(name, text)

    def _run_process(self, command: Sequence[str], prompt_count: int) -> None:
        """Run `command` until it exits or is stopped, and set `failure`."""
        if self._find_stop_reason():
            return
        prompts = self._scenario.prompts.issue_prompts(prompt_count)
        request_count = self._session.request_count
        status = self._execute_command(command, prompts)
        self.has_exited = status is not None
        tools = self._scenario.tools
        open_calls = tools.open_calls
        if self.stop_reason == _COMPLETE_REASON:
            self.failure = None
        elif self.stop_reason:
            self.failure = f"the command was stopped: {self.stop_reason}"
        elif status == 0 or self._has_answered_all_prompts():  # many agents fail or wait at the end of their input
            self.failure = None
            self.has_avoided_tool |= tools.record_turn_end()
        else:
            self.has_avoided_tool |= tools.record_failure(is_hang=status is None)
            self.failure = self._describe_failure(status, self._session.request_count > request_count, bool(open_calls))

    def _execute_command(self, command: Sequence[str], prompts: list[str]) -> int | None:
        """Run `command` with `prompts` as its input. Return its exit status, or None if it had to be stopped."""
        variables = {**self._variables, PROMPT_VARIABLE: prompts[0]}
        with ExitStack() as stack:
            if self._options.uses_terminal:
                terminal = stack.enter_context(closing(Terminal(self._output.fileno())))
                process = self._workspace.start(command, variables, terminal.descriptor, terminal.descriptor)
                stack.callback(process.stop)
                return self._wait_for_exit(process, lambda idle_since: self._send_prompt(terminal, prompts, idle_since))
            stdin = stack.enter_context(tempfile.TemporaryFile())
            stdin.write("".join(f"{prompt}\n" for prompt in prompts).encode())
            stdin.seek(0)
            process = self._workspace.start(command, variables, stdin.fileno(), self._output.fileno())
            stack.callback(process.stop)
            return self._wait_for_exit(process, lambda idle_since: None)

    def _send_prompt(self, terminal: Terminal, prompts: list[str], idle_since: float) -> None:
        """Send the first of `prompts` that no request has held, or else the end of input, if the agent is waiting."""
        turns = self._scenario.turns
        first_number = self._scenario.prompts.issued_count - len(prompts) + 1
        now = time.monotonic()
        is_quiet = now - max(idle_since, terminal.last_output_time) > _QUIET_SECONDS
        is_overdue = now - max(idle_since, self._input_time) > _RESEND_SECONDS
        # A prompt that only a request without tools held begins no turn. Resending it would never end.
        number = max(first_number, (turns.received_prompt_number if is_overdue else turns.prompt_number) + 1)
        is_due = number > self._sent_prompt_number and is_quiet and not turns.is_turn_open
        if (is_due or is_overdue) and not terminal.has_unread_input():
            index = number - first_number
            terminal.send_text(f"{prompts[index]}\r" if index < len(prompts) else END_OF_INPUT)
            self._sent_prompt_number = number
            self._input_time = now

    def _wait_for_exit(self, process: WorkspaceProcess, send_input: Callable[[float], None]) -> int | None:
        """Return the exit status of `process`, or None if it must be stopped.

        `send_input` is called at intervals, with the monotonic time of the last request.
        """
        request_count = self._session.request_count
        idle_since = time.monotonic()
        timeout = self._options.idle_timeout * _STARTUP_TIMEOUT_FACTOR
        while (status := process.wait(_POLL_SECONDS)) is None and not self._find_stop_reason():
            if self._session.request_count != request_count:
                request_count = self._session.request_count
                idle_since = time.monotonic()
                # A first request without tools may only ask for a title, before the turn itself starts.
                is_done = self._has_answered_all_prompts() and (
                    self._scenario.turns.has_seen_tools or request_count > 1
                )
                timeout = self._options.idle_timeout * (_EXIT_TIMEOUT_FACTOR if is_done else 1)
            elif time.monotonic() - idle_since > timeout:
                return None
            send_input(idle_since)
        self._find_stop_reason()  # the command may have exited by itself just after it reached a limit
        return status

    def _has_answered_all_prompts(self) -> bool:
        turns = self._scenario.turns
        return turns.prompt_number == self._scenario.prompts.issued_count and not turns.is_turn_open

    def _find_stop_reason(self) -> str | None:
        timeout = self._options.timeout
        if self._cancellation.is_set():
            self.stop_reason = "the probe was interrupted"
        elif self._session.stop_reason:
            self.stop_reason = self._session.stop_reason
        elif timeout is not None and time.monotonic() - self._start_time > timeout:
            self.stop_reason = f"it ran past --timeout {timeout:g}"
        return self.stop_reason

    def _describe_failure(self, status: int | None, has_sent_request: bool, has_open_calls: bool) -> str:
        if status is not None:
            moment = f"after request {self._session.request_count}" if has_sent_request else "before it sent a request"
            return f"the command failed with status {status} {moment}"
        seconds = self._options.idle_timeout * (1 if has_sent_request else _STARTUP_TIMEOUT_FACTOR)
        moment = " after a tool call" if has_open_calls else ""
        return f"the command was stopped: it sent no request for {seconds:g} seconds{moment} (--idle-timeout)"

"""The command of `thinkbind run`: its terminal, signals, input and environment, and the cleanup after it."""

import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
import termios
from contextlib import suppress

import psutil
import pytest
from support import THINKBIND, build_clean_environment

# Makes its standard input the controlling terminal, then execs the command.
ATTACH_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)
FULL_SCREEN_AGENT = """
import os, signal, termios, time
settings = termios.tcgetattr(0)
settings[3] &= ~termios.ECHO
termios.tcsetattr(0, termios.TCSANOW, settings)
presses = []
signal.signal(signal.SIGINT, lambda *_: (presses.append(1), os.write(1, b"pressed")))
os.write(1, b"ready" if os.isatty(1) else b"ready without a terminal")
while not presses:  # input() would delay a signal that arrives just before it blocks
    time.sleep(0.1)
time.sleep(0.1)  # time for a second SIGINT, if thinkbind forwards one
print("typed", input(), "after", len(presses))
"""


def read_until(descriptor, marker):
    output = b""
    while marker not in output:
        output += os.read(descriptor, 4096)
    return output


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    master, terminal = pty.openpty()
    command = [
        sys.executable,
        "-c",
        ATTACH_TERMINAL,
        *THINKBIND,
        "run",
        "--timeout",
        "60",
        "--",
        sys.executable,
        "-c",
        FULL_SCREEN_AGENT,
    ]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, env=build_clean_environment(tmp_path), start_new_session=True, **streams) as process:
        os.close(terminal)
        assert read_until(master, b"ready").endswith(b"ready")
        os.write(master, b"\x03")
        read_until(master, b"pressed")
        os.write(master, b"hello\n")
        assert b"typed hello after 1" in read_until(master, b"no request arrived")
        assert termios.tcgetattr(master)[3] & termios.ECHO
        assert process.wait() == 3
    os.close(master)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_command(tmp_path, number):
    command = [*THINKBIND, "run", "--", "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(
        command,
        env=build_clean_environment(tmp_path),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a shell ignores SIGINT in its background jobs
    ) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert b"no request arrived" in process.stdout.read()
        assert process.wait() == 128 + number


def test_standard_input_passes_through(cli):
    assert cli("run", "--", "cat", input="piped text\n").stdout.startswith("piped text\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")
def test_a_timeout_leaves_no_process_and_no_port(cli):
    script = "echo $THINKBIND_URL $$; (setsid sleep 60 & echo $!); (env -i setsid sleep 60 & echo $!); sleep 60"
    result = cli("run", "--timeout", 1, "--", "sh", "-c", script)
    url, *pids = result.stdout.split()[:4]
    assert (result.returncode, "--timeout 1" in result.stdout) == (3, True)
    assert not any(is_running(int(pid)) for pid in pids)
    socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).close()


def test_child_of_the_calling_shell_is_not_terminated(tmp_path):
    script = f"exec > >(cat); exec {shlex.join(THINKBIND)} run -- true"
    result = subprocess.run(
        ["bash", "-c", script], env=build_clean_environment(tmp_path), capture_output=True, text=True
    )
    assert "no request arrived" in result.stdout


def parse_variables(result):
    return dict(line.split("=", 1) for line in result.stdout.splitlines() if "=" in line)


def test_real_credentials_are_hidden_from_the_command(cli, tmp_path):
    names = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")
    secrets = dict.fromkeys(names, "the-secret") | {"ANTHROPIC_CUSTOM_HEADERS": "X-Team: a\nX-Api-Key: the-secret"}
    result = cli("run", "--fresh-home", "--", "env", env=secrets)
    variables = parse_variables(result)
    assert "the-secret" not in result.stdout
    assert variables["ANTHROPIC_BASE_URL"] == variables["ANTHROPIC_API_BASE"] == variables["THINKBIND_URL"]
    assert variables["ANTHROPIC_CUSTOM_HEADERS"] == "X-Team: a"
    assert variables["HOME"] != str(tmp_path)
    assert not os.access(variables["HOME"], os.F_OK)


def test_aws_identity_in_the_home_directory_is_not_overridden(cli, tmp_path):
    (tmp_path / ".aws").mkdir()
    assert not {"AWS_ACCESS_KEY_ID", "AWS_REGION"} & set(parse_variables(cli("run", "--", "env")))


def test_interrupt_outside_a_command_exits_130(tmp_path):
    capture = tmp_path / "capture.jsonl"
    os.mkfifo(capture)
    with subprocess.Popen(
        [*THINKBIND, "check", capture],
        env=build_clean_environment(tmp_path),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        with capture.open("w"):  # blocks until `check` has opened the capture
            process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)

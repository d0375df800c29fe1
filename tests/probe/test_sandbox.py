"""Tests the sandbox and the host workspace with real processes.

Each test runs a driver program in a network namespace that has only loopback. As root, it also runs as `nobody`.
THINKBIND_TEST_BWRAP_PATH lists the directories of further bubblewrap versions to test.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest
from services import find_program, wait_until

from thinkbind.runner.sandbox import find_sandbox_problem
from thinkbind.runner.workspace import SUPERVISOR_IMPORT_PATHS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux namespaces")

NOBODY_ID = 65534
BUBBLEWRAP_DIRECTORIES = ["", *filter(None, os.environ.get("THINKBIND_TEST_BWRAP_PATH", "").split(os.pathsep))]
WORKSPACE_EXPRESSIONS = pytest.mark.parametrize("workspace", ["open_sandbox({})", "open_host_workspace()"])
ENABLE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execvp(sys.argv[1], sys.argv[1:])
"""
DRIVER_PRELUDE = """
import os, select, signal, socket, subprocess, sys, tempfile, threading, time
from pathlib import Path
from thinkbind.errors import ThinkbindError
from thinkbind.runner.sandbox import find_sandbox_problem, open_sandbox
from thinkbind.runner.workspace import open_host_workspace

root = Path.cwd().parent
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN

def run_shell(workspace, script, *arguments, expected_status=0, environment=os.environ):
    with open(os.devnull) as stdin, tempfile.TemporaryFile("w+") as output:
        command = ["sh", "-c", script, "sh", *map(str, arguments)]
        status = workspace.start(command, environment, stdin.fileno(), output.fileno()).wait(30)
        output.seek(0)
        text = output.read().strip()
    assert status == expected_status, (status, text)
    return text

def run_python(workspace, program, *arguments, **options):
    return run_shell(workspace, 'exec "$@"', sys.executable, "-c", program, *arguments, **options)
"""
# A daemon that leaves its session and clears its environment. Its last argument identifies it.
DAEMON_SCRIPT = """(env -i setsid sh -c 'sleep 600; :' "$PWD/daemon" &)"""


class Driver:
    """Runs programs that open workspaces, as `user_id`, in `root`/project."""

    def __init__(self, root, user_id, bubblewrap_directory):
        self.root = root
        self.user_id = user_id
        self._search_path = os.pathsep.join(filter(None, [bubblewrap_directory, os.environ["PATH"], os.defpath]))
        for name in ("project/AGENTS.md", "home/notes.txt", "outside/data.txt", "tmp/.keep"):
            (root / name).parent.mkdir()
            (root / name).write_text("original\n")
        for path in (root, *root.rglob("*")):
            os.chown(path, user_id, -1 if user_id == os.geteuid() else user_id)

    def start_program(self, program, setup_script=":"):
        """Start `program`. `setup_script` runs before it, in a private mount namespace."""
        command = [sys.executable, "-c", DRIVER_PRELUDE + textwrap.dedent(program)]
        if self.user_id != os.geteuid():  # the interpreter of the tests may be in root's home directory
            command[0] = shutil.which("python3", path=os.defpath) or find_program("python3")
            command = ["setpriv", f"--reuid={self.user_id}", f"--regid={self.user_id}", "--clear-groups", *command]
        elif self.user_id != 0:
            command = ["unshare", f"--map-user={self.user_id}", f"--map-group={os.getegid()}", *command]
        namespace = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        setup = ["sh", "-ec", f'{setup_script}\nexec "$@"', "sh", sys.executable, "-c", ENABLE_LOOPBACK]
        environment = {
            "PATH": self._search_path,
            "HOME": str(self.root / "home"),
            "TMPDIR": str(self.root / "tmp"),
            "PYTHONPATH": os.pathsep.join(SUPERVISOR_IMPORT_PATHS),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        return subprocess.Popen(
            [*namespace, *setup, *command],
            cwd=self.root / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_program(self, program, setup_script=":"):
        """Run `program`, and assert that it succeeds and leaves no process or temporary file."""
        with self.start_program(program, setup_script) as process:
            try:
                output = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        assert process.returncode == 0, output
        assert not self.list_processes()
        assert not self.list_temporary_files()

    def list_processes(self):
        """Return the command lines of the processes that run in `root`. Other sandboxes may mention it too."""
        processes = (process.info for process in psutil.process_iter(["cmdline", "cwd"]))
        return [" ".join(info["cmdline"] or []) for info in processes if (info["cwd"] or "").startswith(str(self.root))]

    def list_temporary_files(self):
        return list(self.root.glob("tmp/[!.]*"))


@pytest.fixture(params=BUBBLEWRAP_DIRECTORIES, ids=lambda directory: directory or "bwrap")
def bubblewrap_directory(request):
    find_program("bwrap")
    return request.param


@pytest.fixture(params=["current-user", "nobody"])
def driver(request, bubblewrap_directory):
    if request.param == "nobody" and os.geteuid() != 0:
        pytest.skip("only root can switch to another user")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield Driver(Path(directory), NOBODY_ID if request.param == "nobody" else os.geteuid(), bubblewrap_directory)


def test_writes_are_private_to_one_sandbox_and_shared_by_its_commands(driver):
    driver.run_program("""
        files = "AGENTS.md ~/notes.txt ../outside/data.txt"
        with open_sandbox({}) as first, open_sandbox({}) as second:
            run_shell(first, f"for file in {files}; do echo changed > $file; done; touch new $TMPDIR/new")
            assert first.append_to_file("AGENTS.md", "appended") and first.append_to_file("CLAUDE.md", "created")
            assert run_shell(first, "cat ~/notes.txt AGENTS.md CLAUDE.md") == "changed\\nchanged\\nappendedcreated"
            assert run_shell(second, f"cat {files}; ls -A $TMPDIR").split() == ["original"] * 3
            assert run_shell(first, "id -u; pwd").split() == [str(os.geteuid()), os.getcwd()]
        assert subprocess.getoutput(f"cat {files}; ls").split() == ["original"] * 3 + ["AGENTS.md"]
    """)


def test_other_directories_are_read_only_and_capabilities_are_dropped(driver):
    driver.run_program("""
        with open_sandbox({}) as sandbox:
            paths = ["/", "/usr", "/etc", "/sys"] + (["/proc/sys", "/dev/null"] if os.geteuid() == 0 else [])
            program = "import os, sys; print([p for p in sys.argv[1:] if not os.statvfs(p).f_flag & os.ST_RDONLY])"
            assert run_python(sandbox, program, *paths) == "[]"
            assert int(run_shell(sandbox, "grep CapEff /proc/self/status").split()[1], 16) <= 0b1011
            assert run_shell(sandbox, "find /dev -type b; echo ignored > /dev/null") == ""
    """)


def test_host_sockets_and_fifos_are_unreachable(driver):
    program = '''
        directories = [root / "project", root / "home", root / "outside", "/run", "/mnt", "/mnt/a b", "/mnt/c"]
        listeners = [socket.create_server(("127.0.0.1", 8123))]
        listeners.append(socket.create_server("\\0thinkbind-test", family=socket.AF_UNIX))
        for directory in directories:
            listeners.append(socket.create_server(f"{directory}/early.sock", family=socket.AF_UNIX))
            os.mkfifo(f"{directory}/fifo")
        fifos = [os.open(f"{directory}/fifo", os.O_RDWR) for directory in directories]
        with open_sandbox({}) as sandbox:
            for directory in directories:
                listeners.append(socket.create_server(f"{directory}/late.sock", family=socket.AF_UNIX))
            run_python(sandbox, """if True:
                import contextlib, os, socket, sys
                assert socket.socket().connect_ex(("127.0.0.1", 8123))
                paths = [f"{directory}/{name}.sock" for directory in sys.argv[1:] for name in ("early", "late")]
                for address in ["\\\\0thinkbind-test", *paths]:
                    assert socket.socket(socket.AF_UNIX).connect_ex(address), address
                for directory in sys.argv[1:]:
                    with contextlib.suppress(OSError):
                        os.write(os.open(f"{directory}/fifo", os.O_WRONLY | os.O_NONBLOCK), b"x")
                assert open("/mnt/a b/file").read() == "visible\\\\n"
                with socket.create_server("own.sock", family=socket.AF_UNIX):
                    socket.socket(socket.AF_UNIX).connect("own.sock")
            """, *directories)
        assert not select.select(listeners + fifos, [], [], 0)[0]
    '''
    setup_script = """
        mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /mnt; mkdir -m 777 '/mnt/a b' /mnt/c
        mount -t tmpfs tmpfs '/mnt/a b'; echo visible > '/mnt/a b/file'
    """
    driver.run_program(program, setup_script)


def test_host_processes_and_vm_sockets_are_unavailable(driver):
    driver.run_program("""
        with open_sandbox({}) as sandbox:
            assert "No such process" in run_shell(sandbox, f"kill -0 {os.getpid()}", expected_status=1)
            output = run_python(sandbox, "import socket; socket.socket(socket.AF_VSOCK)", expected_status=1)
            assert "Address family not supported" in output
    """)


def test_terminal_of_the_caller_is_not_the_controlling_terminal(driver):
    driver.run_program("""
        os.setsid()
        terminal = os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
        os.close(os.open("/dev/tty", os.O_RDWR))
        with open_sandbox({}) as sandbox:
            assert "No such device" in run_shell(sandbox, "cat /dev/tty", expected_status=1)
    """)


def test_forwarded_port_443_is_reached_by_host_name(driver):
    driver.run_program("""
        server = socket.create_server(("127.0.0.1", 0))
        def send_reply():
            with server.accept()[0] as connection:
                connection.sendall(connection.recv(9).upper())
        threading.Thread(target=send_reply, daemon=True).start()
        with open_sandbox({443: server.getsockname()[1]}, ["api.example.test"]) as sandbox:
            program = "import socket; c = socket.create_connection(('api.example.test', 443)); c.send(b'ping'); "
            assert run_python(sandbox, program + "print(c.makefile().read())") == "PING"
    """)


def test_requests_sent_before_exit_are_delivered_before_close(driver):
    driver.run_program("""
        server = socket.create_server(("127.0.0.1", 0))
        sizes = []
        def read_requests():
            while True:
                with server.accept()[0] as connection:
                    time.sleep(0.05)
                    sizes.append(len(connection.makefile("rb").read()))
        threading.Thread(target=read_requests, daemon=True).start()
        with open_sandbox({80: server.getsockname()[1]}) as sandbox:
            program = "import socket\\nfor _ in range(5): socket.create_connection(('127.0.0.1', 80))"
            run_python(sandbox, program + ".sendall(bytes(500_000))")
        assert sizes == [500_000] * 5
    """)


def test_shared_directory_and_clock_are_live(driver):
    find_program("faketime")
    driver.run_program("""
        from thinkbind.runner.clock import Clock
        shared = root / "outside"
        clock = Clock(shared)
        with open_sandbox({}, shared_directories=[shared]) as sandbox:
            for day_count in (0, 1, 2):
                output = run_shell(sandbox, "date +%s | tee ../outside/time", environment=clock.build_environment({}))
                assert abs(int(output) - time.time() - day_count * 86400) < 30
                assert (shared / "time").read_text().strip() == output
                clock.advance(86400)
    """)


def test_programs_in_home_temporary_and_runtime_directories_are_usable(driver):
    program = """
        directories = [root / "home/.nvm/bin", root / "outside/venv/bin", Path("/run/fnm/bin")]
        for index, directory in enumerate(directories):
            directory.mkdir(parents=True)
            (directory / f"tool{index}").write_text(f"#!/bin/sh\\necho {index}")
            (directory / f"tool{index}").chmod(0o755)
            os.environ["PATH"] += f":{directory}"
        with open_sandbox({}) as sandbox:
            assert run_shell(sandbox, "tool0; tool1; tool2").split() == ["0", "1", "2"]
    """
    driver.run_program(program, "mount -t tmpfs tmpfs /run")


def test_project_with_a_mount_point_is_writable_and_isolated(driver):
    program = """
        Path("node_modules/index.js").write_text("module\\n")
        with open_sandbox({}) as sandbox:
            script = "for file in AGENTS.md node_modules/index.js ~/notes.txt; do echo x >> $file; cat $file; done"
            assert run_shell(sandbox, script).split() == ["original", "x", "module", "x", "original", "x"]
        assert subprocess.getoutput("cat AGENTS.md node_modules/index.js").split() == ["original", "module"]
    """
    driver.run_program(program, "mkdir node_modules; mount -t tmpfs tmpfs node_modules")


def test_copy_above_the_size_limit_is_reported(driver):
    program = """
        subprocess.run(["truncate", "-s", "16M", *(f"data{index}" for index in range(17))], check=True)
        problem = find_sandbox_problem()
        assert os.getcwd() in problem and "exceed 256 MiB" in problem, problem
    """
    driver.run_program(program, "mkdir volume; mount -t tmpfs tmpfs volume")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can assign any group")
def test_project_file_of_another_group_is_writable(driver):
    program = """
        with open_sandbox({}) as sandbox:
            assert sandbox.append_to_file("AGENTS.md", "appended")
            assert run_shell(sandbox, "echo x > src/a; cat src/a AGENTS.md").split() == ["x", "original", "appended"]
        assert subprocess.getoutput("cat AGENTS.md src/a") == "original"
    """
    driver.run_program(program, f"mkdir src; touch src/a; chown -R {driver.user_id}:4321 .")


@WORKSPACE_EXPRESSIONS
def test_process_reports_its_status_and_stop_ends_only_its_descendants(driver, workspace):
    driver.run_program(f"""
        import psutil
        def count_daemons():
            return sum(f"{{os.getcwd()}}/daemon" in (p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"]))
        with {workspace} as workspace:
            run_shell(workspace, "exit 3", expected_status=3)
            run_shell(workspace, "kill -9 $$", expected_status=137)
            command = ["sh", "-c", {DAEMON_SCRIPT!r} + "; exec sleep 600"]
            first, second = (workspace.start(command, os.environ, 0, 1) for _ in range(2))
            while count_daemons() < 2:
                assert first.wait(0.05) is None
            first.stop()
            assert (first.wait(0), second.wait(0), count_daemons()) == (143, None, 1)
            try:
                workspace.start(["no-such-program"], {{"PATH": os.defpath}}, 0, 1)
                raise AssertionError("no error")
            except ThinkbindError as error:
                assert str(error) == "cannot run no-such-program: command not found"
    """)


def test_host_workspace_does_not_append(driver):
    driver.run_program("""
        with open_host_workspace() as workspace:
            assert workspace.append_to_file("AGENTS.md", "appended") is False
        assert Path("AGENTS.md").read_text() == "original\\n"
    """)


def test_sandboxes_outlive_the_threads_that_opened_them_and_leak_no_descriptor(driver):
    driver.run_program("""
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import ExitStack
        descriptors = os.listdir("/proc/self/fd")
        with ExitStack() as stack:
            with ThreadPoolExecutor(9) as pool:
                sandboxes = list(pool.map(stack.enter_context, [open_sandbox({443: 1}) for _ in range(9)]))
            assert [run_shell(sandbox, "echo x >> log; cat log") for sandbox in sandboxes] == ["x"] * 9
        assert os.listdir("/proc/self/fd") == descriptors
    """)


@WORKSPACE_EXPRESSIONS
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_leaves_no_process(driver, workspace, signal_name):
    program = f"""
        with {workspace} as workspace:
            workspace.start(["sh", "-c", {DAEMON_SCRIPT!r} + "; exec sleep 600"], os.environ, 0, 1).wait(60)
    """
    daemon_name = str(driver.root / "project/daemon")
    with driver.start_program(program) as process:
        wait_until(lambda: any(daemon_name in command_line for command_line in driver.list_processes()))
        process.send_signal(getattr(signal, signal_name))
    wait_until(lambda: not driver.list_processes(), timeout=10)
    assert signal_name == "SIGKILL" or not driver.list_temporary_files()


def test_no_problem_is_reported_when_the_sandbox_works(driver):
    driver.run_program("assert find_sandbox_problem() is None")


def test_missing_bubblewrap_is_reported_with_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install bubblewrap" in find_sandbox_problem()


def test_apparmor_restriction_is_reported_with_the_setting(driver):
    program = """
        Path("bwrap").write_text(
            '#!/bin/sh\\n[ "$1" = --help ] && echo --tmp-overlay\\necho "bwrap: setting up uid map: denied" >&2; exit 1'
        )
        Path("bwrap").chmod(0o755)
        os.environ["PATH"] = os.getcwd()
        problem = find_sandbox_problem()
        assert "setting up uid map" in problem and "kernel.apparmor_restrict_unprivileged_userns=0" in problem, problem
    """
    setup_script = """
        mount -t tmpfs tmpfs /proc/sys/kernel
        echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
    """
    driver.run_program(program, setup_script)

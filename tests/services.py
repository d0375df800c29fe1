"""Context managers that run real nginx and PostgreSQL servers on loopback. They also work as root."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

DATABASE_PASSWORD = "swordfish-of-the-tests"

_NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  upstream replicas { %(balancing)s %(servers)s }
  server {
    listen 127.0.0.1:%(port)d;
    client_max_body_size 512m;
    location / {
      proxy_pass http://replicas;
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-Proto $scheme;
      proxy_buffering off;
      proxy_read_timeout 1h;
    }
  }
}
"""


def find_program(name):
    """Return the path of the program `name`. If it is missing, skip the test, or fail it when CI is set."""
    directories = [os.environ["PATH"], "/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(predicate, timeout=60):
    """Poll `predicate` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the predicate was still false after {timeout} s"
        time.sleep(0.02)
    return value


@contextmanager
def start_nginx(*urls, balancing=""):
    """Start nginx in front of `urls`, and yield its URL. `balancing` is a directive that replaces round robin."""
    argv = [find_program("nginx"), "-e", "stderr", "-c", "nginx.conf", "-p"]
    port = find_free_port()
    servers = " ".join(f"server {urlsplit(url).netloc};" for url in urls)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "nginx.conf").write_text(
            _NGINX_CONFIG % {"balancing": balancing, "servers": servers, "port": port}
        )
        with subprocess.Popen([*argv, directory]) as process:
            try:
                wait_until(lambda: process.poll() is not None or Path(directory, "nginx.pid").exists())
                assert process.poll() is None, "nginx did not start"
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


class PostgresServer:
    """A PostgreSQL cluster in `directory` that can be stopped and restarted. `url` is its connection URL."""

    def __init__(self, directory):
        self._port = find_free_port()
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        self._options = {"cwd": directory, "user": user}
        self.url = f"postgresql://thinkbind:{DATABASE_PASSWORD}@127.0.0.1:{self._port}/postgres"
        if user:
            shutil.chown(directory, user)
        Path(directory, "password").write_text(DATABASE_PASSWORD)
        Path(directory, "password").chmod(0o644)
        argv = [
            find_program("initdb"),
            "data",
            "-U",
            "thinkbind",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "--no-sync",
        ]
        subprocess.run([*argv, "--no-locale", "-E", "UTF8"], check=True, stdout=subprocess.DEVNULL, **self._options)

    def start(self):
        """Start the server, and wait until it accepts connections."""
        argv = [find_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen(argv, **self._options)
        pid_file = Path(self._options["cwd"], "data", "postmaster.pid")
        wait_until(lambda: self._process.poll() is not None or (pid_file.exists() and "ready" in pid_file.read_text()))
        assert self._process.poll() is None, "PostgreSQL did not start"

    def stop(self):
        """Request a fast shutdown, and wait for the process to exit."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


@contextmanager
def start_postgres():
    """Yield a running `PostgresServer` in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        database = PostgresServer(directory)
        database.start()
        try:
            yield database
        finally:
            database.stop()

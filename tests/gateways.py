"""Test helpers: `thinkbind proxy` as a subprocess, and raw-socket clients, upstreams and egress proxies."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from support import send_request, start_server

HOST = (b"Host", b"localhost")


class ProxyProcess:
    """A running `thinkbind proxy`."""

    def __init__(self, running, log):
        self.url, self.process = running
        self.monitoring = self.process.stdout.readline().removeprefix("monitoring on ").strip()
        self._log = log

    def get_page(self):
        """Return the HTML of the report page."""
        response = send_request(self.monitoring, "GET", "/")
        assert response.status == 200
        return response.data.decode()

    def get_metrics(self):
        """Return the metrics text once all traffic so far has been analyzed."""
        self.get_page()  # waits for the analysis
        return send_request(self.monitoring, "GET", "/metrics").data.decode()

    def sum_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that have `labels`."""
        samples = (sample for family in text_string_to_metric_families(self.get_metrics()) for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"thinkbind_{name}" and labels.items() <= s.labels.items())

    def stop(self):
        """Terminate the process, and return its parsed log lines."""
        self.process.terminate()
        assert self.process.wait(60) == 0
        return [json.loads(line) for line in self._log.read_text().splitlines()]


@contextmanager
def start_proxy(home, upstream, *arguments, **options):
    """Run `thinkbind proxy` in the directory `home`, and yield its `ProxyProcess`."""
    Path(home).mkdir(exist_ok=True)
    log = Path(home, "log")
    with (
        log.open("w") as stderr,
        start_server(home, "proxy", "--upstream", upstream, *arguments, **{"stderr": stderr, **options}) as running,
    ):
        yield ProxyProcess(running, log)


class Peer:
    """One end of a TCP connection, with blocking methods that read HTTP messages."""

    def __init__(self, connection):
        connection.settimeout(30)
        self.socket = connection
        self.file = connection.makefile("rb")
        self.send = connection.sendall

    @classmethod
    def connect(cls, url):
        """Connect to the port of `url` on loopback."""
        return cls(socket.create_connection(("127.0.0.1", urlsplit(url).port)))

    def read_head(self):
        """Read and return the start line and the headers."""
        line = self.file.readline().removesuffix(b"\r\n")
        headers = []
        while header := self.file.readline().removesuffix(b"\r\n"):
            name, _, value = header.partition(b": ")
            headers.append((name, value))
        return line, headers

    def read_chunk(self):
        """Read one chunk of a chunked body, and return its data."""
        return self.file.read(int(self.file.readline(), 16) + 2)[:-2]

    def read_message(self):
        """Read a whole message, and return its start line, headers and body."""
        line, headers = self.read_head()
        if b"transfer-encoding" in dict(headers):
            return line, headers, b"".join(iter(self.read_chunk, b""))
        return line, headers, self.file.read(int(dict(headers).get(b"content-length", 0)))

    def is_closed(self):
        """Discard input, and return True when the peer closes. Raises `TimeoutError` if it does not."""
        with suppress(ConnectionResetError):
            while self.file.read(2**20):
                pass
        return True

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class RawUpstream:
    """A listening socket whose connections a test reads and writes directly. `tls` is a server `SSLContext`."""

    def __init__(self, tls=None):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._tls = tls
        self.pending_connections = SimpleQueue()
        self.authority = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                self.pending_connections.put(self._listener.accept()[0])

    def accept(self):
        """Return a `Peer` for the next connection."""
        connection = self.pending_connections.get(timeout=30)
        return Peer(self._tls.wrap_socket(connection, server_side=True) if self._tls else connection)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class EgressProxy(RawUpstream):
    """A forward and CONNECT proxy that reaches only `upstream`, and requires `authorization` as Proxy-Authorization."""

    def __init__(self, upstream, authorization):
        self.request_lines = []
        self._upstream = upstream
        self._authorization = authorization
        super().__init__()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = Peer(self._listener.accept()[0])
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client):
        with client, suppress(OSError):
            line, headers = client.read_head()
            self.request_lines.append(line)
            credentials = [header for header in headers if header[0].lower() == b"proxy-authorization"]
            if [value for _, value in credentials] != [self._authorization]:
                client.send(build_http_message(b"HTTP/1.1 407 Proxy Authentication Required", [], b""))
                return
            with Peer.connect(self._upstream.url) as server:
                if line.startswith(b"CONNECT "):
                    client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    forwarded = [b": ".join(header) for header in headers if header not in credentials]
                    server.send(b"\r\n".join([line.replace(self._upstream.url.encode(), b""), *forwarded, b"\r\n"]))
                download = threading.Thread(target=_copy_stream, args=(server, client), daemon=True)
                download.start()
                _copy_stream(client, server)
                download.join()


def _copy_stream(source, destination):
    with suppress(OSError):
        while data := source.file.read1(2**16):
            destination.send(data)
        destination.socket.shutdown(socket.SHUT_WR)


def build_http_message(line, headers, body, chunk_size=None):
    """Return the bytes of an HTTP message. With `chunk_size`, the body has chunked encoding."""
    if chunk_size:
        chunks = [body[start : start + chunk_size] for start in range(0, len(body), chunk_size)]
        framing = b"Transfer-Encoding: chunked"
        body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    else:
        framing = b"Content-Length: %d" % len(body)
    return b"\r\n".join([line, *map(b": ".join, headers), framing, b"", body])

"""A web server for one folder, on loopback, that misbehaves on request."""

import contextlib
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Response:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_at: int | None = None
    stall_at: int | None = None


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: object

    @property
    def range(self):
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return match and range(int(match[1]), int(match[2]) + 1)

    @property
    def is_for_weights(self):
        return self.method == "GET" and self.path.endswith(".safetensors")


def file_response(path, wanted):
    if not path.is_file():
        return Response(404)
    status = path.stat()
    headers = {"ETag": f'"{status.st_size}-{status.st_mtime_ns}"'}
    if wanted is None:
        return Response(200, headers, path.read_bytes())
    if wanted.start >= status.st_size:
        return Response(416, headers)
    with path.open("rb") as file:
        file.seek(wanted.start)
        body = file.read(len(wanted))
    last = wanted.start + len(body) - 1
    headers["Content-Range"] = f"bytes {wanted.start}-{last}/{status.st_size}"
    return Response(206, headers, body)


def silence(_, response):
    """A fault: the headers, and then nothing."""
    return Response(
        response.status, response.headers | {"Content-Length": len(response.body)}, stall_at=0
    )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner, url = self.server.owner, urlsplit(self.path)
        request = Request(self.command, unquote(url.path), url.query, self.headers)
        with owner.lock:
            owner.requests.append(request)
            response = owner.respond(request)
            response = owner.fault(request, response) or response
        self.send_response(response.status)
        for name, value in ({"Content-Length": len(response.body)} | response.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body[: response.cut_at or response.stall_at])
        if response.stall_at is not None:
            owner.closing.wait()
        self.close_connection = response.cut_at is not None or response.stall_at is not None

    do_HEAD = do_GET

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


class FileServer:
    """Set `fault` to a function that may change or replace each response."""

    def __init__(self, folder, tls=None):
        self.folder = folder
        self.requests = []
        self.fault = lambda request, response: None
        self.lock, self.closing = threading.Lock(), threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def respond(self, request):
        return file_response(self.folder / request.path.lstrip("/"), request.range)

    def fail(self, times, fault, *, every=1):
        """Apply `fault` to that many responses with weights. Returns the requests that it hit."""
        hit, seen = [], []

        def some(request, response):
            if request.is_for_weights and len(hit) < times:
                seen.append(request)
                if len(seen) % every == 0:
                    hit.append(request)
                    return fault(request, response)
            return None

        self.fault = some
        return hit

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

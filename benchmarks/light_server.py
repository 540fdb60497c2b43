"""A loopback web server that takes next to no CPU, as a bucket's server takes none of ours."""

import contextlib
import re
import socket
import socketserver
import threading
from collections.abc import Iterator
from pathlib import Path


class LightServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {f"/{path.name}": path for path in folder.iterdir() if path.is_file()}
        self.port = self.server_address[1]


class _Handler(socketserver.BaseRequestHandler):
    server: LightServer

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while request := self.request.recv(1 << 16).decode():
                self._answer(request)

    def _answer(self, request: str) -> None:
        method, name, _ = request.split(" ", 2)
        path = self.server.files.get(name)
        if path is None:
            self.request.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        size = path.stat().st_size
        head, start, stop = "HTTP/1.1 200 OK", 0, size
        if wanted := re.search(r"(?i)range: bytes=(\d+)-(\d+)", request):
            start, stop = int(wanted[1]), min(size, int(wanted[2]) + 1)
            head = f"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{size}"
        head += f'\r\nETag: "{size}"\r\nContent-Length: {stop - start}\r\n\r\n'
        self.request.sendall(head.encode())
        if method == "GET":
            with path.open("rb") as file:
                self.request.sendfile(file, start, stop - start)


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[LightServer]:
    with LightServer(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()

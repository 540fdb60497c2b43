"""A loopback proxy in front of a real server, which spoils a seeded share of the requests.

| Fault | A read | A write |
| --- | --- | --- |
| cut | Half of the reply arrives | Half of the request reaches the server |
| stall | The reply pauses halfway | The reply is late |
| shift | The range starts a byte early | |
| lose | The server acts, and the connection is closed in place of its reply | The same |
| reset | The connection is reset, and the server sees nothing | The same |
| freeze | The server sees nothing, and no reply ever comes | The same |
| 500, 503 | The proxy answers with that status | The same |
"""

import contextlib
import random
import re
import socket
import ssl
import struct
import threading
from dataclasses import dataclass


def error_reply(status, code, message="", headers=""):
    """An error as S3 words it. Each line of `headers` ends with CRLF."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return f"HTTP/1.1 {status} Fault\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@dataclass
class Message:
    """A request or a reply, as it was sent."""

    head: bytes
    body: bytes = b""

    @property
    def method(self):
        return self.head.split()[0].decode()

    @property
    def target(self):
        """The path and the query."""
        return self.head.split()[1].decode()

    @property
    def is_write(self):
        return self.method in ("PUT", "POST", "DELETE")

    def header(self, name):
        found = re.search(rb"(?im)^%s: *(.*?)\r$" % name.encode(), self.head)
        return found[1].decode() if found else ""


def _read_line(file):
    if not (line := file.readline()):
        raise ConnectionError
    return line


def _read_head(file):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += _read_line(file)
    return Message(head)


def _read_body(file, message):
    if message.header("transfer-encoding") != "chunked":
        length = int(message.header("content-length") or 0)
        message.body = file.read(length)
        if len(message.body) < length:
            raise ConnectionError
        return
    chunks = [_read_line(file)]
    while size := int(chunks[-1].partition(b";")[0], 16):
        chunks += [file.read(size + 2), _read_line(file)]
    while chunks[-1] != b"\r\n":
        chunks.append(_read_line(file))
    message.body = b"".join(chunks)


class FaultProxy:
    """`odds` maps faults to their share of the range requests, and `write_odds` of the writes.

    With `authority`, a `trustme.CA`, it serves TLS. The server behind it is always plain.

    `script` sees every request first. It may return a fault, the bytes of a reply, or None to leave
    the request to the odds. `requests` counts the range requests and `writes` the writes, and
    `faults` and `write_faults` count those that the odds spoiled.
    """

    def __init__(self, port, odds=None, stall_seconds=5.0, *, write_odds=None, authority=None):
        self.odds, self.requests, self.faults = odds or {}, 0, 0
        self.write_odds, self.writes, self.write_faults = write_odds or {}, 0, 0
        self.script = lambda request: None
        self._target, self._stall_seconds = ("127.0.0.1", port), stall_seconds
        self._random, self._lock = random.Random(0), threading.Lock()
        self._closed = threading.Event()
        self._tls = None
        if authority:
            self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(self._tls)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(client)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                client = cleanup.enter_context(self._tls.wrap_socket(client, server_side=True))
            requests = cleanup.enter_context(client.makefile("rb"))
            server = cleanup.enter_context(socket.create_connection(self._target))
            replies = cleanup.enter_context(server.makefile("rb"))
            while self._relay(self._receive(client, requests), client, server, replies):
                pass

    def _receive(self, client, requests):
        request = _read_head(requests)
        if request.header("expect"):
            request.head = re.sub(rb"(?im)^expect:.*\n", b"", request.head)
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        _read_body(requests, request)
        return request

    def _choose(self, request):
        if scripted := self.script(request):
            return scripted
        with self._lock:
            if request.is_write:
                fault = self._draw(self.write_odds)
                self.writes += 1
                self.write_faults += fault is not None
                return fault
            if request.header("range"):
                fault = self._draw(self.odds)
                self.requests += 1
                self.faults += fault is not None
                return fault
        return None

    def _draw(self, odds):
        odds = odds | {None: 1 - sum(odds.values())}
        return self._random.choices(list(odds), list(odds.values()))[0]

    def _relay(self, request, client, server, replies):
        """Serve one request, and return whether the connection stays open."""
        fault = self._choose(request)
        if fault in ("500", "503"):
            fault = error_reply(fault, "SlowDown")
        if isinstance(fault, bytes):
            is_head = request.method == "HEAD"
            client.sendall(fault[: fault.index(b"\r\n\r\n") + 4] if is_head else fault)
            return True
        if fault == "reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if fault == "freeze":
            self._closed.wait()
            return False
        if fault == "shift":
            wanted = re.search(rb"(?i)range: bytes=(\d+)", request.head)
            shifted = b"Range: bytes=%d" % abs(int(wanted[1]) - 1)
            request.head = request.head.replace(wanted[0], shifted)
        sent = request.head + request.body
        if fault == "cut" and request.is_write:
            server.sendall(sent[: len(request.head) + len(request.body) // 2 - 1])
            return False
        server.sendall(sent)

        reply = _read_head(replies)
        if request.method != "HEAD":
            _read_body(replies, reply)
        if fault == "lose":
            return False
        if fault == "stall" and request.is_write:
            self._closed.wait(self._stall_seconds)
            fault = None
        half = len(reply.body) // 2 if fault in ("cut", "stall") else len(reply.body)
        client.sendall(reply.head)
        client.sendall(memoryview(reply.body)[:half])
        if fault == "stall":
            self._closed.wait(self._stall_seconds)
            client.sendall(reply.body[half:])
        return fault != "cut" and reply.header("connection").lower() != "close"

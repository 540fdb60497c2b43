"""A loopback proxy in front of a real server, which spoils a seeded share of the responses."""

import contextlib
import random
import re
import socket
import struct
import threading
import time

_ERROR = b"HTTP/1.1 %d Fault\r\nContent-Length: %d\r\n\r\n%s"


def _read_head(file):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := file.readline()):
            raise ConnectionError
        head += line
    return head


class FaultProxy:
    """`odds` maps cut, stall, reset, shift, 500 and 503 to their share of the range requests."""

    def __init__(self, port, odds, stall_seconds=5.0):
        self.odds, self.requests, self.faults = odds, 0, 0
        self._target, self._stall_seconds = ("127.0.0.1", port), stall_seconds
        self._random, self._lock = random.Random(0), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _choose(self):
        with self._lock:
            odds = self.odds | {None: 1 - sum(self.odds.values())}
            fault = self._random.choices(list(odds), list(odds.values()))[0]
            self.requests += 1
            self.faults += fault is not None
            return fault

    def _serve(self, client):
        with contextlib.suppress(OSError), client, client.makefile("rb") as requests:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with socket.create_connection(self._target) as server, server.makefile("rb") as replies:
                while self._relay(_read_head(requests), client, server, replies):
                    pass

    def _relay(self, request, client, server, replies):
        wanted = re.search(rb"(?i)range: bytes=(\d+)", request)
        fault = wanted and self._choose()
        if fault in ("500", "503"):
            body = b"<Error><Code>SlowDown</Code></Error>"
            client.sendall(_ERROR % (int(fault), len(body), body))
            return True
        if fault == "reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if fault == "shift":
            request = request.replace(wanted[0], b"Range: bytes=%d" % abs(int(wanted[1]) - 1))
        server.sendall(request)
        head = _read_head(replies)
        length = re.search(rb"(?i)content-length: (\d+)", head)
        body = b"" if request.startswith(b"HEAD") else replies.read(int(length[1]))
        half = len(body) // 2 if fault in ("cut", "stall") else len(body)
        client.sendall(head)
        client.sendall(memoryview(body)[:half])
        if fault == "stall":
            time.sleep(self._stall_seconds)
            client.sendall(body[half:])
        return fault != "cut" and b"connection: close" not in head.lower()

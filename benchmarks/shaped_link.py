"""A loopback proxy with the bandwidth and the latency of a real link. Linux only."""

import contextlib
import fcntl
import os
import re
import socket
import threading
import time
from typing import Self

_PIECE = 1 << 19
_CREDIT_SECONDS = 0.01  # Makes up for a late wake-up. Longer idleness is lost, as on a wire.


class _Pace:
    def __init__(self, rate: float) -> None:
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()

    def book(self, size: int) -> float:
        """The time at which these bytes will have passed."""
        with self._lock:
            self._free_at = max(self._free_at, time.time() - _CREDIT_SECONDS) + size / self._rate
            return self._free_at


class ShapedLink:
    def __init__(self, port: int, rate: float, connection_rate: float, latency: float) -> None:
        self.sent: list[tuple[float, int]] = []
        self.ranges: list[tuple[bytes, range]] = []
        self._target, self._latency = ("127.0.0.1", port), latency
        self._link, self._connection_rate = _Pace(rate), connection_rate
        self._piece = min(_PIECE, int(rate / 200))  # A slow link delivers a little at a time.
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def bytes_between(self, start: float, end: float) -> int:
        return sum(size for at, size in self.sent if start < at <= end)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            responses = threading.Thread(target=self._respond, args=(server, client), daemon=True)
            responses.start()
            with contextlib.suppress(OSError):
                while request := client.recv(1 << 16):
                    if found := re.search(rb"(?is)GET ([^ ?]+).*range: bytes=(\d+)-(\d+)", request):
                        self.ranges.append((found[1], range(int(found[2]), int(found[3]) + 1)))
                    time.sleep(self._latency)
                    server.sendall(request)
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            responses.join()

    def _respond(self, server: socket.socket, client: socket.socket) -> None:
        pace = _Pace(self._connection_rate)
        outlet, inlet = os.pipe()  # splice spares the cores that the contender needs.
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _PIECE)
        with contextlib.suppress(OSError):
            while size := os.splice(server.fileno(), inlet, self._piece):
                time.sleep(max(0, max(pace.book(size), self._link.book(size)) - time.time()))
                self.sent.append((time.time(), size))
                while size:
                    size -= os.splice(outlet, client.fileno(), size)
            client.shutdown(socket.SHUT_RDWR)
        os.close(outlet)
        os.close(inlet)

"""An HTTP client that reads ranges straight into the caller's buffer.

It runs `http.client` in threads because that is the one client with a `readinto` that does not
copy, and on two cores the copies are what limits the link. Over TLS that takes the GIL for every
16 KiB, so there the large ranges of a fast link go to `native.py`.
"""

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Mapping
from functools import partial
from urllib.parse import urlsplit

from layerfeed.common.errors import (
    StoreError,
    TransientError,
)
from layerfeed.storage.heartbeat import own_heartbeat
from layerfeed.storage.network.connections import Connection, ConnectionPool
from layerfeed.storage.network.native import NativeReader
from layerfeed.storage.network.replies import Range, Reply
from layerfeed.storage.urls import origin, redact
from layerfeed.storage.workers import Workers

_PIECE_BYTES = 1 << 14
_ERROR_BODY_BYTES = 1 << 14
_MAX_REDIRECTS = 8
_SOCKET_SECONDS = 120.0  # A backstop: the retry layer gives up on a silent request sooner.


class _Exchange:
    """One request and its response, run in a worker thread and stoppable from the loop."""

    def __init__(self, pool: ConnectionPool, method: str, url: str, headers: dict[str, str]):
        self._pool = pool
        self._method = method
        self._url = url
        self._headers = headers
        self._heartbeat = own_heartbeat()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._stopped = False

    def stop(self) -> bool:
        """Cut the connection. Return whether the thread may still write to the buffer."""
        with self._lock:
            self._stopped = True
            if self._socket is None:
                return False
            with contextlib.suppress(OSError):
                # The base class's method: TLS's own would race with the reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            return True

    def run(self, wanted: Range | None, limit: int) -> Reply:
        """Make the request, on a new connection if the server has closed the kept one."""
        host = origin(self._url)[1]
        try:
            connection = self._pool.take(self._url, fresh=False)
            reply = self._run_on(connection, wanted, limit)
            if reply is None:
                reply = self._run_on(self._pool.take(self._url, fresh=True), wanted, limit)
            assert reply is not None
            return reply
        except ssl.SSLCertVerificationError as error:
            raise StoreError(
                f"The TLS certificate of {host} is not trusted: {error.verify_message}. "
                "For a private CA, set SSL_CERT_FILE (AWS_CA_BUNDLE for S3) to its bundle."
            ) from None
        except (http.client.InvalidURL, ValueError):  # Their text would quote a signature or token.
            raise StoreError(
                f"The request for {redact(self._url)} has a character that HTTP forbids. "
                "Check the URL, the token and the headers."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise TransientError(f"cannot reach {host}: {error or type(error).__name__}") from None

    def _run_on(self, connection: Connection, wanted: Range | None, limit: int) -> Reply | None:
        """Make the request on one connection. Return None if it was kept and has been closed."""
        link = connection.http
        response = None
        reusable = False
        parts = urlsplit(self._url)
        target = connection.prefix + (parts.path or "/") + (parts.query and f"?{parts.query}")
        try:
            if link.sock is None:
                link.connect()
            link.sock.settimeout(_SOCKET_SECONDS)
            with self._lock:
                if self._stopped:
                    raise TransientError("cancelled")
                self._socket = link.sock
            try:
                link.request(self._method, target, headers=self._headers | connection.headers)
                response = link.getresponse()
            except (ConnectionError, ssl.SSLEOFError):
                if connection.reused and not self._stopped:
                    return None
                raise
            self._heartbeat.report(0)
            body = b""
            if wanted and response.status in (200, 206):
                self._fill(response, wanted)
            else:
                body = response.read(limit if response.status == 200 else _ERROR_BODY_BYTES)
            if response.length == 0:  # Only a read marks an empty body as finished.
                response.read()
            reusable = response.isclosed() and not response.will_close
            return Reply(self._url, response.status, response.headers, body)
        finally:
            with self._lock:
                self._socket = None
                reusable = reusable and not self._stopped
            if reusable:
                self._pool.give_back(connection)
            else:
                if response:
                    response.close()
                link.close()

    def _fill(self, response: http.client.HTTPResponse, wanted: Range) -> None:
        """Read the body into the buffer, and report each piece to the retry layer."""
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise StoreError(
                f"{wanted.where} is served with a Content-Encoding, so its ranges are not the "
                "file's. Store it uncompressed."
            )
        wanted.check(response.status, response.headers)
        filled = 0
        while filled < len(wanted.buffer):
            count = _read_some(response, wanted.buffer[filled:])
            if not count:
                raise TransientError(f"{wanted.where}: the connection was cut mid-body")
            filled += count
            self._heartbeat.report(filled)


def _read_some(response: http.client.HTTPResponse, buffer: memoryview) -> int:
    """Read what has arrived. `readinto` waits for all, so that a slow link would look dead."""
    if not response.length:  # The body is chunked, or is over.
        return response.readinto(buffer[:_PIECE_BYTES])
    count = response.fp.readinto1(buffer[: response.length])
    response.length -= count
    return count


class HttpClient:
    """Makes requests for one store, over connections that it keeps open."""

    def __init__(self, verify: bool | str = True, proxies: dict[str, str] | None = None) -> None:
        self._pool = ConnectionPool(verify, proxies)
        self._workers = Workers("layerfeed-http")
        self.native = NativeReader(self._pool, self._workers)

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        *,
        wanted: Range | None = None,
        limit: int = 0,
        leave_origin: bool = True,
    ) -> Reply:
        """Make a request, and follow its redirects.

        A good body fills `wanted`, or else its first `limit` bytes are returned. `headers` may hold
        credentials, so they go to the first origin only. Without `leave_origin`, a redirect to
        another origin is returned and not followed.
        """
        call = partial(self._follow, method, url, headers, wanted, limit, leave_origin)
        if wanted and self.native.suits(url, wanted):
            return await self.native.read(url, headers, wanted, otherwise=call)
        return await call()

    def close(self) -> None:
        self.native.close()
        self._pool.close()
        self._workers.close()

    async def _follow(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        wanted: Range | None,
        limit: int,
        leave_origin: bool,
    ) -> Reply:
        home = origin(url)
        for _ in range(_MAX_REDIRECTS):
            sent = {
                name: value
                for name, value in headers.items()
                if origin(url) == home or name == "Range"
            }
            if wanted:
                sent["Range"] = wanted.header
            reply = await self._send(_Exchange(self._pool, method, url, sent), wanted, limit)
            if reply.location is None or (origin(reply.location) != home and not leave_origin):
                return reply
            url = reply.location
            if origin(url)[0] not in ("http", "https"):
                break
        raise StoreError(f"The redirects from {home[1]} lead to no file. Check the address.")

    async def _send(self, exchange: _Exchange, wanted: Range | None, limit: int) -> Reply:
        return await self._workers.run(lambda: exchange.run(wanted, limit), exchange.stop)

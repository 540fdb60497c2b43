"""An HTTP client that reads ranges straight into the caller's buffer.

It runs `http.client` in threads because that is the one client with a `readinto` that does not
copy, and on two cores the copies are what limits the link.
"""

import contextlib
import http.client
import re
import socket
import ssl
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from email.utils import parsedate_to_datetime
from urllib.parse import urljoin, urlsplit

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    MissingFileError,
    StoreError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.heartbeat import Heartbeat, current_heartbeat
from layerfeed.storage.network.connections import Connection, ConnectionPool
from layerfeed.storage.urls import origin, redact
from layerfeed.storage.workers import Workers

_PIECE_BYTES = 1 << 19
_ERROR_BODY_BYTES = 1 << 14
_MAX_REDIRECTS = 8
_SOCKET_SECONDS = 120.0  # A backstop: the retry layer gives up on a silent request sooner.
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class Reply:
    """A response. The bytes of a wanted range go to its buffer, and not into `body`."""

    url: str
    status: int
    headers: Message
    body: bytes

    @property
    def ok(self) -> bool:
        return self.status in (200, 206)

    @property
    def location(self) -> str | None:
        """Where a redirect points."""
        if self.status in _REDIRECTS and (target := self.headers["Location"]):
            return urljoin(self.url, target)
        return None

    def error(self, where: str) -> Exception:
        """The error for a failed reply. Its body is left out, since servers echo signatures."""
        said = f"{where}: HTTP {self.status} {http.client.responses.get(self.status, '')}".strip()
        if self.status in (429, 503):
            return ThrottledError(said, retry_after=retry_after(self.headers))
        if self.status == 408 or (self.status >= 500 and self.status != 501):
            return TransientError(said)
        if self.status in (404, 410):
            return MissingFileError(f"{where} does not exist.")
        if self.status in (401, 403):
            return DeniedError(f"{said}. Access is denied: check the credentials.")
        if self.status == 407:
            return StoreError(f"{said}. Put the proxy's user and password in its URL.")
        if self.status in (412, 416):
            return ChangedError.of(where)
        return StoreError(f"{said}. Check the address.")


def retry_after(headers: Message | Mapping[str, str]) -> float | None:
    """The seconds that a throttling server asks for."""
    for policy in (headers.get("ratelimit") or "").split(","):
        is_used_up = re.search(r"\br=0\b", policy)
        reset = re.search(r"\bt=(\d+)", policy)
        if is_used_up and reset:
            return float(reset[1])
    value = (headers.get("retry-after") or "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", value, re.ASCII):
        return float(value)
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def version_of(headers: Message | Mapping[str, str]) -> str:
    """The version of the file in a response. It is empty if the server gives none."""
    etag = (headers.get("etag") or "").removeprefix("W/").strip('"')
    return etag or headers.get("last-modified") or ""


@dataclass(frozen=True)
class Range:
    """Bytes wanted from a file, and what the response must say of that file to be believed."""

    where: str
    offset: int
    buffer: memoryview
    file_size: int
    version: str | None

    @property
    def header(self) -> str:
        return f"bytes={self.offset}-{self.offset + len(self.buffer) - 1}"

    def check(self, status: int, headers: Message | Mapping[str, str]) -> None:
        """Raise unless the response starts at this range of this version of the file."""
        if self.version is not None and version_of(headers) not in ("", self.version):
            raise ChangedError.of(self.where)
        if status == 200:
            if self.offset:
                raise StoreError(
                    f"The server of {self.where} ignores Range requests, which streaming needs. "
                    "Use one that honours them (nginx, Caddy, any object store), or a local copy."
                )
            if headers.get("content-length") not in (None, str(self.file_size)):
                raise ChangedError.of(self.where)
            return
        said = headers.get("content-range") or ""
        match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", said.strip())
        if match and match[3] not in ("*", str(self.file_size)):
            raise ChangedError.of(self.where)
        if not match or int(match[1]) != self.offset:
            raise TransientError(f"{self.where}: asked for the range {self.header}, got {said!r}")
        length = int(match[2]) + 1 - self.offset
        if headers.get("content-length") not in (None, str(length)):
            raise TransientError(f"{self.where}: the body's length is not that of its range")


class _Exchange:
    """One request and its response, run in a worker thread and stoppable from the loop."""

    def __init__(self, pool: ConnectionPool, method: str, url: str, headers: dict[str, str]):
        self._pool = pool
        self._method = method
        self._url = url
        self._headers = headers
        self._heartbeat = current_heartbeat.get() or Heartbeat()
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
            count = response.readinto(wanted.buffer[filled : filled + _PIECE_BYTES])
            if not count:
                raise TransientError(f"{wanted.where}: the connection was cut mid-body")
            filled += count
            self._heartbeat.report(filled)


class HttpClient:
    """Makes requests for one store, over connections that it keeps open."""

    def __init__(self, verify: bool | str = True, proxies: dict[str, str] | None = None) -> None:
        self._pool = ConnectionPool(verify, proxies)
        self._workers = Workers("layerfeed-http")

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

    def close(self) -> None:
        self._pool.close()
        self._workers.close()

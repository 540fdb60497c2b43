"""Reads over TLS without the GIL, through obstore's client, which is written in Rust.

That client reports no progress and hides the details of a failed reply. So it reads only from
servers that our own client has just found to be fast, and our client repeats any read that fails.
"""

import logging
import os
import re
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping
from email.message import Message
from pathlib import Path
from typing import Any

import numpy as np

from layerfeed.storage.heartbeat import own_heartbeat
from layerfeed.storage.network.connections import ConnectionPool
from layerfeed.storage.network.replies import Range, Reply, version_of
from layerfeed.storage.urls import origin
from layerfeed.storage.workers import Workers

log = logging.getLogger("layerfeed")

_SMALLEST_RANGE = 1 << 18
_SMALLEST_FILE = 1 << 24  # Each file needs a client of its own, which takes 5 ms to make.
_FILES_KEPT = 4
_IDLE_CONNECTIONS = 32  # For each file.
_SLOWEST_BYTES_PER_SECOND = 4e6  # On one connection.
_READS_TO_MEASURE = 16
_MOST_FAILURES = 32  # In a row. All the reads in flight may fail by one passing fault.
# obstore follows redirects, and drops no secret but Authorization when it leaves the origin.
_SAFE_HEADERS = {"authorization", "user-agent", "accept-encoding", "if-match", "x-ms-version"}
_CAUSE = re.compile(r"status code: \d+|InvalidCertificate")

_lost_in_fork = False


def _after_fork() -> None:
    """obstore's threads stay behind in the parent, and the child would wait for them for ever."""
    global _lost_in_fork
    _lost_in_fork = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class NativeReader:
    """Chooses the client for each large range. `bytes_read` counts what obstore has read."""

    def __init__(self, pool: ConnectionPool, workers: Workers) -> None:
        self.bytes_read = 0
        self._pool = pool
        self._workers = workers
        self._stores: dict[tuple[object, ...], Any] = {}  # The least recently used is first.
        self._rates: defaultdict[object, deque[float]] = defaultdict(
            lambda: deque(maxlen=_READS_TO_MEASURE)
        )
        self._failures = 0
        self._is_off = False
        self._has_warned = False
        self._hindrances: dict[object, str | None] = {}  # What each origin's last reply showed.

    def suits(self, url: str, wanted: Range) -> bool:
        is_large = len(wanted.buffer) >= _SMALLEST_RANGE and wanted.file_size >= _SMALLEST_FILE
        return is_large and url.startswith("https://") and not self._is_off

    async def read(
        self,
        url: str,
        headers: Mapping[str, str],
        wanted: Range,
        otherwise: Callable[[], Awaitable[Reply]],
    ) -> Reply:
        """Fill the range through obstore if that is wise and works, and else by `otherwise`."""
        rates = self._rates[origin(url)]
        failure = None
        if rates and statistics.median(rates) >= _SLOWEST_BYTES_PER_SECOND:
            if obstacle := _obstacle(headers):
                self._turn_off(url, obstacle)
            elif hindrance := self._hindrances.get(origin(url)):
                self._warn(url, hindrance)
            else:
                try:
                    await self._read_natively(url, headers, wanted, rates)
                except Exception as error:
                    cause = _CAUSE.search(str(error))  # The rest may quote a signature.
                    failure = cause[0] if cause else type(error).__name__
                else:
                    self._failures = 0
                    return Reply(url, 206, Message(), b"")
        began = time.perf_counter()
        reply = await otherwise()
        if reply.status == 206:
            rates.append(len(wanted.buffer) / (time.perf_counter() - began))
            self._hindrances[origin(url)] = _hindrance(url, wanted, reply)
            self._failures += failure is not None
            if self._failures >= _MOST_FAILURES:
                self._turn_off(url, f"obstore fails where Python's own client does not ({failure})")
        elif reply.ok:
            rates.clear()
        return reply

    def close(self) -> None:
        self._stores.clear()

    async def _read_natively(
        self, url: str, headers: Mapping[str, str], wanted: Range, rates: deque[float]
    ) -> None:
        size = len(wanted.buffer)
        store = self._store_for(url, headers)
        usual_seconds = size / statistics.median(rates)
        own_heartbeat().expect_silence(3 * usual_seconds)
        began = time.perf_counter()
        try:
            # It checks the status and the range itself.
            result = await store.get_async(
                "", options={"range": (wanted.offset, wanted.offset + size)}
            )
            version = version_of({"etag": result.meta["e_tag"] or ""})
            if result.meta["size"] != wanted.file_size or wanted.version not in (None, version):
                raise ValueError("the reply is for another version of the file")
            if result.attributes.get("Content-Encoding", "identity").lower() != "identity":
                raise ValueError("the reply is compressed")
            body = np.frombuffer(await result.bytes_async(), np.uint8)
            if len(body) != size:
                raise ValueError("the body's length is not that of its range")
        except BaseException:
            # A link that has slowed shows only as reads that are given up.
            if (seconds := time.perf_counter() - began) > usual_seconds:
                rates.append(size / seconds)
            raise
        rates.append(size / (time.perf_counter() - began))
        # numpy copies without the GIL.
        await self._workers.run(lambda: np.copyto(np.frombuffer(wanted.buffer, np.uint8), body))
        self.bytes_read += size

    def _store_for(self, url: str, headers: Mapping[str, str]) -> Any:
        """obstore's client for one URL. It cannot change its query string or its headers."""
        from obstore.store import HTTPStore

        key = (url, *headers.items())
        store = self._stores.pop(key, None)
        if store is None:
            options = self._route_to(url) | {
                "default_headers": dict(headers),
                "timeout": "1h",  # The retry layer decides when to give up.
                "http1_only": True,  # HTTP/2 would put all reads on one connection.
                "randomize_addresses": True,
                "pool_max_idle_per_host": str(_IDLE_CONNECTIONS),
            }
            store = HTTPStore(url, client_options=options, retry_config={"max_retries": 0})
        self._stores[key] = store
        if len(self._stores) > _FILES_KEPT:
            del self._stores[next(iter(self._stores))]
        return store

    def _route_to(self, url: str) -> Any:
        """The options that make obstore take our client's proxy, and trust what that trusts."""
        options: dict[str, object] = {}
        if proxy := self._pool.proxy_for(*origin(url)):
            options["proxy_url"] = proxy.geturl()
        else:  # With no proxy at all, it would look for one in the environment.
            options |= {"proxy_url": "http://127.0.0.1", "proxy_excludes": "*,0.0.0.0/0,::/0"}
        if self._pool.verify is False:
            return options | {"allow_invalid_certificates": True}
        files = [path for path in map(Path, self._pool.bundles) if path.is_file()]
        return options | {"root_certificate": b"\n".join(path.read_bytes() for path in files)}

    def _turn_off(self, url: str, reason: str) -> None:
        self._is_off = True
        self._warn(url, reason)

    def _warn(self, url: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Reads from %s now decrypt with the GIL held, which is slower, because %s.",
                origin(url)[1],
                reason,
            )


def _obstacle(headers: Mapping[str, str]) -> str | None:
    """Why obstore must not be tried."""
    if _lost_in_fork:
        return 'obstore does not survive a fork. Use the "spawn" start method'
    if unsafe := sorted(name for name in headers if name.lower() not in _SAFE_HEADERS):
        return f"obstore would send the headers {unsafe} wherever a redirect leads"
    return None


def _hindrance(url: str, wanted: Range, reply: Reply) -> str | None:
    """Why obstore could not have been trusted with a read that our client has made."""
    if reply.url != url:
        return "the server redirects each request"
    if wanted.version and "etag" not in reply.headers:
        return "the server sends no ETag, and obstore can check no other version"
    return None

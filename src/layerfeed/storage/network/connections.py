"""Kept-alive HTTP connections, by way of the proxy and the certificates that the user has set."""

import base64
import contextlib
import http.client
import itertools
import os
import platform
import socket
import ssl
import threading
import urllib.request
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import certifi

from layerfeed.common.errors import StoreError
from layerfeed.storage.urls import origin

_CONNECT_SECONDS = 10.0
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_turns = itertools.count()


def basic_auth(url: SplitResult) -> str:
    """The Authorization header for the user and password in a URL."""
    pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


def _connect_to_any(address: tuple[str, int], timeout: float, _source: None) -> socket.socket:
    """Connect to one of the host's addresses, each in its turn.

    S3 gives several so that clients spread their load, but Python always takes the first.
    """
    found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    preferred = sorted(str(target[0]) for family, *_, target in found if family == found[0][0])
    others = [str(target[0]) for family, *_, target in found if family != found[0][0]]
    first = next(_turns) % len(preferred)
    *earlier, last = preferred[first:] + preferred[:first] + others
    for host in earlier:
        with contextlib.suppress(OSError):
            return socket.create_connection((host, address[1]), timeout)
    return socket.create_connection((last, address[1]), timeout)


class Connection:
    """A connection to one origin, either direct or through a proxy."""

    def __init__(self, url: str, pool: "ConnectionPool") -> None:
        self.origin = origin(url)
        scheme, host, port = self.origin
        self.reused = False
        self.prefix = ""  # A proxy for plain HTTP wants the whole URL on the request line.
        self.headers: dict[str, str] = {}
        proxy = pool.proxy_for(scheme, host, port)
        address = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
        login = {"Proxy-Authorization": basic_auth(proxy)} if proxy and proxy.username else {}
        self.http: http.client.HTTPConnection
        if scheme == "https":
            self.http = http.client.HTTPSConnection(
                *address, timeout=_CONNECT_SECONDS, context=pool.tls
            )
            if proxy:
                self.http.set_tunnel(host, port, login)
        else:
            self.http = http.client.HTTPConnection(*address, timeout=_CONNECT_SECONDS)
            if proxy:
                self.prefix = "http://" + urlsplit(url).netloc.rpartition("@")[2]
                self.headers = login
        self.http._create_connection = _connect_to_any  # type: ignore[attr-defined]


class ConnectionPool:
    """Keeps idle connections by origin, for any thread to take.

    `verify` is a CA bundle, False for no check, or True for the usual settings. `proxies` maps
    schemes to proxies, in place of those that the environment names.
    """

    def __init__(self, verify: bool | str = True, proxies: dict[str, str] | None = None) -> None:
        self.verify = verify
        self._proxies = proxies
        self._idle: defaultdict[tuple[str, str, int], list[Connection]] = defaultdict(list)
        self._lock = threading.Lock()
        self._closed = False

    def take(self, url: str, *, fresh: bool) -> Connection:
        """An idle connection to the URL's origin, or a new one if there is none or if `fresh`."""
        with self._lock:
            idle = self._idle[origin(url)]
            return idle.pop() if idle and not fresh else Connection(url, self)

    def give_back(self, connection: Connection) -> None:
        connection.reused = True
        with self._lock:
            if self._closed:
                connection.http.close()
            else:
                self._idle[connection.origin].append(connection)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                for connection in self._idle.popitem()[1]:
                    connection.http.close()

    def proxy_for(self, scheme: str, host: str, port: int) -> SplitResult | None:
        proxies = self._proxies
        if proxies is None:
            proxies = urllib.request.getproxies()
            if proxies and urllib.request.proxy_bypass(f"{host}:{port}"):
                return None
        address = proxies.get(scheme) or proxies.get("all")
        if not address:
            return None
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme != "http":
            raise StoreError(
                f"The proxy for {host} is of type {proxy.scheme}://, which is not supported. "
                f"Set {scheme.upper()}_PROXY to an http:// proxy, or add the host to NO_PROXY."
            )
        return proxy

    @property
    def bundles(self) -> list[str]:
        """The files and folders of certificates that are trusted besides the system's."""
        if isinstance(self.verify, bool):
            named = [os.environ[name] for name in _CA_VARIABLES if os.environ.get(name)]
            return named or [certifi.where()]
        return [self.verify]

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self.verify is False:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            return context
        if platform.system() == "Darwin":  # Python alone does not see the Keychain.
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # From Python 3.13 on, this flag refuses private CAs that botocore and curl accept.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        for bundle in self.bundles:
            try:
                if Path(bundle).is_dir():
                    context.load_verify_locations(capath=bundle)
                else:
                    context.load_verify_locations(cafile=bundle)
            except OSError as error:
                raise StoreError(
                    f"Cannot load the CA bundle {bundle}: {error.strerror}. "
                    "Correct the setting that names it."
                ) from None
        return context

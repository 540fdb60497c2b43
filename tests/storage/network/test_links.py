"""Slow links, hosts with several addresses, and the certificates that are trusted."""

import asyncio
import platform
import socket
import ssl
import threading

import fsspec
import pytest
import trustme
import truststore

from layerfeed import LayerfeedError
from layerfeed.storage.backends import fsspec as fsspec_store
from layerfeed.storage.heartbeat import Heartbeat, current_heartbeat
from layerfeed.storage.network.client import HttpClient
from layerfeed.storage.network.connections import ConnectionPool
from layerfeed.storage.network.replies import Range
from tests.support.file_server import FileServer
from tests.support.stores import opened, read


def test_every_byte_that_arrives_counts_as_progress():
    """The server sends more only when the last bytes have been reported."""
    reported = threading.Semaphore(0)
    listener, buffer = socket.create_server(("127.0.0.1", 0)), bytearray(500)

    class Listening(Heartbeat):
        def report(self, filled):
            reported.release()

    def trickle():
        with listener, listener.accept()[0] as client:
            client.recv(1 << 16)
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 500\r\n\r\n")
            for number in range(5):
                if reported.acquire(timeout=30):
                    client.sendall(bytes([number]) * 100)

    async def fetch():
        current_heartbeat.set(Listening())
        client, wanted = HttpClient(), Range("a", 0, memoryview(buffer), 500, None)
        await client.request("GET", url, {}, wanted=wanted)
        client.close()

    url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
    threading.Thread(target=trickle, daemon=True).start()
    asyncio.run(fetch())
    assert buffer == b"".join(bytes([number]) * 100 for number in range(5))


@pytest.mark.parametrize(("rate", "least", "most"), [(30e3, 0, 1 << 18), (10e6, 1 << 22, 1 << 23)])
def test_fsspec_reads_in_pieces_that_fit_the_link(monkeypatch, tmp_path, rate, least, most):
    files, data, sizes = fsspec.filesystem("memory"), bytes(range(256)) * (1 << 15), []
    files.pipe_file(f"/{tmp_path.name}/a", data)
    cat_file = type(files).cat_file

    def over_the_link(self, path, start, end):
        sizes.append(end - start)
        return cat_file(self, path, start, end)

    monkeypatch.setattr(type(files), "cat_file", over_the_link)
    monkeypatch.setattr(fsspec_store, "monotonic", lambda: sum(sizes) / rate)
    with opened(f"memory://{tmp_path.name}") as loop:
        is_right = read(loop, "a") == data
    files.rm(f"/{tmp_path.name}", recursive=True)
    assert is_right
    assert least <= max(sizes) <= most


@pytest.mark.skipif(platform.system() == "Darwin", reason="It has one loopback address.")
def test_connections_are_spread_over_the_addresses_of_a_host(monkeypatch):
    first = socket.create_server(("127.0.0.1", 0))
    port, resolve = first.getsockname()[1], socket.getaddrinfo

    def three_addresses(host, *arguments, **options):
        hosts = ["127.0.0.1", "127.0.0.2", "127.0.0.3"] if host == "bucket.test" else [host]
        return [found for name in hosts for found in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", three_addresses)
    pool, reached = ConnectionPool(proxies={}), set()
    with first, socket.create_server(("127.0.0.2", port)):  # The third is down.
        for _ in range(6):
            link = pool.take(f"http://bucket.test:{port}/", fresh=True).http
            link.connect()
            reached.add(link.sock.getpeername()[0])
            link.close()
    assert reached == {"127.0.0.1", "127.0.0.2"}


def test_python_s_strict_certificate_checks_are_off(monkeypatch):
    context = ssl.create_default_context()
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(ssl, "create_default_context", lambda: context)
    tls = ConnectionPool().tls
    assert not tls.verify_flags & ssl.VERIFY_X509_STRICT
    assert tls.check_hostname


def test_macos_asks_the_system_and_still_takes_a_bundle(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "a")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert isinstance(ConnectionPool().tls, truststore.SSLContext)
    with FileServer(tmp_path, context) as server:
        with opened(server.url) as loop, pytest.raises(LayerfeedError, match="not trusted"):
            read(loop, "a")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "a"))
        with opened(server.url) as loop:
            assert read(loop, "a") == authority.cert_pem.bytes()

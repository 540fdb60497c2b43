"""Large ranges over TLS are read by obstore, and are as right as the others."""

import dataclasses
import math
import random
import ssl
import subprocess
import sys
import time

import pytest
import trustme

from layerfeed import LayerfeedError
from layerfeed.storage.network import native
from tests.support.fault_proxy import FaultProxy
from tests.support.file_server import FileServer, Response, file_response
from tests.support.stores import opened, read

SIZE = 1 << 18
DATA = random.Random(0).randbytes(1 << 24)
AUTHORITY = trustme.CA()


@pytest.fixture(autouse=True)
def _any_link_is_fast(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_SLOWEST_BYTES_PER_SECOND", 0)
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))


@pytest.fixture
def server(ram_path):
    (ram_path / "a").write_bytes(DATA)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    with FileServer(ram_path, context) as server:
        yield server


def is_native(request):
    return "object_store" in request.headers.get("User-Agent", "")


def check_reads(loop, count):
    """Read that many ranges, and return how many bytes obstore has read."""
    file = loop.run(loop.store.stat("a"))
    for offset in range(7, 7 + count * SIZE, SIZE):
        is_right = read(loop, file, offset, SIZE) == DATA[offset : offset + SIZE]
        assert is_right
    return loop.store.inner._client.native.bytes_read


@pytest.mark.parametrize("cloud", ["s3", "gcs", "azure"])
def test_each_cloud_is_read_natively(request, cloud, caplog):
    server = request.getfixturevalue(cloud)
    bucket = server.new_bucket()
    server.put(bucket, "a", DATA)
    with FaultProxy(server.port, authority=AUTHORITY) as proxy:
        is_s3 = cloud == "s3"
        options = {"endpoint_url": proxy.url} if is_s3 else server.options_through(proxy.url)
        with opened(f"{'s3' if is_s3 else server.scheme}://{bucket}", **options) as loop:
            assert check_reads(loop, 4) >= 3 * SIZE
            file = loop.run(loop.store.stat("a"))
            server.put(bucket, "a", DATA[::-1])
            with pytest.raises(LayerfeedError, match="changed"):
                read(loop, file, 0, SIZE)
    assert "slower" not in caplog.text


def test_the_query_and_the_credentials_are_sent_and_no_proxy_is_honoured(server, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    with opened(server.url.replace("://", "://me:pw@") + "?sig=a%2Fb") as loop:
        assert check_reads(loop, 3) >= 2 * SIZE
    sent = {(r.query, r.headers["Authorization"]) for r in filter(is_native, server.requests)}
    assert sent == {("sig=a%2Fb", "Basic bWU6cHc=")}


def test_a_slow_link_stays_with_the_client_that_reports_progress(server, monkeypatch):
    monkeypatch.setattr(native, "_SLOWEST_BYTES_PER_SECOND", math.inf)
    with opened(server.url) as loop:
        assert check_reads(loop, 3) == 0


def test_native_reads_do_not_make_a_small_one_look_late(server):
    def latency(request, _):
        if request.range and len(request.range) == 10:
            time.sleep(0.8)

    server.fault = latency
    with opened(server.url) as loop:
        assert check_reads(loop, 63) >= 60 * SIZE
        assert read(loop, "a", 0, 10) == DATA[:10]
    assert sum(request.range == range(10) for request in server.requests) == 1


def other_range(shift, length):
    def fault(request, _, folder):
        start = request.range.start + shift
        return file_response(folder / "a", range(start, start + length))

    return fault


def with_headers(**headers):
    def fault(_, response, __):
        changed = {name.replace("_", "-"): value for name, value in headers.items()}
        return Response(206, response.headers | changed, bytes(len(response.body)))

    return fault


FAULTS = {
    "503": lambda *_: Response(503),
    "cut": lambda _, response, __: dataclasses.replace(response, cut_at=1000),
    "stall": lambda _, response, __: dataclasses.replace(response, stall_at=1000),
    "wrong offset": other_range(-4, SIZE),
    "short range": other_range(0, 10),
    "short body": lambda _, response, __: dataclasses.replace(response, body=response.body[:10]),
    "whole file": lambda _, __, folder: file_response(folder / "a", None),
    "other version": with_headers(ETag='"other"'),
    "compressed": with_headers(Content_Encoding="br"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_bad_reply_never_reaches_the_buffer(server, kind, caplog):
    hit = []

    def once(request, response):
        if is_native(request) and not hit:
            hit.append(request)
            return FAULTS[kind](request, response, server.folder)
        return None

    server.fault = once
    with opened(server.url) as loop:
        assert check_reads(loop, 4) >= 2 * SIZE
    assert hit
    assert "slower" not in caplog.text


def test_a_server_that_refuses_obstore_alone_is_named_once(server, caplog, monkeypatch):
    monkeypatch.setattr(native, "_MOST_FAILURES", 3)
    server.fault = lambda request, _: is_native(request) and Response(403, body=b"hush")
    with opened(server.url + "?sig=hush") as loop:
        assert check_reads(loop, 8) == 0
    assert sum(map(is_native, server.requests)) < 7
    assert caplog.text.count("slower, because obstore fails") == 1
    assert "status code: 403" in caplog.text
    assert "hush" not in caplog.text


def test_secret_headers_are_not_left_to_obstore(server, caplog):
    with opened(server.url, headers={"X-Key": "hush"}) as loop:
        assert check_reads(loop, 3) == 0
    assert caplog.text.count("would send the headers ['X-Key']") == 1


@pytest.mark.parametrize("reason", ["redirects each request", "sends no ETag"])
def test_a_server_that_obstore_cannot_check_is_named_once(server, caplog, reason):
    def fault(request, response):
        if reason == "sends no ETag":
            response.headers["Last-Modified"] = response.headers.pop("ETag")
        elif not request.query:
            return Response(302, {"Location": "/a?moved"})
        return None

    server.fault = fault
    with opened(server.url) as loop:
        assert check_reads(loop, 3) == 0
    assert caplog.text.count(f"slower, because the server {reason}") == 1


PROGRAM = """
import os, sys
from layerfeed.storage.network import native
from tests.support.stores import opened, read
native._SLOWEST_BYTES_PER_SECOND = 0

def natively():
    with opened(sys.argv[1]) as loop:
        for _ in range(3):
            read(loop, "a", 0, 1 << 18)
        print(loop.store.inner._client.native.bytes_read > 0, flush=True)

natively()
if not os.fork():
    natively()
    os._exit(0)
os.wait()
with opened(sys.argv[1]) as loop:
    read(loop, "a", 0, 1 << 18)
    file = loop.run(loop.store.stat("a"))
    for _ in range(8):
        loop.submit(loop.store.read_into(file, 0, memoryview(bytearray(1 << 22))))
    read(loop, file, 0, 1)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no fork.")
def test_a_forked_child_reads_and_the_program_ends_quietly_in_mid_read(server):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, server.url]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "False"]
    (notice,) = result.stderr.splitlines()
    assert "does not survive a fork" in notice

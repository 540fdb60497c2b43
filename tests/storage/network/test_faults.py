"""Long remote runs: the right numbers or a clear error."""

import dataclasses
import itertools
import logging
import os
import shutil
import socket
import ssl
import threading
import time
import traceback
from email.utils import formatdate
from unittest.mock import patch

import fsspec
import pytest

from layerfeed import LayerfeedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.storage.network import concurrency
from layerfeed.storage.network.replies import retry_after
from tests.support.checkpoints import IDS, assert_right, weight_files, write_llama, write_tokenizer
from tests.support.fault_proxy import FaultProxy
from tests.support.file_server import FileServer, Response, file_response, silence
from tests.support.s3_server import SECRET, free_port


def halfway(field):
    return lambda _, response: dataclasses.replace(response, **{field: len(response.body) // 2})


def from_wrong_offset(server):
    def shifted(request, _):
        wanted = range(request.range.start - 4, request.range.stop - 4)
        return file_response(server.folder / request.path[1:], wanted)

    return shifted


def short_range(server):
    return lambda request, _: file_response(server.folder / request.path[1:], request.range[:10])


PASSING_FAULTS = {
    "cut": lambda _: halfway("cut_at"),
    "stall": lambda _: halfway("stall_at"),
    "500": lambda _: lambda *_: Response(500),
    "502": lambda _: lambda *_: Response(502, body=b"<html>" * 10_000),
    "503": lambda _: lambda *_: Response(503, body=b"<Error><Code>SlowDown</Code></Error>"),
    "429": lambda _: lambda *_: Response(429),
    "wrong offset": from_wrong_offset,
    "short range": short_range,
}


@pytest.mark.parametrize("kind", PASSING_FAULTS)
def test_passing_faults(stream, server, kind):
    model = stream(server.url)
    hit = server.fail(5, PASSING_FAULTS[kind](server), every=9)
    assert_right(model, server.folder)
    assert len(hit) == 5 <= model.feed.stats().retries


def test_faults_while_opening(stream, server):
    hit = server.fail(4, lambda *_: Response(500), every=2)
    assert_right(stream(server.url), server.folder)
    assert len(hit) == 4


@pytest.mark.parametrize("fault", ["cut", "stall", "500", "503", "reset"])
def test_passing_faults_on_s3(stream, tiny, s3, monkeypatch, fault):
    url = s3.upload(tiny)
    with FaultProxy(s3.port, {fault: 0.06}, stall_seconds=1) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        assert_right(stream(url), tiny)
    assert proxy.faults > 0


def test_a_cut_body_is_resumed(stream, server):
    model = stream(server.url, prefetching=False)
    hit = server.fail(1, halfway("cut_at"), every=6)
    model(input_ids=IDS[:1, :1])
    (cut,) = hit
    later = [request.range for request in server.requests if request.path == cut.path]
    assert cut.range[len(cut.range) // 2 :] in later


def test_a_straggler_gets_a_second_request_long_before_its_timeout(stream, server, caplog):
    caplog.set_level(logging.INFO, "layerfeed")
    model = stream(server.url)
    model(input_ids=IDS)
    hit = server.fail(3, halfway("stall_at"), every=7)
    assert_right(model, server.folder)
    assert len(hit) == 3
    assert "timed out" not in caplog.text


@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_every_reader_waits_out_a_rate_limit(stream, server, header):
    model, times = stream(server.url, host_memory="300kB"), []

    def limit_once(request, response):
        times.append(time.monotonic())
        return Response(429, header) if len(times) == 20 else None

    server.fault = limit_once
    assert_right(model, server.folder)
    # Requests that were already on their way may still arrive.
    assert [at for at in times if 0.5 < at - times[19] < 1] == []
    assert times[-1] - times[19] >= 1


def test_retry_after():
    assert retry_after({"ratelimit": '"api";r=9;t=3, "resolvers";r=0;t=55'}) == 55
    assert retry_after({"ratelimit": '"api";r=9;t=3', "retry-after": "2.5"}) == 2.5
    assert 80 < retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert retry_after({"retry-after": "soon"}) is None


def test_a_rate_limit_of_hours_is_an_error(stream, server):
    server.fault = lambda *_: Response(429, {"Retry-After": "86400"})
    with pytest.raises(LayerfeedError, match="rate-limited for 86400 s"):
        stream(server.url)


def test_server_that_ignores_range(stream, server):
    server.fault = lambda request, _: file_response(server.folder / request.path[1:], None)
    with pytest.raises(LayerfeedError, match="ignores Range"):
        stream(server.url)


@pytest.mark.parametrize("kind", ["500", "wrong offset", "stall"])
def test_a_lasting_fault_reaches_the_caller_and_the_next_call_is_right(
    stream, server, impatient, kind
):
    model = stream(server.url, host_memory="300kB")
    fault = silence if kind == "stall" else PASSING_FAULTS[kind](server)
    broken = weight_files(server.folder)[2].name
    server.fault = lambda request, response: broken in request.path and fault(request, response)
    with pytest.raises(LayerfeedError, match=f"Gave up on {broken}"):
        model(input_ids=IDS)
    server.fault = lambda *_: None
    assert_right(model, server.folder)


def test_a_read_ahead_that_failed_while_idle_is_tried_again(stream, server):
    model = stream(server.url)
    model(input_ids=IDS)
    pipeline = runtime_of(model).pipeline
    pipeline.lender.reset()
    server.fault = lambda *_: Response(403)
    with pipeline.lifecycle.turn():
        pipeline.lender._read_ahead([])
    assert all(read.done.wait(30) and read.error for read in pipeline.lender._queue._reads.values())
    server.fault = lambda *_: None
    assert_right(model, server.folder)


@pytest.mark.parametrize("where", ["overwritten", "renamed", "http", "s3", "memory"])
def test_two_versions_are_never_mixed(stream, server, tiny, s3, tmp_path, where):
    later = write_llama(tmp_path / "later", shard_size="200KB", seed=1)
    source = {"http": server.url, "s3": s3.upload(tiny), "memory": f"memory://{tmp_path.name}"}
    fsspec.filesystem("memory").put(str(tiny), f"/{tmp_path.name}", recursive=True)
    model = stream(source.get(where, server.folder))
    assert_right(model, tiny)
    new = weight_files(later)[2]
    s3.put(source["s3"].split("/")[2], f"model/{new.name}", new.read_bytes())
    fsspec.filesystem("memory").put(str(new), f"/{tmp_path.name}/{new.name}")
    (shutil.move if where == "renamed" else shutil.copyfile)(new, server.folder / new.name)
    if where == "renamed":
        assert_right(model, tiny)
    else:
        with pytest.raises(LayerfeedError, match=f"{new.name} changed"):
            model(input_ids=IDS)


def test_a_replaced_archive(stream, tiny, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "tar", tiny.parent, tiny.name)
    model = stream(f"tar://{tiny.name}::{archive}")
    assert_right(model, tiny)
    write_tokenizer(write_llama(tmp_path / tiny.name, shard_size="200KB", seed=1))
    shutil.make_archive(tmp_path / "model", "tar", tmp_path, tiny.name)
    with pytest.raises(LayerfeedError, match="changed"):
        model(input_ids=IDS)


def test_fsspec_backends_are_retried_and_show_no_secret(stream, server, tiny, impatient):
    shutil.make_archive(server.folder / "model", "zip", tiny.parent, tiny.name)
    source = f"zip://{tiny.name}::{server.url}/model.zip?sig=hush"
    options = {"storage_options": {"http": {"cache_type": "none"}}}
    numbers = itertools.count(1)  # The length of the log can skip a number, as requests overlap.
    server.fault = lambda request, _: next(numbers) in (9, 40, 70, 100) and Response(503)
    model = stream(source, **options)
    assert_right(model, tiny)
    assert model.feed.stats().retries > 0
    server.fault = lambda *_: Response(418)
    with pytest.raises(LayerfeedError) as error:
        model(input_ids=IDS)
    assert "sig=" + "hush" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("url", ["s3://me:hush/hush@bucket/m", "http://me:hush#1@127.0.0.1:9/m"])
def test_a_password_that_breaks_the_url_is_not_echoed(stream, url):
    with pytest.raises(LayerfeedError, match="password") as error:
        stream(url)
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "-of-"])
def test_a_denial_is_not_taken_for_absence(stream, server, name):
    server.fault = lambda request, _: name in request.path and Response(401)
    with pytest.raises(LayerfeedError, match="denied"):
        _ = stream(server.url).tokenizer


def test_a_server_that_denies_what_it_lacks(stream, server):
    server.fault = lambda _, response: response.status == 404 and Response(403)
    model = stream(server.url)
    assert_right(model, server.folder)
    server.fault = lambda *_: Response(403)
    with pytest.raises(LayerfeedError, match="denied"):
        _ = model.tokenizer


def test_short_waits_do_not_cut_the_patience(stream, server):
    model = stream(server.url, prefetching=False)
    server.fail(20, lambda *_: Response(503, {"Retry-After": "0.01"}))
    with patch("layerfeed.storage.network.patience._LONGEST_BACKOFF", 0.01):
        model(input_ids=IDS[:1, :1])
    assert_right(model, server.folder)


def test_s3_credentials_that_are_replaced_mid_run(stream, tiny, s3, monkeypatch):
    if not s3.is_minio:
        pytest.skip("moto checks no signatures")
    monkeypatch.setattr("layerfeed.storage.backends.clouds.s3_api._RECONNECT_SECONDS", 0)
    model = stream(s3.upload(tiny))
    store = runtime_of(model).pipeline.source.loop.store.inner
    store._api._s3._request_signer._credentials.secret_key = "lapsed"
    store._links.clear()
    assert_right(model, tiny)
    assert len(store._api._clients) > 1


def test_a_local_file_that_shrinks(stream, copy):
    model = stream(copy)
    os.truncate(weight_files(copy)[2], 5000)
    with pytest.raises(LayerfeedError, match="changed"):
        model(input_ids=IDS)


def test_s3_errors_are_distinct(stream, tiny, s3, monkeypatch, impatient):
    url = s3.upload(tiny)
    cases = {"s3://absent-bucket/model": "bucket 'absent-bucket' does not", f"{url}2": "no config"}
    for source, message in cases.items():
        with pytest.raises(LayerfeedError, match=message):
            stream(source)
    if s3.is_minio:  # moto checks no signatures.
        with pytest.raises(LayerfeedError, match="denied") as error:
            stream(url, storage_options={"key": "someone", "secret": "hush-hush"})
        assert "hush" not in str(error.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(LayerfeedError, match="cannot reach the S3 endpoint"):
        stream(url)


def test_a_signed_s3_url_that_expires_is_signed_again(stream, tiny, s3, monkeypatch, caplog):
    monkeypatch.setattr("layerfeed.storage.backends.clouds.s3._URL_SECONDS", 2)
    caplog.set_level(logging.DEBUG, "layerfeed")
    model = stream(s3.upload(tiny))
    store = runtime_of(model).pipeline.source.loop.store.inner
    assert_right(model, tiny)
    urls = dict(store._links)
    time.sleep(3)
    assert_right(model, tiny)
    assert store._presign
    assert not s3.is_minio or all(
        store._links[file].url != urls[file].url for file in urls if "-of-" in file.name
    )
    assert SECRET not in caplog.text
    assert "Signature" not in caplog.text


@pytest.mark.parametrize(("status", "message"), [(401, "denied"), (403, "denied"), (400, "400")])
def test_lasting_http_errors_are_not_retried_and_show_no_secret(stream, server, status, message):
    server.fault = lambda request, _: Response(status, body=request.query.encode())
    with pytest.raises(LayerfeedError, match=message) as error:
        stream(server.url.replace("://", "://me:hush@") + "?sig=hush")
    assert len({request.path for request in server.requests}) == len(server.requests) <= 2
    assert "hush" not in str(error.value)


def test_credentials_do_not_follow_a_redirect_to_another_origin(stream, server):
    with FileServer(server.folder) as front:
        front.fault = lambda request, _: Response(307, {"Location": server.url + request.path})
        options = {"headers": {"Authorization": "Bearer hush", "X-Key": "hush"}}
        assert_right(stream(front.url, storage_options=options), server.folder)
    assert all("hush" in str(request.headers) for request in front.requests)
    assert not any("hush" in str(request.headers) for request in server.requests)


@pytest.fixture
def tls_server(tiny, tmp_path):
    authority = pytest.importorskip("trustme").CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with FileServer(tiny, context) as server:
        yield server


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_certificates_are_checked(stream, tls_server, tiny, tmp_path, monkeypatch, variable):
    with pytest.raises(LayerfeedError, match="not trusted"):
        stream(tls_server.url)
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    assert_right(stream(tls_server.url), tiny)


def test_http_proxy(stream, server, monkeypatch):
    closed = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("http_proxy", server.url.replace("://", "://me:pw@"))
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    assert_right(stream(closed), server.folder)
    assert {r.headers["Proxy-Authorization"] for r in server.requests} == {"Basic bWU6cHc="}
    monkeypatch.setenv("http_proxy", closed)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_right(stream(server.url), server.folder)


def test_https_through_a_tunnel(stream, tls_server, tiny, tmp_path, monkeypatch):
    def pump(source, sink):
        with source:
            try:
                while data := source.recv(1 << 16):
                    sink.sendall(data)
            except OSError:
                pass

    def tunnel():
        while True:
            try:
                client = listener.accept()[0]
            except OSError:
                return
            tunnels.append(client.recv(1 << 16).split()[:2])
            upstream = socket.create_connection(("127.0.0.1", tls_server.port))
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for ends in ((client, upstream), (upstream, client)):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    tunnels = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert_right(stream(tls_server.url), tiny)
        listener.shutdown(socket.SHUT_RDWR)
    assert tunnels[0] == [b"CONNECT", f"127.0.0.1:{tls_server.port}".encode()]


@pytest.mark.parametrize(("saturating", "settled"), [(8, 16), (30, 36), (500, 120)])
def test_concurrency_settles_where_the_link_is_full(monkeypatch, saturating, settled):
    now, limits = [0.0], []
    monkeypatch.setattr(concurrency, "monotonic", lambda: now[0])
    window = concurrency.Concurrency()
    for _ in range(20_000):
        now[0] += 0.2 / min(window.limit, saturating)
        window.finished(1000, backlog=True)
        limits.append(window.limit)
    assert max(set(limits), key=limits.count) == settled
    before = window.limit
    window.throttled()
    window.throttled()
    assert window.limit == before // 2

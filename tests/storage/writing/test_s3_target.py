"""Writing to S3 through faults, and to servers that are stricter than MinIO."""

import random
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import trustme

from layerfeed import LayerfeedError, pack
from layerfeed.storage.destination import Destination
from layerfeed.storage.network import patience
from layerfeed.storage.writing import target
from tests.support.fault_proxy import FaultProxy, error_reply

BLOCK = 5 << 20  # The least that S3 takes.
DATA = random.Random(0).randbytes(2 * BLOCK + 1000)


def uneven_pieces():
    return (DATA[at : at + 700_001] for at in range(0, len(DATA), 700_001))


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def link(s3, authority, tmp_path, monkeypatch):
    """A destination in a new bucket, behind a proxy that serves TLS."""
    monkeypatch.setattr(target, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(patience, "_FIRST_BACKOFF", 0.001)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    bucket = s3.new_bucket()

    def stored():
        listed = s3.client.list_objects_v2(Bucket=bucket).get("Contents", [])
        objects = (s3.client.get_object(Bucket=bucket, Key=item["Key"]) for item in listed)
        return {item["Key"]: got["Body"].read() for item, got in zip(listed, objects, strict=True)}

    with FaultProxy(s3.port, authority=authority) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        url = f"s3://{bucket}/copy"
        opened = []

        def open_destination(**options):
            opened.append(Destination(url, options))
            return opened[-1]

        yield SimpleNamespace(
            proxy=proxy, url=url, bucket=bucket, open=open_destination, stored=stored
        )
        for dest in opened:
            dest.close()


def spoil_each_request(proxy, faults):
    """Spoil the first tries at every request, one by each fault. Returns the tries at each."""
    tries = {}

    def script(request):
        key = (request.method, request.target)
        tries[key] = tries.get(key, 0) + 1
        fault = faults[tries[key] - 1] if tries[key] <= len(faults) else None
        return None if isinstance(fault, bytes) and not request.body else fault

    proxy.script = script
    return tries


@pytest.mark.parametrize(
    "faults", [["lose"], ["cut", "reset", "500", "503", error_reply(400, "BadDigest")]]
)
def test_every_operation_outlasts_faults(link, faults):
    dest = link.open()
    dest.look()  # A server that has never answered gets less patience.
    tries = spoil_each_request(link.proxy, faults)
    dest.write("large", uneven_pieces())
    dest.write("small", [b"one\n", b"two"])
    dest.write("gone", [])
    dest.remove("gone")
    dest.look()
    assert dest.sizes == {"large": len(DATA), "small": 7}
    assert list(dest.lines(dest.find("small"))) == [b"one\n", b"two"]
    assert link.stored() == {"copy/large": DATA, "copy/small": b"one\ntwo"}
    # A fault costs one block, and not the file.
    blocks = [count for (_, where), count in tries.items() if "partNumber" in where]
    assert blocks == [len(faults) + 1] * 3


def test_an_outage_is_outlasted_for_as_long_as_the_user_says(link, monkeypatch):
    monkeypatch.setattr(patience, "_LONGEST_BACKOFF", 0.001)
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "600")
    dest = link.open()
    dest.look()
    tries = spoil_each_request(link.proxy, ["reset"] * 30)
    dest.write("file", [b"rows"])
    assert link.stored() == {"copy/file": b"rows"}
    assert list(tries.values()) == [31]

    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    with pytest.raises(LayerfeedError, match=r"after 2 tries.*LAYERFEED_RETRY_SECONDS.*is kept"):
        link.open().write("other", [b"rows"])


def test_a_frozen_request_is_given_up_and_sent_again(link, monkeypatch):
    # botocore's own timeout must not be what ends it.
    dest = link.open(config_kwargs={"read_timeout": 3600})
    dest.look()
    monkeypatch.setattr(dest._target._calls._patience, "silence_allowed", 0.3)
    spoil_each_request(link.proxy, ["freeze"])
    dest.write("file", [b"rows"])
    assert link.stored() == {"copy/file": b"rows"}


def test_the_bytes_of_an_upload_count_as_progress_while_they_are_sent(link, monkeypatch):
    reports = []
    monkeypatch.setattr(
        "layerfeed.storage.heartbeat.Heartbeat.report",
        lambda _, filled: reports.append((threading.current_thread().name, filled)),
    )
    link.open().write("file", [DATA[:BLOCK]])
    # The loop's thread reads the body to sign it, and others read it to send it.
    sent = [filled for thread, filled in reports if thread != "fsspecIO"]
    assert len(set(sent)) >= 16
    assert sent[-1] == BLOCK


@pytest.mark.parametrize("was_completed", [True, False])
def test_an_upload_that_the_server_no_longer_knows(link, s3, was_completed):
    """An older file of the same size must not pass for the new one."""
    s3.put(link.bucket, "copy/large", bytes(len(DATA)))
    replies = ["lose"] * was_completed + [error_reply(404, "NoSuchUpload")]
    link.proxy.script = lambda request: (
        replies.pop(0) if request.method == "POST" and "uploadId" in request.target else None
    )
    if was_completed:
        link.open().write("large", uneven_pieces())
        assert link.stored() == {"copy/large": DATA}
    else:
        with pytest.raises(LayerfeedError, match="dropped the upload"):
            link.open().write("large", uneven_pieces())
    assert not replies


def test_r2_gets_parts_of_one_length(link):
    lengths = []

    def r2(request):
        if "partNumber" in request.target:
            lengths.append(int(request.header("x-amz-decoded-content-length") or len(request.body)))
        elif request.method == "POST" and len(set(lengths[:-1])) > 1:
            message = "All non-trailing parts must have the same length."
            return error_reply(400, "InvalidPart", message)
        return None

    link.proxy.script = r2
    link.open().write("large", uneven_pieces())
    assert lengths == [BLOCK, BLOCK, 1000]
    assert link.stored() == {"copy/large": DATA}


def test_a_huge_file_gets_blocks_that_stay_within_ten_thousand(link):
    lengths = []
    link.proxy.script = lambda request: lengths.append(len(request.body))
    link.open().write("large", uneven_pieces(), size=10_000 * BLOCK + 1)
    assert max(lengths) == 6 << 20


def test_a_server_that_knows_only_content_md5(link):
    def older_server(request):
        if b"checksum" in request.head.lower() or b"aws-chunked" in request.head:
            return error_reply(403, "SignatureDoesNotMatch", "Invalid argument.")
        if request.method == "PUT" and not request.header("content-md5"):  # As with Object Lock.
            return error_reply(400, "MissingContentMD5")
        return None

    link.proxy.script = older_server
    dest = link.open()
    dest.write("small", [b"rows"])
    dest.write("large", uneven_pieces())
    assert dest.read("large", 5, 10) == DATA[5:10]
    assert link.stored() == {"copy/large": DATA, "copy/small": b"rows"}


def test_the_users_own_arguments_reach_each_object(link, s3):
    extras = {"Metadata": {"team": "a"}, "CacheControl": "no-cache", "ChecksumAlgorithm": "SHA256"}
    dest = link.open(s3_additional_kwargs=extras)
    for name, pieces in {"small": [b"rows"], "large": uneven_pieces()}.items():
        dest.write(name, pieces)
        head = s3.client.head_object(Bucket=link.bucket, Key=f"copy/{name}")
        assert {key.lower(): value for key, value in head["Metadata"].items()}["team"] == "a"
        assert head["CacheControl"] == "no-cache"


def test_a_source_that_fails_keeps_its_error_and_leaves_no_upload(link, s3):
    failure = LayerfeedError("The source is gone.")

    def pieces():
        yield DATA[: BLOCK + 1]
        raise failure

    with pytest.raises(LayerfeedError) as raised:
        link.open().write("large", pieces())
    assert raised.value is failure
    assert link.stored() == {}
    assert not s3.client.list_multipart_uploads(Bucket=link.bucket, Prefix="copy/large").get(
        "Uploads"
    )


def test_new_credentials_are_found_when_the_old_ones_expire(link, monkeypatch):
    monkeypatch.setattr("layerfeed.storage.backends.clouds.s3_api._RECONNECT_SECONDS", 0)
    refused = []

    def script(request):
        if request.method == "PUT" and request.header("x-amz-security-token") == "old":
            refused.append(request)
            return error_reply(400, "ExpiredToken")
        return (
            b"HTTP/1.1 204 OK\r\nContent-Length: 0\r\n\r\n" if request.method == "DELETE" else None
        )

    link.proxy.script = script
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SESSION_TOKEN", "old")
        dest = link.open()
        dest.remove("file")
    dest.write("file", [b"rows"])
    assert len(refused) == 1
    assert link.stored() == {"copy/file": b"rows"}


def test_a_missing_key_that_is_denied_counts_as_missing(link, s3):
    s3.put(link.bucket, "copy/secret", b"rows")
    link.proxy.script = lambda request: request.method == "HEAD" and error_reply(403, "Denied")
    dest = link.open()
    assert dest.find("absent") is None
    with pytest.raises(LayerfeedError, match="s3:GetObject"):
        dest.find("secret")


@pytest.mark.parametrize(
    ("method", "right"),
    [("GET", "s3:ListBucket"), ("PUT", "s3:PutObject"), ("DELETE", "s3:DeleteObject")],
)
def test_pack_names_a_missing_right_before_it_writes_any_weights(link, tiny, method, right):
    denial = error_reply(403, "AccessDenied")
    link.proxy.script = lambda request: request.method == method and denial
    with pytest.raises(LayerfeedError, match=right):
        pack(tiny, link.url)
    assert link.stored().keys() <= {"copy/layerfeed-unfinished.json"}
    link.proxy.script = lambda request: None
    pack(tiny, link.url)
    with closing(link.open()) as dest:
        assert dest.find("layerfeed-pack.json")

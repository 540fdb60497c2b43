"""S3 as AWS and its imitators really behave, where MinIO does not."""

import datetime
import socket
from urllib.parse import parse_qs

import pytest
import trustme

from layerfeed import LayerfeedError
from layerfeed.storage.location import Location
from layerfeed.storage.registry import open_store
from tests.support.checkpoints import assert_right
from tests.support.fault_proxy import FaultProxy, error_reply
from tests.support.file_server import FileServer, Response, file_response
from tests.support.stores import opened, read

DATA = bytes(range(256)) * 4


class Aws(FileServer):
    """A proxy that answers for AWS. Only `host` serves objects, to those who sign for `scope`."""

    def __init__(self, folder, host, region, service="s3"):
        super().__init__(folder)
        self.host, self.region, self.scope = host, region, f"/{region}/{service}/aws4_request"
        self.options = {"use_ssl": False, "config_kwargs": {"proxies": {"http": self.url}}}

    def respond(self, request):
        query = parse_qs(request.query, keep_blank_values=True)
        if "session" in query:
            lapses = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
            keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
            keys += f"<SessionToken>c</SessionToken><Expiration>{lapses.isoformat()}</Expiration>"
            body = f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>"
            return Response(200, body=body.encode())
        if request.method == "HEAD" and "/model/" not in request.path:
            return Response(403, {"x-amz-bucket-region": self.region})
        signed_for = query.get("X-Amz-Credential", [request.headers["Authorization"]])[0]
        if request.headers["Host"] != self.host or self.scope not in signed_for:
            return Response(400)
        return file_response(self.folder / request.path.partition("/model/")[2], request.range)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return tmp_path


@pytest.fixture
def _aws_by_proxy_alone(monkeypatch):
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.delenv("AWS_ENDPOINT_URL")


@pytest.mark.usefixtures("_aws_by_proxy_alone")
@pytest.mark.parametrize(
    ("bucket", "home", "host", "region", "service"),
    [
        ("new", "us-east-1", "new.s3.eu-south-1.amazonaws.com", "eu-south-1", "s3"),
        ("new", "eu-south-1", "new.s3.eu-south-1.amazonaws.com", "eu-south-1", "s3"),
        ("dot.ted", "us-east-1", "s3.eu-south-1.amazonaws.com", "eu-south-1", "s3"),
        ("new", "cn-north-1", "new.s3.cn-northwest-1.amazonaws.com.cn", "cn-northwest-1", "s3"),
        (
            *("fast--usw2-az1--x-s3", "us-west-2"),
            *("fast--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com", "us-west-2"),
            "s3express",
        ),
        (
            *("arn:aws:s3:eu-west-1:123456789012:accesspoint/door", "us-east-1"),
            *("door-123456789012.s3-accesspoint.eu-west-1.amazonaws.com", "eu-west-1", "s3"),
        ),
    ],
)
def test_presigned_urls_go_to_the_bucket_s_own_host(
    folder, monkeypatch, caplog, bucket, home, host, region, service
):
    monkeypatch.setenv("AWS_DEFAULT_REGION", home)
    with Aws(folder, host, region, service) as aws:
        aws.fault = lambda *_: len(aws.requests) == 1 and Response(500)
        with opened(f"s3://{bucket}/model", **aws.options) as loop:
            assert read(loop, "a") == DATA
    assert all("X-Amz-Signature" in request.query for request in aws.requests if request.range)
    assert "slower" not in caplog.text


def test_a_subfolder_of_a_multi_region_access_point():
    arn = "arn:aws:s3::123456789012:accesspoint/abc.mrap"
    store = open_store(Location(f"s3://{arn}/models", subfolder="one"))
    assert (store._api.bucket, store._prefix) == (arn, "models/one/")


@pytest.fixture
def proxy(s3, monkeypatch):
    with FaultProxy(s3.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


def test_a_server_that_lists_but_denies_what_it_lacks(stream, tiny, s3, proxy):
    names = {path.name for path in tiny.iterdir()}

    def deny(request):
        is_absent = request.target.rpartition("/")[2] not in names
        return request.method == "HEAD" and is_absent and error_reply(403, "AccessDenied")

    proxy.script = deny
    assert_right(stream(s3.upload(tiny)), tiny)


def test_the_slow_path_is_named_once_resumes_and_renews_credentials(
    folder, s3, proxy, monkeypatch, caplog
):
    monkeypatch.setattr("layerfeed.storage.backends.clouds.s3_api._RECONNECT_SECONDS", 0)
    faults, ranges = [], []

    def refuse_presigned(request):
        if "X-Amz-Signature" in request.target or "lapsed" in request.header("authorization"):
            return error_reply(403, "AccessDenied")
        ranges.append(request.header("range"))
        return faults.pop() if faults else None

    proxy.script = refuse_presigned
    (folder / "a").write_bytes(data := DATA * 8192)
    with opened(s3.upload(folder)) as loop:
        file = loop.run(loop.store.stat("a"))
        assert read(loop, file) == data
        faults.append("cut")
        assert read(loop, file) == data
        assert not ranges[-1].startswith("bytes=0-")
        loop.store.inner._api._s3._request_signer._credentials.access_key = "lapsed"
        assert read(loop, file, 5, 10) == data[5:15]
    assert caplog.text.count("slower, because the server refuses presigned URLs (HTTP 403)") == 1


def test_a_gateway_that_redirects_to_a_cdn_with_etags_of_its_own(folder, s3, proxy, caplog):
    url = s3.upload(folder)
    with FileServer(folder) as cdn, opened(url) as loop:
        redirect = error_reply(302, "Found", headers=f"Location: {cdn.url}/a\r\n")
        proxy.script = lambda request: "X-Amz-Signature" in request.target and redirect
        file = loop.run(loop.store.stat("a"))
        assert read(loop, file) == DATA
        proxy.script = lambda request: request.method == "GET" and error_reply(418, "Unasked")
        assert read(loop, file, 5, 10) == DATA[5:15]

        proxy.script = lambda request: "X-Amz-Signature" in request.target and redirect
        (folder / "a").write_bytes(DATA[::-1])
        s3.put(url.split("/")[2], "model/a", DATA[::-1])
        loop.store.inner._links.clear()
        with pytest.raises(LayerfeedError, match="changed"):
            read(loop, file)
    assert "slower" not in caplog.text


def test_the_ca_bundle_of_the_aws_config_file(folder, s3, tmp_path_factory, monkeypatch, caplog):
    settings, authority = tmp_path_factory.mktemp("aws"), trustme.CA()
    authority.cert_pem.write_to_path(settings / "ca.pem")
    (settings / "config").write_text(f"[default]\nca_bundle = {settings / 'ca.pem'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(settings / "config"))
    with (
        FaultProxy(s3.port, authority=authority) as proxy,
        opened(s3.upload(folder), endpoint_url=proxy.url) as loop,
    ):
        assert read(loop, "a") == DATA
    assert "slower" not in caplog.text

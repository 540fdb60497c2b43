"""gs:// and az:// against their emulators, with the real gcsfs and adlfs."""

import base64
import datetime
import json
import sys
import time

import pytest
import trustme
from fsspec.implementations.memory import MemoryFileSystem

from layerfeed import LayerfeedError
from layerfeed.storage.backends.fsspec import FsspecStore
from layerfeed.storage.files import for_each
from layerfeed.storage.location import Location
from layerfeed.storage.registry import open_store
from layerfeed.storage.testing import StoreConformance
from tests.support.checkpoints import IDS, assert_right, weight_files
from tests.support.cloud_servers import ACCOUNT, ACCOUNT_KEY, Azurite
from tests.support.fault_proxy import FaultProxy, error_reply
from tests.support.stores import opened, read

DATA = bytes(range(256)) * 4


@pytest.fixture(params=["gcs", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


def with_a_file(cloud):
    bucket = cloud.new_bucket()
    cloud.put(bucket, "model/a", DATA)
    return f"{cloud.scheme}://{bucket}/model"


class TestConformance(StoreConformance):
    @pytest.fixture(autouse=True)
    def _bucket(self, cloud, caplog):
        self.cloud, self.bucket = cloud, cloud.new_bucket()
        cloud.put(self.bucket, "a prefix too/other", b"x")
        yield
        assert not [record for record in caplog.get_records("call") if "slower" in record.message]

    def put(self, name, data):
        self.cloud.put(self.bucket, f"a prefix/{name}", data)

    def open(self):
        url = f"{self.cloud.scheme}://{self.bucket}/a prefix/"
        return open_store(Location(url, storage_options=self.cloud.options))


def test_a_range_costs_one_request_which_pins_the_version(stream, tiny, cloud):
    url, requests = cloud.upload(tiny), []
    with FaultProxy(cloud.port) as proxy:
        model = stream(url, storage_options=cloud.options_through(proxy.url), prefetching=False)
        proxy.script = requests.append
        assert_right(model, tiny)
        assert requests
        for request in requests:
            assert request.header("range")
            assert "generation=" in request.target or request.header("if-match")
        assert model.tokenizer("a").input_ids

        replaced = weight_files(tiny)[2]
        cloud.put(url.split("/")[2], f"model/{replaced.name}", bytes(replaced.stat().st_size))
        with pytest.raises(LayerfeedError, match=f"{replaced.name} changed"):
            model(input_ids=IDS)


def test_versions_are_those_that_fsspec_gives(cloud):
    """Disk caches and unfinished jobs of earlier releases hold them."""
    url = with_a_file(cloud)
    with opened(url, **cloud.options) as loop:
        by_fsspec = FsspecStore(url, **cloud.options)
        assert loop.run(loop.store.stat("a")) == loop.run(by_fsspec.stat("a"))
        loop.run(by_fsspec.aclose())


def test_a_folder_is_listed_without_those_below_it(cloud):
    url = with_a_file(cloud)
    cloud.put(url.split("/")[2], "model/deep/b", b"x")
    with opened(url, **cloud.options) as loop:
        assert loop.run(loop.store.list_folder("")) == ["a"]
        assert loop.run(loop.store.list_folder("deep")) == ["deep/b"]
        assert loop.run(loop.store.list_folder("absent")) == []


def test_another_file_system_for_the_scheme_is_used_and_named(monkeypatch, caplog):
    class Other(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Other)
    Other().pipe_file("gs://other/a", DATA)
    with opened("gs://other") as loop:
        assert read(loop, "a") == DATA
    assert caplog.text.count("Other is registered in place of gcsfs") == 1


def test_gcs_with_the_right_to_get_alone(stream, tiny, gcs):
    url = gcs.upload(tiny)
    gcs.token, gcs.may_list = "right", False
    options = gcs.options | {"token": "right", "requester_pays": "payer"}
    gcs.requests.clear()
    model = stream(url, storage_options=options)
    assert_right(model, tiny)
    assert all("/o/" in path and "userProject=payer" in path for _, path in gcs.requests)
    assert model.tokenizer("a").input_ids

    replaced = weight_files(tiny)[2]
    gcs.put(url.split("/")[2], f"model/{replaced.name}", replaced.read_bytes())
    with pytest.raises(LayerfeedError, match="changed"):
        model(input_ids=IDS)
    with pytest.raises(LayerfeedError, match=r"denied.*gcloud auth") as error:
        stream(url, storage_options=options | {"token": "hush"})
    assert "hush" not in str(error.value)


def test_a_gcs_token_that_lapses_is_renewed(gcs):
    from google.oauth2.credentials import Credentials

    url, token = with_a_file(gcs), Credentials("first")
    gcs.token = "first"
    with opened(url, **gcs.options | {"token": token}) as loop:
        assert read(loop, "a") == DATA
        gcs.token = token.token = "second"
        assert read(loop, "a") == DATA


def test_gcs_options_that_only_gcsfs_takes_are_honoured_and_named(gcs, caplog):
    url, seen = with_a_file(gcs), []
    gcs.fault = lambda request: seen.append(request.headers["X-Team"])
    with opened(url, **gcs.options, session_kwargs={"headers": {"X-Team": "a"}}) as loop:
        assert read(loop, "a") == DATA
    assert set(seen) == {"a"}
    assert caplog.text.count("slower, because only gcsfs takes session_kwargs") == 1


def test_azure_with_a_token_that_may_only_read(stream, tiny, azure, caplog):
    from azure.storage.blob import generate_container_sas

    url = azure.upload(tiny)
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    token = generate_container_sas(
        ACCOUNT, url.split("/")[2], ACCOUNT_KEY, permission="r", expiry=expiry
    )
    settings = f"BlobEndpoint={azure.url}/{ACCOUNT};SharedAccessSignature={token}"
    model = stream(url, storage_options={"connection_string": settings})
    assert_right(model, tiny)
    assert model.tokenizer("a").input_ids
    assert "slower" not in caplog.text


def test_azure_errors_are_distinct(stream, azure):
    with pytest.raises(LayerfeedError, match="container of az://absent/model does not exist"):
        stream("az://absent/model", storage_options=azure.options)
    wrong = base64.b64encode(b"hush").decode()
    settings = azure.options["connection_string"].replace(ACCOUNT_KEY, wrong)
    with pytest.raises(LayerfeedError, match=r"denied.*az login") as error:
        stream(with_a_file(azure), storage_options={"connection_string": settings})
    assert "sig=" not in str(error.value)


def test_an_azure_account_that_forbids_our_signatures_is_read_by_adlfs(azure, caplog):
    with FaultProxy(azure.port) as proxy:
        proxy.script = lambda request: "sig=" in request.target and error_reply(403, "Policy")
        with opened(with_a_file(azure), **azure.options_through(proxy.url)) as loop:
            assert read(loop, "a") == read(loop, "a") == DATA
    assert caplog.text.count("slower, because the server refuses our own requests (HTTP 403)") == 1


def test_an_azure_account_that_forbids_public_access_asks_for_credentials(azure):
    code = "PublicAccessNotPermitted"
    with FaultProxy(azure.port) as proxy:
        proxy.script = lambda _: error_reply(409, code, headers=f"x-ms-error-code: {code}\r\n")
        with (
            opened("az://container/model", **azure.options_through(proxy.url)) as loop,
            pytest.raises(LayerfeedError, match=r"denied.*az login"),
        ):
            read(loop, "a")


def test_azure_with_an_identity_over_tls(tmp_path, monkeypatch, caplog):
    """`az login` starts a program for each token, so one must serve until it is about to lapse."""
    from azure.core.credentials import AccessToken

    lifetimes = [200, 3600, 3600]

    class Identity:
        async def get_token(self, scope):
            now = int(time.time())
            claims = {"aud": scope.removesuffix("/.default"), "iss": "https://sts.windows.net/t/"}
            claims |= {"iat": now - 9, "nbf": now - 9, "exp": now + lifetimes.pop(0)}
            parts = [json.dumps(part).encode() for part in ({"alg": "RS256"}, claims, "signed")]
            token = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
            return AccessToken(token, claims["exp"])

    with Azurite(tmp_path, trustme.CA()) as azure:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        host = f"127.0.0.1:{azure.port}/{ACCOUNT}"
        options = {"account_name": ACCOUNT, "account_host": host, "credential": Identity()}
        url, names = with_a_file(azure), ["b", "c", "d"]
        for name in names:
            azure.put(url.split("/")[2], f"model/{name}", DATA)
        with opened(url, **options) as loop:
            assert read(loop, "a") == DATA
            assert len(loop.run(for_each(names, loop.store.stat))) == 3
    assert lifetimes == [3600]
    assert "slower" not in caplog.text

"""Every built-in store passes the suite that is shipped for third-party stores."""

import errno
import os
import ssl
import uuid

import fsspec
import pytest

from layerfeed.storage.location import Location
from layerfeed.storage.network.retry import RetryingStore
from layerfeed.storage.registry import open_store
from layerfeed.storage.testing import StoreConformance
from tests.support.file_server import FileServer
from tests.support.hub_server import HubServer
from tests.support.mounts import pretend_mounted


@pytest.fixture
def _folder(request, tmp_path):
    """Not a method, because `pytest --fixtures` can fail on one that several classes inherit."""
    request.instance.folder = tmp_path / "store"
    request.instance.folder.mkdir()


@pytest.mark.usefixtures("_folder")
class OnFolder(StoreConformance):
    def put(self, name, data):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(data)


class TestLocal(OnFolder):
    def open(self):
        return open_store(Location(self.folder))


class TestLocalWithShortReads(TestLocal):
    @pytest.fixture(autouse=True)
    def _short(self, monkeypatch):
        real = os.preadv
        monkeypatch.setattr(os, "preadv", lambda fd, to, at: real(fd, [to[0][:65536]], at))


class TestLocalWhereDirectReadsAreRefused(TestLocal):
    @pytest.fixture(autouse=True)
    def _refusing(self, monkeypatch):
        fcntl, real = pytest.importorskip("fcntl"), os.preadv

        def preadv(fd, buffers, offset):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(fd, buffers, offset)

        monkeypatch.setattr(os, "preadv", preadv)


class TestLocalWithTheCallsThatWindowsHas(TestLocal):
    @pytest.fixture(autouse=True)
    def _without(self, monkeypatch):
        monkeypatch.delattr(os, "preadv", raising=False)
        monkeypatch.delattr(os, "O_DIRECT", raising=False)


class TestNetworkMount(TestLocal):
    @pytest.fixture(autouse=True, params=["nfs4", "fuse.drive"])
    def _mounted(self, _folder, request, monkeypatch):
        pretend_mounted(monkeypatch, self.folder, request.param)


class TestHttp(OnFolder):
    can_list = False

    @pytest.fixture
    def tls(self):
        return None

    @pytest.fixture(autouse=True)
    def _server(self, _folder, tls):
        with FileServer(self.folder, tls) as self.server:
            yield

    def open(self):
        return open_store(Location(self.server.url))


class TestHttps(TestHttp):
    @pytest.fixture
    def tls(self, tmp_path, monkeypatch):
        authority = pytest.importorskip("trustme").CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return context


class TestRetrying(TestHttp):
    def open(self):
        return RetryingStore(super().open(), "the test server")


class TestHub(OnFolder):
    @pytest.fixture(autouse=True)
    def _server(self, _folder, hub_cache):
        with HubServer(self.folder) as self.server:
            yield

    def put(self, name, data):
        if (self.folder / name).exists():  # A commit never changes: the branch moves on.
            self.folder = self.server.commits["2" * 40] = self.folder.with_name("later")
            self.server.refs["main"] = "2" * 40
        super().put(name, data)

    def open(self):
        return open_store(Location("org/model", **self.server.options))


class TestHubBucket(OnFolder):
    @pytest.fixture(autouse=True)
    def _server(self, _folder):
        (self.folder.parent / "store too").write_bytes(b"x")
        with HubServer(self.folder) as self.server:
            self.server.buckets["org/bucket"] = self.folder.parent
            yield

    def open(self):
        return open_store(Location("hf://buckets/org/bucket/store", **self.server.options))


class TestS3(StoreConformance):
    @pytest.fixture(autouse=True)
    def _bucket(self, s3):
        self.s3, self.bucket = s3, s3.new_bucket()
        s3.put(self.bucket, "a prefix too/other", b"x")

    def put(self, name, data):
        self.s3.put(self.bucket, f"a prefix/{name}", data)

    def open(self, **options):
        return open_store(Location(f"s3://{self.bucket}/a prefix/", storage_options=options))


class TestS3WithoutPresignedUrls(TestS3):
    def open(self):
        return super().open(requester_pays=True)


class TestFsspec(StoreConformance):
    @pytest.fixture(autouse=True)
    def _root(self):
        self.root = f"memory://{uuid.uuid4()}"
        yield
        fsspec.filesystem("memory").rm(self.root, recursive=True)

    def put(self, name, data):
        fsspec.filesystem("memory").pipe_file(f"{self.root}/{name}", data)

    def open(self):
        return open_store(Location(self.root))

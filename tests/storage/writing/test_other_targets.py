"""Writing to GCS, Azure, the Hub's buckets, other file systems and a drive that cannot rename."""

import errno
import json
import random
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import HfApi

from layerfeed import LayerfeedError, pack
from layerfeed.batch.jobs.output import open_output
from layerfeed.storage.destination import Destination, options_for
from layerfeed.storage.location import Location
from layerfeed.storage.network import patience
from layerfeed.storage.writing import target
from tests.support.checkpoints import assert_right
from tests.support.fault_proxy import FaultProxy
from tests.support.hub_bucket_server import TOKEN, HubBucketServer

BLOCK = 1 << 20
DATA = random.Random(0).randbytes(2 * BLOCK + 1000)
JOB = "0123456789abcdef"


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    monkeypatch.setattr(target, "BLOCK_BYTES", BLOCK)
    monkeypatch.setattr(patience, "_FIRST_BACKOFF", 0.001)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    if not hasattr(HfApi, "batch_bucket_files"):
        pytest.skip("This huggingface_hub has no buckets.")
    with HubBucketServer(tmp_path / "storage") as server:
        monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", server.storage)
        yield server


@pytest.fixture(params=["gcs", "azure", "hub"])
def place(request):
    """A new bucket, and the options that reach it through a proxy."""
    server = request.getfixturevalue(request.param)
    with FaultProxy(server.port) as proxy:
        if request.param == "hub":
            url, options = "hf://buckets/org/bucket", {"endpoint": proxy.url, "token": TOKEN}
        else:
            url = f"{server.scheme}://{server.new_bucket()}"
            options = server.options_through(proxy.url)
        yield SimpleNamespace(url=url, options=options, proxy=proxy)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def row(index):
    return json.dumps({"id": f"batch_req_v1_{JOB}_{index}", "error": None}).encode() + b"\n"


@pytest.mark.parametrize("service", ["gcs", "azure"])
def test_a_packed_copy_runs_and_unpacks(stream, tiny, tmp_path, request, service):
    cloud = request.getfixturevalue(service)
    url = f"{cloud.scheme}://{cloud.new_bucket()}/packed"
    for _ in range(2):  # The second run reads the copy to check it.
        pack(tiny, url, storage_options=cloud.options)
    assert_right(stream(url, storage_options=cloud.options), tiny)
    pack(url, f"{url}-back", unpack=True, storage_options=cloud.options)
    with closing(Destination(f"{url}-back", cloud.options)) as back:
        back.look()
        assert {name: back.read(name) for name in back.sizes} == contents(tiny)


def test_a_batch_output_resumes_and_is_joined(place):
    url = f"{place.url}/out.jsonl"
    with closing(open_output(url, place.options, JOB, total=3)) as output:
        output.save([row(0), row(2)])
    with closing(open_output(url, place.options, JOB, total=3)) as output:
        assert list(output.saved) == [1, 0, 1]
        output.save([row(1)])
        output.finish()
    with closing(Destination(place.url, place.options)) as bucket:
        bucket.look()
        assert list(bucket.sizes) == ["out.jsonl"]
        assert bucket.read("out.jsonl") == row(0) + row(2) + row(1)


def test_writes_whose_answers_are_lost(place):
    """Every other write loses its answer, so that each is sent at least twice."""
    writes = []

    def lose_every_other(request):
        if request.is_write:
            writes.append(request)
            return "lose" if len(writes) % 2 else None
        return None

    with closing(Destination(f"{place.url}/copy", place.options)) as dest:
        dest.look()
        place.proxy.script = lose_every_other
        dest.write("large", [DATA[:700_001], DATA[700_001:]])
        dest.write("gone", [b"rows"])
        dest.remove("gone")
        place.proxy.script = lambda request: None
        dest.look()
        assert dest.sizes == {"large": len(DATA)}
        assert dest.read("large") == DATA
    is_through_xet = place.url.startswith("hf:")
    blocks = [request for request in writes if len(request.body) == BLOCK]
    assert len(writes) >= 6
    assert len(blocks) == (0 if is_through_xet else 2 * 2)


def test_a_file_is_not_taken_for_a_folder_nor_a_folder_for_a_file(place):
    with closing(Destination(place.url, place.options)) as bucket:
        bucket.write("folder/file", [b"rows"])
        bucket.write("folder-2", [b"rows"])
        assert bucket.files_in("folder") == {"file": 4}
        assert bucket.find("fold") is None
        with pytest.raises(LayerfeedError, match="is a folder"):
            bucket.find("folder")
    with (
        closing(Destination(f"{place.url}/folder-2", place.options)) as dest,
        pytest.raises(LayerfeedError, match="is a file"),
    ):
        dest.look()


@pytest.mark.parametrize("service", ["gcs", "azure"])
def test_a_refusal_names_the_right(request, service):
    cloud = request.getfixturevalue(service)
    refusal = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\n{}"
    with FaultProxy(cloud.port) as proxy:
        proxy.script = lambda request: request.is_write and refusal
        url = f"{cloud.scheme}://{cloud.new_bucket()}/out.jsonl"
        with pytest.raises(LayerfeedError, match="credentials that may write"):
            open_output(url, cloud.options_through(proxy.url), JOB, total=1)


def test_packing_to_the_hub_with_a_token(tiny, tmp_path, hub):
    url, options = "hf://buckets/org/bucket/packed", {"dest_options": {"endpoint": hub.url}}
    with pytest.raises(LayerfeedError, match="pass a token"):
        pack(tiny, url, **options)
    pack(tiny, url, token=TOKEN, **options)
    pack(tiny, tmp_path / "packed")
    stored = {name.removeprefix("packed/"): content for name, (_, content) in hub.files.items()}
    assert stored == contents(tmp_path / "packed")
    with pytest.raises(LayerfeedError, match="is a repository"):
        pack(tiny, "hf://org/model", token=TOKEN, **options)


def test_a_token_that_may_only_read_is_refused_at_the_start(hub):
    refusal = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\n{}"
    with FaultProxy(hub.port) as proxy:
        proxy.script = lambda request: "write-token" in request.target and refusal
        options = {"endpoint": proxy.url, "token": TOKEN}
        with pytest.raises(LayerfeedError, match="a token that may write"):
            open_output("hf://buckets/org/bucket/out.jsonl", options, JOB, total=1)


def test_options_go_only_to_the_service_that_they_are_for():
    keys = {"key": "k", "token": "session"}
    from_s3 = Location("s3://bucket/model", token="hf_token", storage_options=keys)
    assert options_for("s3a://bucket/out", from_s3) == keys
    assert options_for("gs://bucket/out", from_s3) == {}
    assert options_for("hf://buckets/org/bucket/out", from_s3) == {"token": "hf_token"}
    for source in ("org/model", "hf://org/model", "file:///model"):
        assert options_for("s3://bucket/out", Location(source, storage_options=keys)) == keys
    from_the_hub = Location("hf://org/model", storage_options={"token": "hf_token"})
    assert options_for("s3://bucket/out", from_the_hub) == {}


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "layerfeed.storage.writing.gcs", raising=False)
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(LayerfeedError, match=r"layerfeed\[gcs\]"):
        Destination("gs://bucket/copy", {})


def test_a_file_system_whose_connection_broke_is_opened_again(monkeypatch):
    broken = []
    pipe_file = MemoryFileSystem.pipe_file

    def break_the_first(files, *arguments):
        if not broken or broken[0] is files:
            broken.append(files)
            raise ConnectionResetError
        pipe_file(files, *arguments)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", break_the_first)
    with closing(Destination("memory://broken-once", {})) as dest:
        dest.write("small", [b"rows"])
        dest.write("large", [DATA])
        dest.look()
        assert {name: dest.read(name) for name in dest.sizes} == {"small": b"rows", "large": DATA}
    assert len(broken) == 1


def test_a_drive_that_cannot_rename_or_delete(tiny, tmp_path, s3, monkeypatch):
    """Mountpoint for S3 is one. The bucket's URL then works, despite the file that was left."""

    def refuse(number):
        def call(*_, **__):
            raise OSError(number, "refused")

        return call

    with monkeypatch.context() as mountpoint:
        mountpoint.setattr(Path, "replace", refuse(errno.ENOSYS))
        mountpoint.setattr(Path, "unlink", refuse(errno.EPERM))
        with pytest.raises(LayerfeedError, match=r"cannot rename.*s3://"):
            pack(tiny, tmp_path / "packed")
    (left,) = contents(tmp_path / "packed")
    url = s3.upload(tmp_path / "packed")
    pack(tiny, url)
    with closing(Destination(url, {})) as dest:
        assert dest.find("layerfeed-pack.json")
        assert not dest.find(left)

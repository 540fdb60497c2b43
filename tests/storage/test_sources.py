"""A model from each kind of source."""

import json
import shutil
import tempfile

import fsspec
import pytest

from layerfeed import LayerfeedError
from layerfeed.storage import FileInfo, TransientError, register_store, registry
from tests.support.checkpoints import assert_right, weight_bytes
from tests.support.s3_server import KEY, SECRET


class FolderStore:
    """What a third party would write. Its first read fails."""

    def __init__(self, url, *, folder):
        self.folder, self.warm = folder / url.partition("://")[2], False

    async def list(self):
        raise NotImplementedError

    async def stat(self, name):
        return FileInfo(name, (self.folder / name).stat().st_size, "1")

    async def read_into(self, file, offset, buffer):
        if not self.warm:
            self.warm = True
            buffer[:] = b"\xff" * len(buffer)
            raise TransientError("warming up")
        buffer[:] = (self.folder / file.name).read_bytes()[offset : offset + len(buffer)]

    async def aclose(self):
        pass


def test_s3_by_environment_writes_no_weights(stream, tiny, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = stream(s3.upload(tiny))
    assert_right(model, tiny)
    assert model.tokenizer("a")["input_ids"]
    written = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 0 < written < weight_bytes(tiny) / 20
    model.feed.close()
    assert list(tmp_path.iterdir()) == []


def test_s3_by_storage_options(stream, tiny, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = {"key": KEY, "secret": SECRET, "client_kwargs": {"endpoint_url": s3_server.url}}
    url = s3_server.upload(tiny, prefix="odd +key/é%20#1")
    assert_right(stream(url, storage_options=options), tiny)


@pytest.mark.parametrize("options", [{}, {"anon": True}])
def test_public_bucket_that_cannot_be_listed(stream, tiny, s3, monkeypatch, options):
    url = s3.upload(tiny)
    bucket = url.split("/")[2]
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket}/*"}],
    }
    s3.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    if not s3.is_minio:  # moto goes by ACLs.
        for path in tiny.iterdir():
            s3.client.put_object_acl(Bucket=bucket, Key=f"model/{path.name}", ACL="public-read")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    model = stream(url, storage_options=options)
    assert_right(model, tiny)
    assert model.tokenizer.chat_template


def test_http_keeps_the_query_and_the_headers(stream, server):
    model = stream(f"{server.url}/?sig=hush", storage_options={"headers": {"X-Key": "k"}})
    assert_right(model, server.folder)
    assert {(r.query, r.headers["X-Key"]) for r in server.requests} == {("sig=hush", "k")}
    assert "hush" not in model.name_or_path


def test_memory(stream, tiny):
    fsspec.filesystem("memory").put(str(tiny), "/tiny", recursive=True)
    assert_right(stream("memory://tiny"), tiny)


def test_chained_url(stream, tiny, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "zip", tiny.parent, tiny.name)
    assert_right(stream(f"zip://{tiny.name}::{archive}"), tiny)


def test_store_registered_in_code(stream, tiny, monkeypatch):
    monkeypatch.setattr(registry, "_factories", {})
    register_store("mine", FolderStore)
    model = stream(f"mine://{tiny.name}", storage_options={"folder": tiny.parent})
    assert_right(model, tiny)
    assert model.feed.stats().retries == 1


def test_store_registered_by_entry_point(stream, tiny, tmp_path, monkeypatch):
    (about := tmp_path / "plugin-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[layerfeed.stores]\nplug = {__name__}:FolderStore\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert_right(stream(f"plug://{tiny.name}", storage_options={"folder": tiny.parent}), tiny)


@pytest.mark.parametrize(
    ("source", "message"),
    [("nonesuch://a/b", "register_store"), ("/no/such/folder", "does not exist"), ("", "empty")],
)
def test_bad_sources(stream, source, message):
    with pytest.raises(LayerfeedError, match=message):
        stream(source)

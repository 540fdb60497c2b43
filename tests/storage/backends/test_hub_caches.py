"""Hub models that are on the disk already, in the Hub cache or in the disk cache."""

import hashlib
import json
import shutil
from contextlib import closing

import huggingface_hub
import pytest
import torch

from layerfeed import LayerfeedError, pack
from layerfeed.cli.main import main
from layerfeed.models.running.feed import runtime_of
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from tests.support.checkpoints import (
    IDS,
    assert_right,
    reference_logits,
    weight_files,
    write_llama,
)
from tests.support.file_server import Response, file_response
from tests.support.hub_server import COMMIT, HubServer, xet_hash
from tests.support.mounts import pretend_mounted

LATER = "2" * 40
EVERY_TOKEN = torch.arange(320).view(10, 32)


@pytest.fixture
def hub(copy, hub_cache):
    (copy / "README.md").write_text("A model.")
    with HubServer(copy) as hub:
        yield hub


@pytest.fixture
def cached(stream, hub, tmp_path):
    options = {"disk_cache": "1GB", "cache_dir": tmp_path / "cache", "exact": True, **hub.options}
    return lambda **more: stream("org/model", **options | more)


def download(hub, names=None, **options):
    """Fill a Hub cache with the Hub's own library."""

    def without_the_cdn(request, response):
        if response.status != 302:
            return None
        whole = file_response(hub.folder / request.path.rpartition("/")[2], request.range)
        whole.headers |= {"X-Repo-Commit": COMMIT, "ETag": response.headers["X-Linked-Etag"]}
        return whole

    hub.fault = without_the_cdn
    for name in names or [path.name for path in hub.folder.iterdir()]:
        huggingface_hub.hf_hub_download("org/model", name, endpoint=hub.url, **options)
    hub.fault = lambda *_: None


def commit(hub, tmp_path):
    """Move the branch to a commit that changes the README alone."""
    later = hub.commits[LATER] = shutil.copytree(hub.folder, tmp_path / "later")
    (later / "README.md").write_text("A better model.")
    hub.refs["main"] = LATER
    return later


def fetched(hub):
    return {request.path.rpartition("/")[2] for request in hub.cdn.requests}


@pytest.mark.parametrize("layout", ["blobs", "no links", "shared blobs"])
def test_only_what_a_later_commit_changed_is_fetched(stream, hub, hub_cache, tmp_path, layout):
    if layout == "shared blobs":
        for path in weight_files(hub.folder):
            name = xet_hash(path.read_bytes())
            (hub_cache / "blobs" / name[:2]).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, hub_cache / "blobs" / name[:2] / name)
    else:
        download(hub)
    if layout == "no links":  # As the library leaves it on Windows.
        for link in hub_cache.glob("*/snapshots/*/*"):
            link.resolve().replace(link)
    later = commit(hub, tmp_path)
    changed = weight_files(later)[1]
    shutil.copy(write_llama(tmp_path / "b", shard_size="200KB", seed=1) / changed.name, changed)
    assert changed.stat().st_size == (hub.folder / changed.name).stat().st_size
    assert_right(stream("org/model", **hub.options), later)
    assert fetched(hub) == {changed.name}


def test_a_model_in_the_disk_cache_runs_offline_on_new_input(cached, hub, monkeypatch, caplog):
    def fingerprint(model):
        return runtime_of(model).fingerprint.digest(runtime_of(model).pipeline.reader)

    cached()(IDS)
    hub.requests.clear()
    hub.cdn.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for host_memory in ("min", "auto"):
        model = cached(host_memory=host_memory)
        assert torch.equal(model(EVERY_TOKEN).logits, reference_logits(hub.folder, EVERY_TOKEN))
        assert model.tokenizer.chat_template
        assert fingerprint(model) == fingerprint(cached(local_files_only=True))
    assert hub.requests == hub.cdn.requests == []
    assert "every token" not in caplog.text


def test_a_read_that_was_resumed_is_whole_offline(cached, hub):
    cut = []

    def cut_once(request, response):
        if request.method == "GET" and request.path.endswith("/config.json") and not cut:
            response.cut_at = 10
            cut.append(request)

    hub.fault = cut_once
    cached()(IDS)
    assert cut
    assert_right(cached(local_files_only=True), hub.folder)


@pytest.mark.parametrize("service", ["gs", "s3"])
def test_a_cloud_s_token_does_not_go_to_the_hub(hub, monkeypatch, service):
    """gcsfs and s3fs have an option of that name too."""
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    model = Location(f"{service}://bucket/model", storage_options={"token": "hush"})
    with closing(StoreLoop(model.beside("org/model"))) as draft:
        draft.run(draft.store.stat("config.json"))
    assert not any("hush" in str(request.headers) for request in hub.requests)


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_a_cached_gated_model_opens_without_a_token(stream, hub, caplog, revision):
    download(hub, ["README.md", "config.json"])
    hub.gate_token = "hf_secret"
    with pytest.raises(LayerfeedError, match="is gated"):
        stream("org/model", revision=revision, **hub.options)
    download(hub, token="hf_secret")
    model = stream("org/model", revision=revision, **hub.options)
    assert_right(model, hub.folder)
    assert model.tokenizer.chat_template
    assert f"refuses access to org/model, so its cached commit {COMMIT}" in caplog.text


def test_a_blob_that_was_cut_short_is_not_used(stream, hub, hub_cache, tmp_path):
    download(hub)
    commit(hub, tmp_path)
    cut = weight_files(hub.folder)[0]
    (blob,) = hub_cache.glob(f"*/blobs/{hashlib.sha256(cut.read_bytes()).hexdigest()}")
    blob.write_bytes(blob.read_bytes()[:-1])
    assert_right(stream("org/model", **hub.options), hub.folder)
    assert fetched(hub) == {cut.name}


def test_cache_dir_is_a_hub_cache_and_the_place_of_the_disk_cache(cached, hub, tmp_path):
    remote, usual, *others = (path.name for path in weight_files(hub.folder))
    download(hub, ["config.json", *others], cache_dir=tmp_path / "cache")
    download(hub, [usual])
    assert_right(cached(), hub.folder)
    assert fetched(hub) == {remote}
    assert list(tmp_path.glob("cache/layerfeed-cache-v1/*/*.range"))
    assert_right(cached(local_files_only=True), hub.folder)


def test_cache_dir_offline(stream, hub, tmp_path):
    download(hub, cache_dir=tmp_path / "models")
    download(hub, ["README.md"])
    model = stream("org/model", cache_dir=tmp_path / "models", local_files_only=True)
    assert_right(model, hub.folder)
    assert model.tokenizer.chat_template


def test_a_hub_cache_on_a_mount_is_remote(cached, hub, hub_cache, monkeypatch):
    download(hub)
    pretend_mounted(monkeypatch, hub_cache, "nfs")
    assert_right(cached(), hub.folder)
    assert_right(model := cached(local_files_only=True), hub.folder)
    assert model.feed.stats().bytes_read == 0 < model.feed.stats().bytes_from_cache
    assert not fetched(hub)


def test_a_pack_that_the_first_release_began_resumes(stream, hub, tmp_path):
    """That release took the commit for the version of every file."""
    pack("org/model", packed := tmp_path / "packed", **hub.options)
    manifest = json.loads((packed / "layerfeed-pack.json").read_text())
    names = sorted([*manifest["packed"], *manifest["plain"]])
    files = [(name, (hub.folder / name).stat().st_size, COMMIT) for name in names]
    job = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    journal = {"format": "layerfeed-unfinished", "version": 1, "job": f"pack {job}"}
    (packed / "layerfeed-unfinished.json").write_text(json.dumps(journal))
    (packed / "layerfeed-pack.json").unlink()
    pack("org/model", packed, **hub.options)
    assert_right(stream(packed), hub.folder)


def test_the_disk_cache_outlasts_a_commit(cached, hub, tmp_path):
    assert_right(cached(), hub.folder)
    commit(hub, tmp_path)
    assert_right(model := cached(), hub.folder)
    assert model.feed.stats().bytes_read == 0


def test_offline_a_snapshot_without_weights_does_not_hide_the_disk_cache(cached, hub, tmp_path):
    download(hub, ["config.json", "tokenizer.json"])
    later = hub.commits[LATER] = write_llama(tmp_path / "later", seed=1)
    hub.refs["main"] = LATER
    assert_right(cached(), later)
    assert_right(cached(local_files_only=True), later)


def test_a_packed_model_runs_from_the_disk_cache_if_the_hub_is_down(
    cached, hub, tmp_path, monkeypatch, caplog
):
    pack(hub.folder, tmp_path / "packed")
    hub.commits[COMMIT] = tmp_path / "packed"
    cached()(IDS)
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    hub.fault = lambda *_: Response(502)
    assert torch.equal(cached()(EVERY_TOKEN).logits, reference_logits(hub.folder, EVERY_TOKEN))
    assert "The Hub cannot be reached" in caplog.text


def test_offline_what_is_not_kept_is_named(cached, hub, tmp_path):
    assert_right(cached(disk_cache="300kB"), hub.folder)
    with pytest.raises(LayerfeedError, match="disk_cache that holds the whole model"):
        cached(local_files_only=True)
    cached()
    with pytest.raises(LayerfeedError, match="neither the Hub cache nor the disk cache"):
        cached(local_files_only=True)(IDS)
    assert_right(cached(), hub.folder)
    assert_right(cached(local_files_only=True), hub.folder)
    (record,) = tmp_path.rglob("offline-v1.zip")
    record.write_bytes(record.read_bytes().replace(b"LlamaFor", b"LlamaFox"))
    with pytest.raises(LayerfeedError, match="disk_cache that holds the whole model"):
        cached(local_files_only=True)


def test_the_record_counts_against_the_budget_and_is_cleared(cached, stream, hub, server, tmp_path):
    def disk_use():
        return sum(path.stat().st_blocks * 512 for path in (tmp_path / "cache").rglob("*"))

    assert_right(cached(), hub.folder)
    assert main(["cache", "clear", "org/model", "--cache-dir", str(tmp_path / "cache")]) == 0
    assert not list(tmp_path.rglob("offline-v1.zip"))
    assert_right(cached(), hub.folder)
    assert_right(stream(server.url, disk_cache="400kB", cache_dir=tmp_path / "cache"), hub.folder)
    assert disk_use() <= 400_000

"""Models on the Hub, and in its cache."""

import contextlib
import hashlib
import json
import logging
import shutil
from collections import Counter

import huggingface_hub
import pytest

from layerfeed import LayerfeedError
from layerfeed.storage.backends.hub.client import HubClient
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.network.replies import Reply
from tests.support.checkpoints import IDS, assert_right, weight_files, write_llama
from tests.support.file_server import Response, file_response
from tests.support.hub_server import COMMIT, HubServer


@pytest.fixture
def hub(copy, hub_cache):
    with HubServer(copy) as hub:
        yield hub


def put_in_cache(hub_cache, files):
    repo = hub_cache / "models--org--model"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    for number, path in enumerate(files):
        shutil.copy(path, repo / "blobs" / str(number))
        (repo / "snapshots" / COMMIT / path.name).symlink_to(f"../../blobs/{number}")


def test_each_file_is_resolved_once_and_the_token_stays_at_the_hub(stream, hub, hub_cache):
    hub.gate_token = "hf_secret"
    assert_right(stream("org/model", token="hf_secret", **hub.options), hub.folder)
    resolved = [request for request in hub.requests if "-of-" in request.path]
    assert len(resolved) == len(weight_files(hub.folder))
    assert not any(request.range for request in resolved)
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}
    assert not hub_cache.exists()


def test_an_expired_url_is_renewed_and_never_logged(stream, hub, caplog):
    caplog.set_level(logging.DEBUG)
    model = stream("org/model", token="hf_secret", **hub.options)
    assert_right(model, hub.folder)
    hub.cdn.signature = "second-secret-signature"
    assert_right(model, hub.folder)
    assert "secret" not in caplog.text


def test_a_branch_that_moves_changes_nothing(stream, hub, tmp_path):
    model = stream("org/model", **hub.options)
    hub.commits["2" * 40] = write_llama(tmp_path / "later", shard_size="200KB", seed=1)
    hub.refs["main"], hub.cdn.signature = "2" * 40, "another"
    assert_right(model, hub.folder)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("org/model", {"revision": "refs/pr/3", "subfolder": "inner"}),
        ("hf://org/model@refs/pr/3/inner", {}),
        (f"hf://org/model@{'3' * 40}", {"subfolder": "inner"}),
    ],
)
def test_revision_and_subfolder(stream, hub, tmp_path, source, options):
    other = write_llama(tmp_path / "other" / "inner", seed=1)
    hub.commits["3" * 40], hub.refs["refs/pr/3"] = other.parent, "3" * 40
    assert_right(stream(source, **options, **hub.options), other)


def test_files_in_the_hub_cache_are_not_fetched(stream, hub, hub_cache):
    cached, *others = weight_files(hub.folder)
    put_in_cache(hub_cache, [cached])
    assert_right(stream("org/model", **hub.options), hub.folder)
    fetched = {request.path.rpartition("/")[2] for request in hub.cdn.requests}
    assert fetched == {path.name for path in others}


def test_a_partial_download_by_the_hubs_own_library_is_used(stream, hub, hub_cache):
    """It leaves the cache as that library lays it out, with a note of the files that it lacks."""

    def answer_as_the_hub_does(request, response):
        if "/tree/" in request.path:
            paths = hub.folder.iterdir()
            files = [{"type": "file", "path": p.name, "size": 1, "oid": COMMIT} for p in paths]
            return Response(200, body=json.dumps(files).encode())
        if "/revision/" in request.path:
            response.body = json.dumps({"id": "org/model", **json.loads(response.body)}).encode()
        if response.status == 302:  # Some releases take a CDN on the same host for the Hub itself.
            response = file_response(cached, request.range)
            response.headers["X-Repo-Commit"] = COMMIT
        response.headers["X-Linked-Etag"] = hashlib.sha256(request.path.encode()).hexdigest()
        return response

    cached, *others = weight_files(hub.folder)
    hub.fault = answer_as_the_hub_does
    huggingface_hub.snapshot_download("org/model", endpoint=hub.url, allow_patterns=cached.name)
    hub.fault = lambda *_: None
    hub.cdn.requests.clear()
    assert_right(stream("org/model", **hub.options), hub.folder)
    fetched = {request.path.rpartition("/")[2] for request in hub.cdn.requests}
    assert fetched == {path.name for path in others}


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_offline_with_a_subfolder_and_no_config_above_it(stream, tiny, hub_cache, revision):
    put_in_cache(hub_cache, [])
    options = {"revision": revision, "subfolder": "inner", "local_files_only": True}
    with pytest.raises(LayerfeedError, match="not in the Hub cache"):
        stream("org/model", **options)
    shutil.copytree(tiny, hub_cache / "models--org--model" / "snapshots" / COMMIT / "inner")
    model = stream("org/model", **options)
    assert_right(model, tiny)
    assert model.tokenizer.chat_template


def test_offline(stream, hub, hub_cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(LayerfeedError, match="HF_HUB_OFFLINE"):
        stream("org/model", **hub.options)
    put_in_cache(hub_cache, hub.folder.iterdir())
    model = stream("org/model", **hub.options)
    assert_right(model, hub.folder)
    assert model.tokenizer.chat_template
    assert hub.requests == []


@pytest.mark.parametrize("failures", [1, 10**6])
def test_the_cached_branch_is_a_last_resort(
    stream, hub, hub_cache, tmp_path, caplog, impatient, failures
):
    put_in_cache(hub_cache, hub.folder.iterdir())
    later = hub.commits["2" * 40] = write_llama(tmp_path / "later", seed=1)
    hub.refs["main"] = "2" * 40
    hub.fault = lambda *_: Response(502) if len(hub.requests) <= failures else None
    model = stream("org/model", **hub.options)
    assert_right(model, later if failures == 1 else hub.folder)
    assert (COMMIT in caplog.text) == (failures > 1)
    assert failures == 1 or model.tokenizer.chat_template


def test_hf_endpoint(stream, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    assert_right(stream("org/model"), hub.folder)


@pytest.mark.parametrize(
    ("source", "gate", "message"),
    [
        ("org/typo", None, "was not found"),
        ("hf://org/model@typo", None, "no revision 'typo'"),
        ("org/model", "hf_secret", "gated.*HF_TOKEN"),
    ],
)
def test_errors_are_distinct_and_not_retried(stream, hub, source, gate, message):
    hub.gate_token = gate
    with pytest.raises(LayerfeedError, match=message):
        stream(source, **hub.options)
    assert len(hub.requests) <= 2


def test_a_cdn_that_refuses_new_links_for_a_while(stream, hub):
    model = stream("org/model", **hub.options)
    refusals = Counter()

    def refuse_three_times(request, _):
        asked = (request.path, request.range)
        refusals[asked] += 1
        return Response(403) if asked == next(iter(refusals)) and refusals[asked] <= 3 else None

    hub.cdn.fault = refuse_three_times
    assert_right(model, hub.folder)
    assert next(iter(refusals.values())) > 3


def test_a_cdn_that_keeps_refusing_does_not_blame_the_token(stream, hub, monkeypatch):
    monkeypatch.setenv("LAYERFEED_RETRY_SECONDS", "0")
    hub.cdn.fault = lambda *_: Response(403)
    with pytest.raises(LayerfeedError, match=r"CDN.*403") as raised:
        stream("org/model", **hub.options)
    assert "credentials" not in str(raised.value)


@pytest.mark.parametrize("is_the_hub", [True, False])
def test_the_token_follows_a_mirrors_redirect_to_the_hub_alone(
    stream, hub, server, monkeypatch, is_the_hub
):
    hub.gate_token = "hf_secret"
    server.fault = lambda request, _: Response(308, {"Location": hub.url + request.path})
    options = {"token": "hf_secret", "storage_options": {"endpoint": server.url}}
    if is_the_hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        assert_right(model := stream("org/model", **options), hub.folder)
        assert model.tokenizer.chat_template
    else:
        with pytest.raises(LayerfeedError, match="gated"):
            stream("org/model", **options)
        assert {request.headers["Authorization"] for request in hub.requests} == {None}
    assert not any(request.headers["Authorization"] for request in hub.cdn.requests)


def test_which_hosts_are_the_hub():
    client = HubClient("https://mirror.example", False, Reply.error)  # It makes no request.
    assert all(client.is_hub(f"https://{host}/a") for host in ("huggingface.co", "hf.co"))
    others = ["http://huggingface.co", "https://cas-bridge.xethub.hf.co", "https://hf.co.example"]
    assert not any(map(client.is_hub, others))


@pytest.mark.parametrize(
    "source",
    ["hf://buckets/org/bucket/copy", "https://huggingface.co/buckets/org/bucket/tree/copy"],
)
def test_a_bucket_costs_one_lookup_a_file_and_one_request_a_range(stream, hub, source):
    hub.buckets["org/bucket"], hub.gate_token = hub.folder.parent, "hf_secret"
    with pytest.raises(LayerfeedError, match="private, pass token="):
        stream(source, **hub.options)
    model = stream(source, token="hf_secret", host_memory="auto", **hub.options)
    lookups = [request.path for request in hub.requests]
    assert not any(path.startswith("/api/") for path in lookups)
    assert sum("-of-" in path for path in lookups) == len(weight_files(hub.folder))
    on_opening, before = len(hub.cdn.requests), model.feed.stats()
    assert_right(model, hub.folder)
    after = model.feed.stats()
    assert len(hub.requests) == len(lookups)
    ranges = len(hub.cdn.requests) - on_opening
    assert 0 < ranges <= after.requests - before.requests + after.retries
    assert model.tokenizer.chat_template
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}


def test_a_file_that_is_replaced_in_a_bucket_is_never_mixed(stream, hub, tiny):
    hub.buckets["org/bucket"] = hub.folder
    model = stream("hf://buckets/org/bucket", **hub.options)
    assert model.tokenizer.chat_template
    hub.cdn.signature = "second"
    assert_right(model, tiny)
    write_llama(hub.folder, shard_size="200KB", seed=1)
    assert_right(model, tiny)
    hub.cdn.signature = "third"
    with pytest.raises(LayerfeedError, match="changed after"):
        model(IDS)


def test_the_hubs_own_library_gives_a_buckets_files_the_same_versions(hub):
    """Disk caches of the first release have the versions that it gave, so they stay valid."""
    hub.buckets["org/bucket"] = hub.folder
    api = huggingface_hub.HfApi(endpoint=hub.url)
    if not hasattr(api, "list_bucket_tree"):
        pytest.skip("This huggingface_hub has no buckets.")
    listed = {file.path: file.xet_hash for file in api.list_bucket_tree("org/bucket")}
    with contextlib.closing(StoreLoop(Location("hf://buckets/org/bucket", **hub.options))) as loop:
        names = loop.run(loop.store.list())
        assert {name: loop.run(loop.store.stat(name)).version for name in names} == listed
    assert len(listed) == len(list(hub.folder.iterdir()))


@pytest.mark.parametrize(
    ("options", "message"), [({}, "was not found"), ({"local_files_only": True}, "forbids")]
)
def test_a_bucket_that_cannot_be_read(stream, hub, options, message):
    with pytest.raises(LayerfeedError, match=message):
        stream("hf://buckets/org/typo", **hub.options, **options)


def test_the_token_reaches_fsspec_for_a_dataset(stream, hub):
    with pytest.raises(LayerfeedError):
        stream("hf://datasets/org/absent", token="hf_secret", **hub.options)
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_secret"}

"""Models on the Hub, and in its cache."""

import hashlib
import json
import logging
import shutil

import huggingface_hub
import pytest

from layerfeed import LayerfeedError
from tests.support.checkpoints import assert_right, weight_files, write_llama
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

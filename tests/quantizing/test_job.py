"""Quantizing between stores, with interruptions, and onto what is there already."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from layerfeed import LayerfeedError, pack, quantize
from layerfeed.cli.main import main
from layerfeed.quantizing import parallel, reading, writer
from layerfeed.storage.destination import Destination
from tests.support.checkpoints import IDS, edit_json, reference, weight_files, write_llama
from tests.support.file_server import FileServer, Response
from tests.support.hub_server import HubServer

SMALL = {"max_shard_size": "30KB"}
RECORD = "layerfeed-quantized.json"


def contents(folder):
    """Without the record, which has the source's versions."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != RECORD}


@pytest.fixture(scope="module")
def whole(tiny, ram):
    quantize(tiny, ram / "whole-int4", **SMALL)
    return ram / "whole-int4"


def test_from_every_store_the_same_bytes(tiny, whole, s3, tmp_path, hub_cache):
    before = contents(tiny)
    pack(tiny, tmp_path / "packed")
    with FileServer(tiny) as server, HubServer(tiny) as hub:
        sources = [(server.url, {}), (s3.upload(tiny), {}), (tmp_path / "packed", {})]
        for number, (source, options) in enumerate([*sources, ("org/model", hub.options)]):
            quantize(source, tmp_path / str(number), **SMALL, **options)
            assert contents(tmp_path / str(number)) == contents(whole)
        asked = sum(len(each.range) for each in server.requests if each.is_for_weights)
    assert len(weight_files(whole)) > 5
    assert contents(tiny) == before
    assert not hub_cache.exists()
    assert asked < 1.05 * sum(path.stat().st_size for path in weight_files(tiny))


def test_the_command_writes_to_a_bucket(stream, tiny, whole, s3, capsys):
    dest = f"s3://{s3.new_bucket()}/int4"
    assert main(["quantize", str(tiny), dest, "--progress"]) == 0
    said = capsys.readouterr().err
    assert "quantizing:" in said
    assert "This is lossy" in said
    assert torch.equal(stream(dest, exact=True)(IDS).logits, stream(whole, exact=True)(IDS).logits)


def test_resuming_after_a_kill(stream, tiny, whole, tmp_path):
    dest, last = tmp_path / "dest", weight_files(tiny)[-1].name
    code = (
        "import sys; from layerfeed import quantize\n"
        "from layerfeed.quantizing import parallel, reading\n"
        "reading._BATCH_BYTES = parallel.BYTES_AT_ONCE = 1\n"
        f"quantize(*sys.argv[1:], **{SMALL})"
    )
    stalled, pause = threading.Event(), threading.Event()
    stalled.set()

    def fault(request, _):
        is_stalled = stalled.is_set() and last in request.path and len(request.range) > 9000
        return is_stalled and Response(500)

    with FileServer(tiny) as server:
        server.fault = fault
        child = subprocess.Popen([sys.executable, "-c", code, server.url, dest])
        while len(list(dest.glob("*.done"))) < 3:
            assert child.poll() is None
            pause.wait(0.05)
        child.kill()
        child.wait()
        with pytest.raises(LayerfeedError, match=r"unfinished copy.*layerfeed quantize"):
            stream(dest)
        with pytest.raises(ValueError, match="model_type"):
            reference(dest)
        with pytest.raises(LayerfeedError, match="other settings"):
            quantize(server.url, dest, format="int8", **SMALL)

        kept = {path: path.stat().st_mtime_ns for path in weight_files(dest)[:3]}
        stalled.clear()
        server.requests.clear()
        quantize(server.url, dest, **SMALL)
        asked = sum(len(each.range) for each in server.requests if each.is_for_weights)
    assert asked < 0.9 * sum(path.stat().st_size for path in weight_files(tiny))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert contents(dest) == contents(whole)
    shards = [json.loads((each / RECORD).read_text())["shards"] for each in (dest, whole)]
    assert shards[0] == shards[1]


def test_a_stop_before_any_write_leaves_nothing_that_opens(ram_path, monkeypatch):
    source = write_llama(ram_path / "source", num_hidden_layers=1)
    options = {"max_shard_size": "100KB"}
    quantize(source, ram_path / "whole", **options)
    expected, write = contents(ram_path / "whole"), Destination.write
    dest, names = ram_path / "dest", []

    def stop_at_each_new_file(self, name, *args):
        attempt = name, (dest / name).exists()
        if attempt not in names:
            names.append(attempt)
            raise KeyboardInterrupt
        write(self, name, *args)

    monkeypatch.setattr(Destination, "write", stop_at_each_new_file)
    while not (dest.exists() and contents(dest) == expected):
        if (dest / "config.json").exists():
            assert contents(dest).items() >= expected.items()
        try:
            quantize(source, dest, **options)
        except KeyboardInterrupt:
            continue
        assert contents(dest) == expected
    assert len(names) > len(expected)


def test_a_finished_copy_is_repaired_and_gets_new_small_files(copy, whole, tmp_path, caplog):
    dest = tmp_path / "dest"
    quantize(copy, dest, **SMALL)
    first, second, *others = weight_files(dest)
    times = [path.stat().st_mtime_ns for path in others]
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    quantize(copy, dest, **SMALL)
    assert contents(dest) == contents(whole)

    assert len({record.message for record in caplog.records}) == 1

    edit_json(copy / "config.json", max_position_embeddings=77)
    edit_json(dest / "generation_config.json", top_k=3)
    (copy / "generation_config.json").touch()
    for folder in (copy, dest):
        (folder / "README.md").write_text(folder.name)
    quantize(copy, dest, **SMALL)
    assert json.loads((dest / "config.json").read_text())["max_position_embeddings"] == 77
    assert json.loads((dest / "generation_config.json").read_text())["top_k"] == 3
    assert times == [path.stat().st_mtime_ns for path in others]
    assert (dest / "README.md").read_text() == "dest"
    assert "config.json has changed in the source" in caplog.text


def test_the_further_modules_of_an_embedding_model_come_along(copy, tmp_path):
    (copy / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    (copy / "2_Dense").mkdir()
    dense = shutil.copy(weight_files(copy)[0], copy / "2_Dense" / "model.safetensors")
    quantize(copy, tmp_path / "dest")
    assert (tmp_path / "dest" / dense.relative_to(copy)).read_bytes() == dense.read_bytes()


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_copy_of_other_weights_is_never_taken_for_this_one(server, tmp_path, has_versions):
    if not has_versions:
        server.fault = lambda _, response: response.headers.pop("ETag", None) and None
    quantize(server.url, tmp_path / "dest")
    quantize(server.url, tmp_path / "dest")
    before = contents(tmp_path / "dest")
    write_llama(server.folder, shard_size="200KB", seed=1)
    with pytest.raises(LayerfeedError, match="an earlier version"):
        quantize(server.url, tmp_path / "dest")
    assert contents(tmp_path / "dest") == before


def test_only_a_few_slices_are_in_memory(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BYTES_AHEAD", 50_000)
    monkeypatch.setattr(reading, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(parallel, "BYTES_AT_ONCE", 50_000)
    convert, done, ahead = writer._convert, [], []

    def note(plan, task, arrived):
        ahead.append(sum(len(each.range) for each in server.requests if each.is_for_weights))
        ahead[-1] -= sum(done)
        done.append(task.source_size)
        return convert(plan, task, arrived)

    monkeypatch.setattr(writer, "_convert", note)
    with FileServer(tiny) as server:
        quantize(server.url, tmp_path / "dest")
    assert max(ahead) < sum(done) / 2


def test_torchs_threads_are_left_as_they_were():
    counts = []
    torch.set_num_threads(3)
    try:
        calls = [(torch.get_num_threads, 1)] * 9
        assert set(parallel.in_parallel(calls)) == {1}
        later = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert [*counts, torch.get_num_threads()] == [3, 3]
    finally:
        torch.set_num_threads(1)


def test_a_disk_that_is_too_small(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LayerfeedError, match=r"needs \d+ kB more in .*dest, where 100 kB is free"):
        quantize(tiny, tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "Give one of int4, int8, fp8, nf4"),
        ({"group_size": 48}, "Give one of 16, 32"),
        ({"group_size": 64, "format": "fp8"}, "for the format int4"),
        ({"keep_experts": "no"}, "True or False"),
        ({"max_shard_size": "large"}, "max_shard_size"),
        ({"host_memory": "1GB"}, "does not take host_memory"),
        ({"dest": "."}, "inside the source"),
        ({"dest": ".."}, "is not empty"),
    ],
    ids=str,
)
def test_bad_arguments(copy, options, message):
    before, options = contents(copy), dict(options)
    dest = Path(copy, options.pop("dest", "../dest"))
    with pytest.raises(LayerfeedError, match=message):
        quantize(copy, dest, **options)
    assert contents(copy) == before
    assert list(copy.parent.iterdir()) == [copy]

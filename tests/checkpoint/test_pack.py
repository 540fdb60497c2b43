"""Packing, unpacking and verifying."""

import hashlib
import json
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from layerfeed import LayerfeedError, pack
from layerfeed.checkpoint.packing import part_plans
from layerfeed.checkpoint.source import Source
from layerfeed.cli.main import main
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from tests.models.loading.test_checkpoints import to_pickle
from tests.support.checkpoints import (
    IDS,
    assert_right,
    bytes_per_pass,
    edit_json,
    reference_logits,
    weight_bytes,
    weight_files,
    write_llama,
    write_tokenizer,
)
from tests.support.file_server import FileServer, Response
from tests.support.hub_server import HubServer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "packed-v1"
MANIFEST = "layerfeed-pack.json"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Its matrices span several frames."""
    folder = tmp_path_factory.mktemp("plain")
    write_llama(
        folder,
        dtype=torch.bfloat16,
        intermediate_size=14_000,
        num_hidden_layers=2,
        shard_size="6MB",
    )
    write_tokenizer(folder)
    return folder


@pytest.fixture
def packed(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(part_plans, "_SMALLEST_PART", 1_500_000)
    pack(plain, tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.parametrize("host_memory", ["min", "8MB", "auto"])
def test_a_packed_model_gives_the_same_bits(stream, plain, packed, host_memory):
    model = stream(packed, host_memory=host_memory, exact=True)
    for _ in range(2):
        assert torch.equal(model(input_ids=IDS).logits, reference_logits(plain))
    assert model.tokenizer.chat_template
    assert weight_files(packed) == []


def test_fewer_bytes_cross_the_link(stream, plain, packed):
    with FileServer(packed) as server:
        model = stream(server.url, exact=True, prefetching=False)
        assert 0.6 < bytes_per_pass(model) / weight_bytes(plain) < 0.7


def test_any_range_can_be_read_alone(plain, packed):
    original, chance = weight_files(plain)[0].read_bytes(), random.Random(0)
    source = Source(loop := StoreLoop(Location(packed)))
    try:
        loop.run(source.connect())
        file = loop.run(source.files.stat(weight_files(plain)[0].name))
        for _ in range(150):
            size = chance.choice([0, 1, 999, 1 << 19, chance.randrange(len(original))])
            offset = chance.choice(
                [0, len(original) - size, chance.randrange(len(original) - size)]
            )
            same = (
                loop.run(read_bytes(source.files, file, offset, size)) == original[offset:][:size]
            )
            assert same
    finally:
        loop.close()


def test_unpacking_restores_every_byte_and_the_source_is_untouched(copy, tmp_path, caplog):
    (copy / "notes").mkdir()
    (copy / "notes" / "größe [1].md").write_bytes(b"\xef\xbb\xbfkept\r\n")
    (copy / "empty").write_bytes(b"")
    expected = contents(copy)
    (copy / "model.onnx").write_bytes(b"other weights")
    pack(copy, tmp_path / "packed")
    assert "model.onnx" in caplog.text
    assert main(["pack", "--unpack", str(tmp_path / "packed"), str(tmp_path / "back")]) == 0
    assert contents(tmp_path / "back") == expected
    assert contents(copy) == expected | {"model.onnx": b"other weights"}


def test_every_dtype_and_content_round_trips(tiny, tmp_path):
    (folder := tmp_path / "odd").mkdir()
    shutil.copy(tiny / "config.json", folder)
    noise = torch.randint(0, 256, (1_200_008,), dtype=torch.uint8)
    tensors = {str(d): noise.clone().view(d) for d in (torch.uint8, torch.int16, torch.float64)}
    tensors |= {"zeros": torch.zeros(700_001), "upcast": torch.randn(300_000).bfloat16().float()}
    tensors |= {"scalar": torch.tensor(1.0), "none": torch.zeros(0), "odd": torch.ones(3).bool()}
    save_file(tensors, folder / "model.safetensors")
    pack(folder, tmp_path / "packed")
    pack(tmp_path / "packed", tmp_path / "back", unpack=True)
    same = contents(tmp_path / "back") == contents(folder)
    assert same


def test_pickled_weights(stream, tmp_path):
    folder = write_llama(tmp_path / "model", tie_word_embeddings=True)
    pack(pickled := to_pickle(folder), tmp_path / "packed")
    assert_right(stream(tmp_path / "packed"), folder)
    pack(tmp_path / "packed", tmp_path / "back", unpack=True)
    assert contents(tmp_path / "back") == contents(pickled)


def test_from_a_server_to_a_bucket_and_back(stream, server, s3, tmp_path, capsys):
    url = f"s3://{s3.new_bucket()}/packed"
    assert main(["pack", server.url, url, "--progress"]) == 0
    assert "packing" in capsys.readouterr().err
    assert_right(stream(url), server.folder)
    pack(url, f"{url}-back", unpack=True)
    assert_right(stream(f"{url}-back"), server.folder)
    pack(url, tmp_path / "back", unpack=True)
    assert contents(tmp_path / "back") == contents(server.folder)


def test_from_the_hub_to_memory(stream, copy, hub_cache):
    with HubServer(copy) as hub:
        pack("org/model", "memory://from-hub", **hub.options)
    assert_right(stream("memory://from-hub"), copy)


@pytest.mark.parametrize("where", ["folder", "bucket"])
def test_resuming_after_a_kill(stream, plain, s3, tmp_path, where):
    dest = str(tmp_path / "packed") if where == "folder" else f"s3://{s3.new_bucket()}/packed"
    last, release = weight_files(plain)[-1].name, threading.Event()

    def finished_parts():
        if where == "folder":
            return len(list(Path(dest).glob("*.lfz")))
        listed = s3.client.list_objects_v2(Bucket=dest.split("/")[2]).get("Contents", [])
        return sum(item["Key"].endswith(".lfz") for item in listed)

    with FileServer(plain) as server:
        server.fault = lambda request, response: (
            (last in request.path and len(request.range) > 10**6 and not release.is_set())
            and Response(500)
        )
        child = subprocess.Popen([sys.executable, "-m", "layerfeed", "pack", server.url, dest])
        while finished_parts() < len(weight_files(plain)) - 1:
            assert child.poll() is None
            release.wait(0.05)
        child.kill()
        child.wait()
        with pytest.raises(LayerfeedError, match="unfinished"):
            stream(dest)
        release.set()
        server.requests.clear()
        pack(server.url, dest)
        bulk = {request.path[1:] for request in server.requests if len(request.range) > 100_000}
        assert bulk == {last}
        pack(server.url, dest)  # Finished already.
    assert torch.equal(stream(dest, exact=True)(IDS).logits, reference_logits(plain))


def test_resuming_with_a_changed_source_is_refused(server, tmp_path):
    last = weight_files(server.folder)[-1].name
    server.fault = lambda request, _: (
        last in request.path and len(request.range) > 9000 and Response(404)
    )
    with pytest.raises(LayerfeedError, match=last):
        pack(server.url, tmp_path / "packed")
    server.fault = lambda *_: None
    write_llama(server.folder, shard_size="200KB", seed=1)
    with pytest.raises(LayerfeedError, match="unfinished copy of another model"):
        pack(server.url, tmp_path / "packed")


def test_nothing_of_the_users_is_overwritten(copy, packed, tmp_path):
    (tmp_path / "link").symlink_to(copy)
    before = contents(tmp_path)
    cases = {
        copy: "inside the source",
        copy / "packed": "inside the source",
        tmp_path / "link" / "packed": "inside the source",
        packed: "not empty",
        packed / "config.json": "is a file",
        "https://127.0.0.1:9/x": "folder or a bucket",
    }
    for dest, message in cases.items():
        with pytest.raises(LayerfeedError, match=message):
            pack(copy, dest)
    with pytest.raises(LayerfeedError, match="not empty"):
        pack(packed, copy, unpack=True)
    with pytest.raises(LayerfeedError, match="not a packed model"):
        pack(copy, tmp_path / "back", unpack=True)
    with pytest.raises(LayerfeedError, match="does not take level"):
        pack(copy, tmp_path / "back", level=3)
    assert contents(tmp_path) == before


def flip(at):
    def damage(data):
        data = bytearray(data)
        data[at(len(data))] ^= 4
        return data

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip(lambda _: 1),
        flip(lambda size: size // 3),
        flip(lambda size: size - 100),
        flip(lambda size: size - 48),
        flip(lambda size: size - 9),
        lambda data: data[:-1],
        lambda data: data[:1000] + data[2000:],
        None,
    ],
)
def test_a_damaged_part_is_named(stream, packed, tmp_path, capsys, damage):
    part = sorted(packed.glob("*safetensors.0001.lfz"))[0]
    part.write_bytes(damage(part.read_bytes())) if damage else part.unlink()
    with pytest.raises(LayerfeedError, match=part.name):
        stream(packed)(input_ids=IDS)
    assert main(["verify", str(packed)]) == 1
    assert part.name in capsys.readouterr().err
    with pytest.raises(LayerfeedError, match=part.name):
        pack(packed, tmp_path / "back", unpack=True)
    assert not (tmp_path / "back" / "config.json").exists()


def test_a_damaged_manifest_and_an_unknown_version(stream, packed):
    text = (packed / MANIFEST).read_text()
    (packed / MANIFEST).write_text(text.replace('"raw_size": 1', '"raw_size": 2', 1))
    with pytest.raises(LayerfeedError, match=f"{MANIFEST}.*damaged"):
        stream(packed)
    (packed / MANIFEST).write_text(json.dumps({"format": "layerfeed-pack", "version": 2}))
    with pytest.raises(LayerfeedError, match=r"version 2.*Upgrade"):
        stream(packed)


def test_the_first_format_version_still_opens(stream, tmp_path):
    pack(FIXTURE, tmp_path, unpack=True)
    digest = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert digest == "0db301e1bcf10158e4cba66eab8ec8310a91e98145782c645bb62ced5529f3fc"
    assert torch.equal(stream(FIXTURE, exact=True)(IDS).logits, reference_logits(tmp_path))


def test_verify(copy, packed, capsys):
    def verify(source):
        return main(["verify", str(source)]), "".join(capsys.readouterr())

    assert verify(packed)[0] == verify(copy)[0] == 0
    assert "checksums of 3 weight file(s) match" in verify(packed)[1]
    assert "no checksums" in verify(copy)[1]
    edit_json(packed / "tokenizer_config.json", eos_token="<s>")
    assert "tokenizer_config.json is not the file that was packed" in verify(packed)[1]
    edit_json(copy / "config.json", num_key_value_heads=4)
    assert "num_key_value_heads=2" in verify(copy)[1]
    edit_json(copy / "config.json", model_type="not-yet")
    assert "not compared" in verify(copy)[1]
    weight_files(copy)[1].write_bytes(weight_files(copy)[1].read_bytes()[:-1])
    status, said = verify(copy)
    assert (status, "truncated" in said) == (1, True)


@pytest.mark.parametrize("intact", [True, False])
def test_verify_uses_the_hubs_checksums(copy, hub_cache, intact):
    def add_checksum(request, response):
        if response.status == 302:
            data = (copy / request.path.rpartition("/")[2]).read_bytes() + b"x" * (not intact)
            response.headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'

    with HubServer(copy) as hub:
        hub.fault = add_checksum
        options = json.dumps(hub.options["storage_options"])
        assert main(["verify", "org/model", "--storage-options", options]) == (0 if intact else 1)

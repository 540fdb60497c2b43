"""Packing when the source, the destination or the copy is not as it should be."""

import errno
import gc
import hashlib
import json
import os
import shutil
import struct
from pathlib import Path

import pytest

from layerfeed import LayerfeedError, pack
from layerfeed.checkpoint.packing import part_plans
from layerfeed.cli.main import main
from tests.checkpoint.test_pack import MANIFEST, contents
from tests.support.checkpoints import assert_right, edit_json, weight_files, write_llama
from tests.support.file_server import FileServer, Response
from tests.support.hub_server import HubServer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:aa\nsize 3\n"


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(part_plans, "_SMALLEST_PART", 100_000)


@pytest.fixture
def packed(copy, tmp_path):
    pack(copy, tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture
def verify(capsys):
    return lambda *words: (main(["verify", *map(str, words)]), "".join(capsys.readouterr()))


def flipped(data):
    data = bytearray(data)
    data[len(data) // 2] ^= 4
    return bytes(data)


def edit_manifest(folder, change):
    table = json.loads((folder / MANIFEST).read_text())
    change(table)
    body = {key: table[key] for key in ("source", "packed", "plain")}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    table["checksum"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / MANIFEST).write_text(json.dumps(table))


def first_part(table):
    return table["packed"][min(table["packed"])]["parts"][0]


def test_a_source_without_versions_is_never_resumed(server, tmp_path):
    broken = [weight_files(server.folder)[-1].name]

    def fault(request, response):
        response.headers.pop("ETag", None)
        return request.path[1:] in broken and len(request.range) > 9000 and Response(404)

    server.fault, dest = fault, tmp_path / "packed"
    with pytest.raises(LayerfeedError, match=broken[0]):
        pack(server.url, dest)
    broken.clear()
    write_llama(server.folder, shard_size="200KB", seed=1)
    pack(server.url, dest)
    pack(dest, tmp_path / "back", unpack=True)
    same = contents(tmp_path / "back") == contents(server.folder)
    assert same
    with pytest.raises(LayerfeedError, match="may be out of date"):
        pack(server.url, dest)


def test_unpacking_does_not_mix_two_copies_of_a_source_without_versions(server, tmp_path):
    server.fault = lambda _, response: response.headers.pop("ETag", None) and None
    for seed, name in enumerate("ab"):
        write_llama(server.folder, shard_size="200KB", seed=seed)
        pack(server.url, tmp_path / name)
    part = max((tmp_path / "a").glob("model-*.lfz"))
    part.write_bytes(flipped(part.read_bytes()))
    for name, message in {"a": "damaged", "b": "unfinished copy of another model"}.items():
        with pytest.raises(LayerfeedError, match=message):
            pack(tmp_path / name, tmp_path / "back", unpack=True)


def test_packing_again_repairs_only_what_is_wrong(copy, packed):
    whole, parts = contents(packed), sorted(packed.glob("*.lfz"))
    parts[0].write_bytes(flipped(parts[0].read_bytes()))
    parts[1].unlink()
    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    (packed / "tokenizer.json").unlink()
    sound = parts[3].stat().st_ino
    pack(copy, packed)
    same = contents(packed) == whole
    assert same
    assert parts[3].stat().st_ino == sound


def test_repairing_in_a_bucket(copy, s3, verify):
    (copy / "empty").touch()
    pack(copy, url := f"s3://{(bucket := s3.new_bucket())}/packed")
    key = f"packed/{weight_files(copy)[0].name}.0000.lfz"
    s3.put(bucket, key, flipped(s3.client.get_object(Bucket=bucket, Key=key)["Body"].read()))
    assert "which repairs it" in verify(url)[1]
    pack(copy, url)
    assert verify(url)[0] == 0


def test_the_digest_of_the_raw_bytes_is_checked(copy, packed, tmp_path, verify):
    edit_manifest(packed, lambda table: first_part(table).update(raw_checksum=f"{1:016x}"))
    part = min(packed.glob("*.lfz"))
    data = part.read_bytes()
    part.write_bytes(data[:-16] + struct.pack("<Q", 1) + data[-8:])
    message = f"{part.name} is damaged: it does not decode"
    assert message in verify(packed)[1]
    for unpack in (True, False):
        with pytest.raises(LayerfeedError, match=message):
            pack(packed, tmp_path / str(unpack), unpack=unpack)
    pack(copy, packed)
    assert verify(packed)[0] == 0


def test_unknown_keys_are_ignored(packed, verify):
    def add_keys(table):
        for entry in (table, first_part(table), *table["packed"].values()):
            entry["later"] = 1
        table["plain"]["config.json"]["later"] = 1

    edit_manifest(packed, add_keys)
    assert verify(packed)[0] == 0


@pytest.mark.parametrize("version", ["1", 0, None, [2]])
def test_a_version_that_no_release_writes_is_damage(packed, verify, version):
    edit_json(packed / MANIFEST, version=version)
    assert f"{MANIFEST} of {packed} is damaged" in verify(packed)[1]


def test_bytes_that_the_hub_does_not_vouch_for_are_not_kept(copy, hub_cache, tmp_path):
    def add_checksum(request, response):
        if response.status == 302:
            data = (copy / request.path.rpartition("/")[2]).read_bytes()
            response.headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'

    def spoil_the_first_part(request, response):
        if request.range and request.range.start == 0 and len(request.range) > 70_000:
            response.body = flipped(response.body)

    with HubServer(copy) as hub:
        hub.fault, hub.cdn.fault = add_checksum, spoil_the_first_part
        with pytest.raises(LayerfeedError, match="SHA-256"):
            pack("org/model", tmp_path / "packed", **hub.options)
        hub.cdn.fault = lambda *_: None
        pack("org/model", tmp_path / "packed", **hub.options)
    pack(tmp_path / "packed", tmp_path / "back", unpack=True)
    same = contents(tmp_path / "back") == contents(copy)
    assert same


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "config.json"])
def test_a_listed_file_that_is_missing(stream, packed, verify, name):
    (packed / name).unlink()
    with FileServer(packed) as server:
        for source in (packed, server.url):
            with pytest.raises(LayerfeedError, match=f"incomplete.*{name}.*repairs"):
                _ = stream(source).tokenizer
    assert "which repairs it" in verify(packed)[1]


def test_a_tokenizer_can_be_added_to_a_packed_copy(stream, tiny, tmp_path):
    pack(write_llama(tmp_path / "bare"), tmp_path / "packed")
    for path in tiny.glob("tokenizer*"):
        shutil.copy(path, tmp_path / "packed")
    assert stream(tmp_path / "packed").tokenizer("hi").input_ids


@pytest.mark.parametrize("packed_as", ["1GB", "200KB"])
@pytest.mark.parametrize("saved_as", ["1GB", "200KB"])
def test_weights_saved_into_a_packed_copy(stream, tmp_path, packed_as, saved_as):
    pack(folder := write_llama(tmp_path / "model", shard_size=packed_as), tmp_path / "packed")
    write_llama(tmp_path / "packed", shard_size=saved_as, seed=1)
    for use in (stream, lambda dest: pack(folder, dest)):
        with pytest.raises(LayerfeedError, match=r"holds both.*Move"):
            use(tmp_path / "packed")
    (tmp_path / "packed" / MANIFEST).unlink()
    assert_right(stream(tmp_path / "packed"), tmp_path / "packed")


def test_an_edited_config_travels_and_is_never_overwritten(copy, packed, tmp_path, caplog, verify):
    edit_json(packed / "config.json", max_position_embeddings=4096)
    edited = (packed / "config.json").read_bytes()
    assert "To keep an edit, pack this copy" in verify(packed)[1]
    pack(packed, tmp_path / "back", unpack=True)
    pack(packed, tmp_path / "again")
    assert caplog.text.count("config.json was edited") == 2
    pack(copy, packed)
    assert "left as it is" in caplog.text
    for folder in (packed, tmp_path / "back", tmp_path / "again"):
        assert (folder / "config.json").read_bytes() == edited
    assert verify(tmp_path / "again")[0] == 0


def test_other_spellings_of_a_destination(copy, packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    cases = {
        "nothere/../copy": "not empty",
        f"file://{tmp_path}/nothere/../copy": "not empty",
        "nothere/../packed/x": "inside the source",
        "s3:/bucket/x": 'lacks "://"',
        "s3:bucket/x": 'lacks "://"',
        Path("s3://bucket/x"): 'lacks "://"',
        "s3://": "folder or a bucket",
        f"simplecache::file://{packed}/x": "folder or a bucket",
    }
    for dest, message in cases.items():
        with pytest.raises(LayerfeedError, match=message):
            pack(packed, dest, unpack=True)
    with pytest.raises(LayerfeedError, match="inside the source"):
        pack(f"local://{copy}", copy / "x")
    assert contents(tmp_path) == before
    assert sorted(tmp_path.iterdir()) == [copy, packed]


def test_other_spellings_of_a_place_in_the_sources_bucket(tiny, s3):
    path = s3.upload(tiny).removeprefix("s3://")
    for source, dest in (("s3", "s3a"), ("s3a", "s3"), ("s3", "S3")):
        with pytest.raises(LayerfeedError, match="inside the source"):
            pack(f"{source}://{path}", f"{dest}://{path}/in")


def test_the_destinations_connections_are_closed(tiny, s3):
    def open_sessions():
        kind = "ClientSession"
        return {id(o) for o in gc.get_objects() if type(o).__name__ == kind and not o.closed}

    gc.collect()
    gc.disable()
    try:
        before = open_sessions()
        pack(tiny, f"s3://{s3.new_bucket()}/packed")
        assert open_sessions() <= before
    finally:
        gc.enable()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_which_files_travel(stream, copy, tmp_path, caplog):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "tools.jinja").write_text("x")
    expected = contents(copy) | {"additional_chat_templates/tools.jinja": b"x"}
    for name in ("additional_chat_templates", "linked"):
        (copy / name).symlink_to(elsewhere)
    for name in (".env", "Icon\r", "notes\xa0v2.txt", "a\\b"):
        (copy / name).write_text("x")
    pack(copy, tmp_path / "packed")
    for shown in (".env", r"Icon\r", r"notes\xa0v2.txt", "a\\b", "linked"):
        assert shown in caplog.text
    assert "tools" in stream(tmp_path / "packed").tokenizer.chat_template
    pack(tmp_path / "packed", tmp_path / "back", unpack=True)
    assert contents(tmp_path / "back").keys() == expected.keys()


def test_a_listing_that_fails_is_an_error(copy, hub_cache, tmp_path, impatient, caplog):
    with HubServer(copy) as hub:
        hub.fault = lambda request, _: "/api/" in request.path and Response(500)
        with pytest.raises(LayerfeedError, match="the listing"):
            pack("org/model", tmp_path / "packed", **hub.options)
        hub.fault = lambda request, _: "/api/" in request.path and Response(404)
        pack("org/model", tmp_path / "packed", **hub.options)
    assert "cannot be listed" in caplog.text


def test_a_folder_that_cannot_be_read_is_an_error(copy, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path) == str(copy / "notes"):
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path)

    (copy / "notes").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        with pytest.raises(LayerfeedError, match="notes: Input/output error"):
            pack(copy, tmp_path / "packed")


def test_variants_on_the_command_line(tmp_path, verify):
    folder = write_llama(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert main(["pack", str(folder), str(tmp_path / "packed"), "--variant", "fp16"]) == 0
    for source in (folder, tmp_path / "packed"):
        assert verify(source, "--variant", "fp16")[0] == 0


def test_verify_refuses_a_pointer_if_the_tokenizer_needs_it(copy, verify):
    (copy / "tokenizer.model").write_text(POINTER)
    status, said = verify(copy)
    assert (status, "Git LFS pointer" in said) == (0, True)
    (copy / "tokenizer.json").unlink()
    status, said = verify(copy)
    assert (status, "Git LFS pointer" in said) == (1, True)


@pytest.mark.parametrize(
    "wrong", [{"dest": None}, {"use_safetensors": "yes"}, {"unpack": "no"}, {"dest_options": "x"}]
)
def test_wrong_arguments(tiny, tmp_path, wrong):
    with pytest.raises(LayerfeedError, match=next(iter(wrong))):
        pack(tiny, **{"dest": tmp_path / "packed"} | wrong)

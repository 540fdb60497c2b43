"""Checkpoints as people publish them."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from layerfeed import LayerfeedError
from tests.support.checkpoints import (
    IDS,
    assert_right,
    edit_json,
    edit_tensors,
    reference,
    reference_logits,
    weight_bytes,
    weight_files,
    write_llama,
    write_tokenizer,
)
from tests.support.file_server import FileServer

INDEX = "model.safetensors.index.json"


def read_index(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
@pytest.mark.parametrize("host_memory", ["min", "500kB", "auto"])
def test_one_file_or_layers_across_shards(stream, tmp_path, shard_size, host_memory):
    folder = write_llama(tmp_path, shard_size=shard_size)
    assert_right(stream(folder, host_memory=host_memory), folder)


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_tied_head_that_is_not_stored(stream, tmp_path, prefix):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {prefix + k.removeprefix("model."): v for k, v in tensors.items()},
    )
    model = stream(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_right(model, folder)


@pytest.mark.parametrize("difference", [0, 1])
def test_tied_head_that_is_stored_too(stream, tmp_path, difference):
    def add_head(tensors):
        head = tensors["model.embed_tokens.weight"].clone()
        head[177, 31] += difference
        return tensors | {"lm_head.weight": head}

    folder = write_llama(tmp_path, tie_word_embeddings=True)
    edit_tensors(folder / "model.safetensors", add_head)
    with FileServer(folder) as server:
        model = stream(server.url)
        assert sum(len(request.range) for request in server.requests) < 10_000
        assert_right(model, folder)


def test_other_weight_files_are_never_read(stream, server):
    for name in ("consolidated.safetensors", "pytorch_model.bin", "model-00009.safetensors"):
        (server.folder / name).write_bytes(b"junk")
    assert_right(stream(server.url), server.folder)
    asked = {request.path[1:] for request in server.requests}
    assert not asked & {"consolidated.safetensors", "pytorch_model.bin", "model-00009.safetensors"}


def test_variant(stream, tmp_path):
    folder = write_llama(tmp_path / "source")
    reference(folder).save_pretrained(tmp_path / "variant", variant="v2", max_shard_size="300KB")
    assert_right(stream(tmp_path / "variant", variant="v2"), folder)


def test_odd_dtypes_scalars_and_empty_tensors(stream, tmp_path):
    def change(tensors):
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
        return tensors | {"step": torch.tensor(7), "nothing": torch.zeros(0, 3), "odd": IDS.bool()}

    folder = write_llama(tmp_path, dtype=torch.bfloat16)
    edit_tensors(folder / "model.safetensors", change)
    model = stream(folder, exact=True)
    assert torch.equal(model(input_ids=IDS).logits, reference_logits(folder))


@pytest.mark.parametrize("padding", [1, 2, 3])
@pytest.mark.parametrize("host_memory", ["min", "auto"])
def test_tensors_at_odd_offsets(stream, tmp_path, padding, host_memory):
    folder = write_llama(tmp_path)
    expected, path = reference_logits(folder), folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    length = (end - 8 + padding).to_bytes(8, "little")
    path.write_bytes(length + data[8:end] + b" " * padding + data[end:])
    torch.testing.assert_close(stream(folder, host_memory=host_memory)(IDS).logits, expected)


def to_pickle(folder, *, shards=1, change=lambda state: state, **options):
    state = change(reference(folder).state_dict())
    target = folder / "pickled"
    target.mkdir()
    shutil.copy(folder / "config.json", target)
    if shards == 1:
        torch.save(state, target / "pytorch_model.bin", **options)
        return target
    shard_of = {name: f"part-{n % shards}.bin" for n, name in enumerate(state)}
    for shard in set(shard_of.values()):
        torch.save(
            {k: v for k, v in state.items() if shard_of[k] == shard}, target / shard, **options
        )
    index = {"metadata": {}, "weight_map": shard_of}
    (target / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    return target


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("shards", [1, 3])
def test_pickled_weights_by_ranged_reads(stream, tmp_path, zipped, shards):
    def as_views(state):
        gate, up = (f"model.layers.0.mlp.{kind}_proj.weight" for kind in ("gate", "up"))
        state[gate], state[up] = torch.cat([state[gate], state[up]]).chunk(2)
        down = "model.layers.2.mlp.down_proj.weight"
        state[down] = torch.nn.Parameter(state[down].T.contiguous().T)
        return state

    folder = write_llama(tmp_path, tie_word_embeddings=True)
    pickled = to_pickle(
        folder, shards=shards, change=as_views, _use_new_zipfile_serialization=zipped
    )
    with FileServer(pickled) as server:
        model = stream(server.url)
        assert sum(len(request.range) for request in server.requests) < weight_bytes(folder) / 4
        assert_right(model, folder)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.marker))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(stream, tmp_path, zipped):
    marker = tmp_path / "ran"
    pickled = to_pickle(
        write_llama(tmp_path),
        change=lambda state: state | {"extra": Payload(marker)},
        _use_new_zipfile_serialization=zipped,
    )
    with pytest.raises(LayerfeedError, match=r"pytorch_model\.bin.*shutil\.copy"):
        stream(pickled)
    assert not marker.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_truncated_pickle(stream, tmp_path, zipped):
    pickled = to_pickle(write_llama(tmp_path), _use_new_zipfile_serialization=zipped)
    path = pickled / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(LayerfeedError, match=r"pytorch_model\.bin is truncated"):
        stream(pickled)


def test_repository_code_needs_consent(stream, server, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker, folder = tmp_path / "ran", server.folder
    (folder / "factor.py").write_text(f"open({str(marker)!r}, 'w').close()\nFACTOR = 2\n")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "from .factor import FACTOR\n"
        "class OwnConfig(LlamaConfig):\n"
        "    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n"
        "    config_class = OwnConfig\n"
        "    def forward(self, input_ids):\n"
        "        return super().forward(input_ids).logits * FACTOR\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", auto_map=auto_map)
    assert_right(stream(server.url), tiny)  # A class that transformers has needs no code.
    for change in ({"architectures": ["OwnModel"]}, {"model_type": "own"}):
        edit_json(folder / "config.json", **change)
        with pytest.raises(LayerfeedError, match="trust_remote_code=True"):
            stream(server.url)
    assert not marker.exists()
    model = stream(server.url, trust_remote_code=True)
    torch.testing.assert_close(model(IDS), reference_logits(tiny) * 2)


def test_missing_tensor(stream, copy):
    name = "model.layers.2.mlp.down_proj.weight"
    edit_tensors(
        copy / read_index(copy)[name], lambda ts: {k: v for k, v in ts.items() if k != name}
    )
    with pytest.raises(LayerfeedError, match=name):
        stream(copy)


def test_missing_expert(stream, tmp_path):
    folder = write_llama(tmp_path, kind="mixtral")
    name = "model.layers.2.block_sparse_moe.experts.5.w1.weight"
    edit_tensors(
        folder / "model.safetensors", lambda ts: {k: v for k, v in ts.items() if k != name}
    )
    with pytest.raises(LayerfeedError, match=r"layers\.2\..*experts"):
        stream(folder)


def test_missing_shard(stream, copy):
    (shard := weight_files(copy)[2]).unlink()
    with pytest.raises(LayerfeedError, match=shard.name):
        stream(copy)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_missing_shard_is_not_hidden_by_tying(stream, tmp_path, name):
    folder = write_llama(tmp_path, shard_size="30KB")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    (folder / read_index(folder)[name]).unlink()
    with pytest.raises(LayerfeedError, match=read_index(folder)[name]):
        stream(folder)


def test_missing_shard_that_is_not_needed(stream, copy, tiny):
    edit_json(copy / INDEX, weight_map=read_index(copy) | {"mtp.0.weight": "mtp.safetensors"})
    assert_right(stream(copy), tiny)


def test_weights_of_another_model_take_no_memory(stream, tmp_path):
    save_file({"unrelated": torch.zeros(2)}, tmp_path / "model.safetensors")
    config = transformers.LlamaConfig(
        hidden_size=2**18, intermediate_size=2**20, num_hidden_layers=2
    )
    config.save_pretrained(tmp_path)
    with pytest.raises(LayerfeedError, match="which the checkpoint lacks"):
        stream(tmp_path)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"


@pytest.mark.parametrize(
    ("damage", "what"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data + b"\0", "after its last tensor"),
        (lambda data: b"", "empty"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (lambda data: b"GGUF\x03\0\0\0" + data, "GGUF"),
    ],
)
def test_damaged_shard(stream, copy, damage, what):
    path = weight_files(copy)[1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LayerfeedError, match=f"{path.name}.*{what}"):
        stream(copy)


@pytest.mark.parametrize("name", ["config.json", INDEX, "generation_config.json"])
@pytest.mark.parametrize("text", [b'{"a": 1,', b"[]", b"", LFS, b"\xff\xfe\xfd"])
def test_damaged_json(stream, copy, name, text):
    (copy / name).write_bytes(text)
    with pytest.raises(LayerfeedError, match=name):
        stream(copy)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model-q4.gguf": "GGUF"}, "GGUF.*llama.cpp"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "adapter"),
        ({"config.json": '{"model_type": "not-yet"}'}, "not-yet.*pip install -U transformers"),
        ({"config.json": "{}"}, "model_type"),
        ({"config.json": '{"model_type": "llama"}'}, "no weights"),
        ({"config.json": '{"model_type": "llama", "hidden_size": "wide"}'}, "hidden_size"),
        ({"config.json": '{"model_type": "llama", "architectures": [null]}'}, "architectures"),
        ({"config.json": '{"model_type": "llama", "auto_map": ["x"]}'}, "auto_map"),
        ({}, "no config.json"),
    ],
)
def test_other_formats(stream, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(LayerfeedError, match=message):
        stream(tmp_path)


def test_lfs_pointer_among_the_tokenizer_files(stream, copy):
    (copy / "tokenizer.model").write_bytes(LFS)
    assert stream(copy).tokenizer("a")["input_ids"]
    (copy / "tokenizer.json").unlink()
    with pytest.raises(LayerfeedError, match=r"tokenizer\.model is a Git LFS pointer"):
        _ = stream(copy).tokenizer


def test_the_tokenizer_of_a_later_model_is_not_used(stream, tmp_path):
    model = stream(write_llama(tmp_path))
    write_tokenizer(write_llama(tmp_path, seed=1))
    with pytest.raises(LayerfeedError, match="changed"):
        _ = model.tokenizer


def test_a_gguf_file_as_the_source(stream, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(LayerfeedError, match="GGUF"):
        stream(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/x.safetensors", "a\\..\\..\\x", "C:x", "s3://b/x"]
)
def test_index_that_points_outside(stream, copy, name):
    shutil.copy(weight_files(copy)[0], copy.parent / "x.safetensors")
    edit_json(copy / INDEX, weight_map=read_index(copy) | {"lm_head.weight": name})
    with pytest.raises(LayerfeedError, match="outside"):
        stream(copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(stream, copy, tiny, encoding):
    for path in [*copy.glob("*.json"), copy / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    model = stream(copy)
    assert_right(model, tiny)
    assert model.tokenizer.decode(model.tokenizer("é")["input_ids"]) == "é"
    assert model.tokenizer.chat_template.startswith("{% for")


@pytest.mark.parametrize("name", ["with space", "a[1]*?#%20", "模型 é", "a::b", "@v1"])
def test_odd_folder_names(stream, copy, tiny, name):
    model = stream(str(copy.rename(copy.with_name(name))))
    assert_right(model, tiny)
    assert model.tokenizer.chat_template


def test_links(stream, tiny, tmp_path):
    (tmp_path / "links").mkdir()
    for path in tiny.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    (tmp_path / "latest").symlink_to("links")
    assert_right(stream(tmp_path / "latest"), tiny)
    (broken := tmp_path / "links" / weight_files(tiny)[1].name).unlink()
    broken.symlink_to("nowhere")
    with pytest.raises(LayerfeedError, match=broken.name):
        stream(tmp_path / "latest")


def test_shards_in_a_subfolder_named_the_windows_way(stream, copy, tiny):
    (copy / "weights").mkdir()
    for path in weight_files(copy):
        assert load_file(path.rename(copy / "weights" / path.name))
    edit_json(copy / INDEX, weight_map={k: f"weights\\{v}" for k, v in read_index(copy).items()})
    assert_right(stream(copy), tiny)

"""NVFP4, MXFP4 and MXFP8 in compressed-tensors, `mxfp8`, `fbgemm_fp8`, and mixtures of formats."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerfeed import LayerfeedError
from tests.models.loading.test_model_kinds import OWN_CONFIGS
from tests.support.checkpoints import (
    IDS,
    edit_json,
    edit_tensors,
    reference,
    reference_logits,
    write_llama,
)
from tests.support.quantized import WIDE, edit_scheme, write_compressed, write_fbgemm, write_fp8
from tests.weights.kernels.products import kernels_used
from tests.weights.quantized.test_formats import check

ONE_LAYER = WIDE | {"num_hidden_layers": 1}
LLAMA_4 = {"kind": "llama4_text", "num_local_experts": 2, "intermediate_size": 64, "head_dim": 16}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def uncompiled():
    """compressed-tensors would compile its FP4 functions for each shape."""
    with torch.compiler.set_stance("force_eager"):
        yield


def without_activations(folder):
    """transformers' model of the weights alone."""
    config = transformers.AutoConfig.from_pretrained(folder)
    for group in config.quantization_config["config_groups"].values():
        group["input_activations"] = None
    if "mxfp4" in json.dumps(config.quantization_config):
        pytest.importorskip("compressed_tensors", "0.16", reason="Older ones cannot expand MXFP4.")
    loaded = reference(folder, config=config)
    loaded(input_ids=IDS)
    return loaded


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "MXFP4", "MXFP8"])
def test_compressed_tensors(stream, ram_path, preset, caplog):
    folder = write_compressed(ram_path, preset, torch.bfloat16, ONE_LAYER)
    loaded = without_activations(folder)
    caplog.clear()
    check(stream, folder, loaded)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("preset", ["MXFP4", "MXFP8"])
@pytest.mark.parametrize("mark", [{}, {"is_mx": True, "strategy": "tensor_group"}], ids=len)
def test_microscaling_that_is_called_float_quantized(stream, ram_path, preset, mark):
    """AutoRound 0.9 writes this, with the mark. The scales are exponents all the same."""
    folder = write_compressed(ram_path, preset, torch.bfloat16, ONE_LAYER)
    expected = without_activations(folder)(IDS).logits
    groups = json.loads((folder / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    groups["group_0"]["format"] = None
    groups["group_0"]["weights"] |= mark
    groups["group_0"]["input_activations"] |= mark
    edit_scheme(folder, format="float-quantized", config_groups=groups)
    assert torch.equal(stream(folder, exact=True)(IDS).logits, expected)


def test_scales_in_bytes_are_never_taken_for_numbers(stream, ram_path):
    folder = write_compressed(ram_path, "MXFP8A16", torch.bfloat16, ONE_LAYER)
    groups = json.loads((folder / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    groups["group_0"]["format"] = "naive-quantized"
    edit_scheme(folder, config_groups=groups)
    with pytest.raises(LayerfeedError, match=r"torch\.uint8 scales in model\.layers"):
        stream(folder)


@pytest.mark.parametrize(
    "scheme",
    [{"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8"}],
    ids=["fp8", "modelopt"],
)
def test_a_table_whose_shards_have_one_scale(stream, ram_path, scheme):
    kind, scale = "qwen4_exp_text", torch.tensor([0.003])
    fields = OWN_CONFIGS[kind] | {"ngram_vocab_size_base": 100_000}
    plain = write_llama(ram_path / "plain", kind=kind, **fields)
    folder = shutil.copytree(plain, ram_path / "fp8")
    stored = load_file(plain / "model.safetensors")
    shards = [name for name in stored if ".ngram_embedding.shard_" in name]
    codes = {name: (stored[name] / scale).to(torch.float8_e4m3fn) for name in shards}
    values = {name: codes[name].float() * scale for name in shards}
    codes[shards[0].partition("shard_")[0] + "weight_scale"] = scale
    edit_tensors(plain / "model.safetensors", lambda tensors: tensors | values)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | codes)
    edit_json(folder / "config.json", quantization_config=scheme)

    model = stream(folder)
    torch.testing.assert_close(model(IDS).logits, reference_logits(plain))
    assert model.feed.stats().bytes_read < sum(codes[name].nbytes for name in shards) / 2


def test_a_format_for_each_group(stream, ram_path):
    presets = {
        "Linear": "W4A16",
        "re:.*mlp": "NVFP4A16",
        "re:.*[qk]_proj": "MXFP4A16",
        "model.layers.0.mlp.up_proj": "W8A16",
    }
    folder = write_compressed(ram_path, presets, torch.bfloat16, ONE_LAYER)
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert scheme["format"] == "mixed-precision"
    check(stream, folder, without_activations(folder))

    groups = scheme["config_groups"]
    for group in groups.values():
        group["targets"] = [target.replace("mlp", "ffn") for target in group["targets"]]
    edit_scheme(folder, config_groups=groups)
    with pytest.raises(LayerfeedError, match=r"mlp\.\w+\.weight_packed has the shape"):
        stream(folder)


def test_the_scales_of_a_kv_cache_are_ignored(stream, ram_path, caplog):
    folder = write_compressed(ram_path, "W8A16", fields=ONE_LAYER)
    expected = reference_logits(folder)
    scales = {f"model.layers.0.self_attn.{kind}_scale": torch.rand(1) for kind in "kv"}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | scales)
    edit_scheme(folder, kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"})
    assert torch.equal(stream(folder, exact=True)(IDS).logits, expected)
    assert "does not use" not in caplog.text


def test_mxfp8(stream, ram_path):
    def as_exponents(tensors):
        scales = [name for name in tensors if name.endswith("_scale_inv")]
        return tensors | {name: (tensors[name].log2() + 127).to(torch.uint8) for name in scales}

    folder = write_fp8(ram_path, ONE_LAYER, block=(1, 32))
    edit_tensors(folder / "model.safetensors", as_exponents)
    loaded = reference(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp8"})
    check(stream, folder, loaded)


@pytest.mark.parametrize("fields", [{}, LLAMA_4], ids=["dense", "square fused experts"])
def test_fbgemm_fp8(stream, ram_path, fields):
    folder = write_fbgemm(ram_path, {"num_hidden_layers": 1} | fields)
    expected = reference_logits(folder / "plain")
    torch.testing.assert_close(stream(folder, exact=True)(IDS).logits, expected)
    model = stream(folder, least_cap=1024)
    torch.testing.assert_close(model(IDS).logits, expected)
    assert set(kernels_used(model)) == {"fused"}


def test_fbgemm_fp8_has_no_blocks(stream, ram_path):
    folder = write_fp8(ram_path, ONE_LAYER)
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {name.removesuffix("_inv"): value for name, value in tensors.items()},
    )
    edit_scheme(folder, quant_method="fbgemm_fp8")
    with pytest.raises(LayerfeedError, match=r"and fbgemm_fp8 needs \[\d+, 1\]"):
        stream(folder)

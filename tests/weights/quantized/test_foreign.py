"""Quantized checkpoints that would be misread, or blamed for the wrong thing."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerfeed import LayerfeedError
from tests.support.checkpoints import IDS, edit_json, edit_tensors, reference_logits, write_llama
from tests.support.file_server import FileServer
from tests.support.quantized import edit_scheme, write_compressed
from tests.weights.quantized.test_formats import FIXTURES

UP = "model.layers.0.mlp.up_proj"
OWN_CODE = """
import torch
from transformers import LlamaForCausalLM

class Plain(LlamaForCausalLM):
    pass

class Scaling(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        up = self.model.layers[0].mlp.up_proj
        up.weight_scale = torch.nn.Parameter(torch.empty(()))
        up.register_forward_hook(lambda layer, _, output: output * layer.weight_scale)
"""


@pytest.fixture(scope="module")
def plain(ram):
    return write_llama(ram / "foreign", num_hidden_layers=1, intermediate_size=768)


@pytest.fixture
def folder(plain, ram_path):
    return shutil.copytree(plain, ram_path / "model")


def store_as_fp8(folder, scale, ending):
    def change(tensors):
        codes = (tensors[f"{UP}.weight"] * 64).to(torch.float8_e4m3fn)
        return tensors | {f"{UP}.weight": codes, f"{UP}.{ending}": scale}

    edit_tensors(folder / "model.safetensors", change)
    return load_file(folder / "model.safetensors")[f"{UP}.weight"].float()


def test_blocks_for_each_head_are_not_taken_for_even_ones(stream, folder):
    """MiMo-V2-Flash has 768 rows in blocks of 128 and 64 by turns, which make 8 and not 6."""
    store_as_fp8(folder, torch.rand(8, 1), "weight_scale_inv")
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=scheme)
    with pytest.raises(LayerfeedError, match=r"\[8, 1\] for .*up_proj.*call for \[6, 1\]"):
        stream(folder)


@pytest.mark.parametrize(
    ("declared", "block"),
    [([128, 128], (128, 64)), ([128, 128], (1, 64)), ([128, 128], (1, 32)), (None, (96, 16))],
)
def test_scales_whose_blocks_are_sure(stream, folder, declared, block):
    scale = torch.rand(768 // block[0], 64 // block[1])
    codes = store_as_fp8(folder, scale, "weight_scale_inv")
    scheme = {"quant_method": "fp8", "weight_block_size": declared}
    edit_json(folder / "config.json", quantization_config=scheme)
    found = stream(folder).get_parameter(f"{UP}.weight").clone()
    assert torch.equal(found, codes * torch.kron(scale, torch.ones(block)))


def test_blocks_that_no_config_declares_must_be_alike(stream, folder):
    store_as_fp8(folder, torch.rand(8, 1), "weight_scale_inv")
    gate = "model.layers.0.mlp.gate_proj.weight"
    other = {
        gate: torch.ones(768, 64).to(torch.float8_e4m3fn),
        f"{gate}_scale_inv": torch.rand(6, 1),
    }
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | other)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(LayerfeedError, match=r"\[8, 1\] for .*up_proj.*no one size fits"):
        stream(folder)


@pytest.fixture
def modelopt(folder, tmp_path, monkeypatch):
    """FP8 as NVIDIA publishes it, with code of its own. Gives the logits that it stands for."""
    codes = store_as_fp8(folder, torch.tensor(1 / 64), "weight_scale")
    expanded = shutil.copytree(folder, tmp_path / "expanded")
    edit_tensors(expanded / "model.safetensors", lambda t: t | {f"{UP}.weight": codes / 64})
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(OWN_CODE)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Plain"})
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    return reference_logits(expanded)


@pytest.mark.parametrize("trust", [False, True])
def test_scales_are_never_dropped(stream, folder, modelopt, trust):
    torch.testing.assert_close(stream(folder, trust_remote_code=trust)(IDS).logits, modelopt)
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(LayerfeedError, match=r"holds quantized values.*hf_quant_config\.json"):
        stream(folder, trust_remote_code=trust)
    scheme = {"quant_method": "fp8"}
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = scheme
    torch.testing.assert_close(stream(folder, config=config)(IDS).logits, modelopt)
    edit_json(folder / "config.json", quantization_config=scheme)
    torch.testing.assert_close(stream(folder, trust_remote_code=trust)(IDS).logits, modelopt)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(
    "stray", [f"{UP}.second_scale", f"{UP}.svdquant_lora_a", "lm_head.weight_scale_2"]
)
def test_a_scale_that_is_left_unused(stream, folder, modelopt, trust, stray):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {stray: torch.ones(1)})
    with pytest.raises(LayerfeedError, match=rf"no use for \({stray}\)"):
        stream(folder, trust_remote_code=trust)


def test_a_scale_of_the_models_own_is_no_stray(stream, folder, modelopt):
    gain = {f"{UP}.gain_scale": torch.ones(())}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | gain)
    (folder / "gain.py").write_text(OWN_CODE.replace("weight_scale", "gain_scale"))
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "gain.Scaling"})
    torch.testing.assert_close(stream(folder, trust_remote_code=True)(IDS).logits, modelopt)


def test_code_that_applies_the_scales_itself_still_runs(stream, folder, modelopt):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Scaling"})
    torch.testing.assert_close(stream(folder, trust_remote_code=True)(IDS).logits, modelopt)


MLX = {"group_size": 64, "bits": 4}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization": MLX, "quantization_config": MLX}, "Apple's MLX"),
        ({"quantization": MLX}, "Apple's MLX"),
        ({"quantization_config": {"quant_algo": "W4A16_AWQ"}}, "modelopt with .* W4A16_AWQ"),
        ({"quantization_config": {"quantization": {"quant_algo": "FP8"}}}, "scales that modelopt"),
        ({"quantization_config": MLX | {"desc_act": False}}, 'Add "quant_method": "gptq"'),
    ],
)
def test_a_format_without_a_method_is_named(stream, folder, fields, message):
    words = {f"{UP}.weight": torch.zeros(768, 8, dtype=torch.uint32)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | words)
    edit_json(folder / "config.json", **fields)
    with pytest.raises(LayerfeedError, match=message):
        stream(folder)


def test_a_settings_file_beside_unquantized_weights_is_not_read(stream, folder):
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 3}))
    with FileServer(folder) as server:
        torch.testing.assert_close(stream(server.url)(IDS).logits, reference_logits(folder))
    assert not any("quant" in request.path for request in server.requests)


def test_asking_for_the_quantization_that_is_there(stream):
    folder = FIXTURES / "awq"
    expected = stream(folder)(IDS).logits
    for config in (transformers.AwqConfig(bits=4), {"quant_method": "awq"}):
        assert torch.equal(stream(folder, quantization_config=config)(IDS).logits, expected)
    with pytest.raises(LayerfeedError, match=r"asks for bitsandbytes.*with awq already"):
        stream(folder, load_in_4bit=True)


def test_dequantize_leaves_the_activations_alone(stream, ram_path):
    """So does transformers 5.27, but not 5.17. The reference is therefore a config without them."""
    folder = write_compressed(ram_path, "W8A8")
    config = transformers.CompressedTensorsConfig(dequantize=True)
    found = stream(folder, exact=True, quantization_config=config)(IDS).logits
    assert not torch.allclose(found, reference_logits(folder), atol=1e-4)
    groups = json.loads((folder / "config.json").read_text())["quantization_config"][
        "config_groups"
    ]
    edit_scheme(folder, config_groups={"group_0": groups["group_0"] | {"input_activations": None}})
    torch.testing.assert_close(found, reference_logits(folder))

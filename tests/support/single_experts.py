"""Checkpoints that store each expert as linear layers, as quantizers leave them."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, reference, write_llama
from tests.support.encodings import USUAL, random_matrix

EXPERTS, LAYERS, HIDDEN, MLP = 8, 2, 128, 256
SIZES = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
SIZES |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "head_dim": 32}
_SINGLE = re.compile(r"experts\.(\w+\.)?\d+\.(\w+\.)?weight$")


def write_fused(folder, kind, dtype=torch.float32, **fields):
    own = {"intermediate_size_mlp": MLP} if kind == "llama4_text" else {}
    return write_llama(folder, kind=kind, dtype=dtype, **SIZES | own | fields)


def split(model, *, transposed, interleaved=False, unsloth=False):
    """The model's tensors, with linear layers for each expert as llm-compressor makes them."""
    tensors = {}
    for name, value in model.state_dict().items():
        path, found, leaf = name.partition(".experts.")
        if not found:
            tensors[name.replace("router.", "router.linear.") if unsloth else name] = value
            continue
        kind = "bias" if leaf.endswith("_bias") else "weight"
        projection = leaf.removesuffix("_bias")
        for number, rows in enumerate(value):
            rows = rows.T if transposed and kind == "weight" else rows
            layers = {projection: rows}
            if projection == "gate_up_proj" and not unsloth:
                halves = (rows[::2], rows[1::2]) if interleaved else rows.chunk(2)
                layers = dict(zip(("gate_proj", "up_proj"), halves, strict=True))
            for layer, part in layers.items():
                middle = f"{layer}s.{number}" if unsloth else f"{number}.{layer}"
                tensors[f"{path}.experts.{middle}.{kind}"] = part
    return {name: value.contiguous().clone() for name, value in tensors.items()}


def write_tensors(folder, like, tensors, scheme=None):
    folder.mkdir()
    shutil.copy(like / "config.json", folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if scheme:
        edit_json(folder / "config.json", quantization_config=scheme)
    return folder


def expert_bytes(folder):
    """Those of one expert."""
    tensors = load_file(folder / "model.safetensors")
    total = sum(value.nbytes for name, value in tensors.items() if ".experts." in name)
    return total // (LAYERS * EXPERTS)


def _matrices(tensors):
    return [name for name in tensors if _SINGLE.search(name)]


def _other_layers(tensors):
    names = tensors.keys() - set(_matrices(tensors))
    return sorted(name.removesuffix(".weight") for name in names if tensors[name].ndim == 2)


def to_bnb(tensors, bits=4):
    """Quantize the experts in place. Gives the scheme, and the values that they now stand for."""
    bnb = pytest.importorskip("bitsandbytes").functional
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    options = options if bits == 4 else {"load_in_8bit": True}
    config = transformers.BitsAndBytesConfig(
        **options, llm_int8_skip_modules=_other_layers(tensors)
    )
    values = dict(tensors)
    for name in _matrices(tensors):
        if bits == 4:
            tensors[name], state = bnb.quantize_4bit(tensors[name], quant_type="nf4")
            parts = state.as_dict(packed=True)
            tensors |= {f"{name}.{key}": part.clone() for key, part in parts.items()}
            values[name] = bnb.dequantize_4bit(tensors[name], state)
        else:
            tensors[name], scales, _ = bnb.int8_vectorwise_quant(tensors[name].half())
            tensors[name.removesuffix("weight") + "SCB"] = scales
    return config.to_dict(), values


def to_gptq(tensors):
    """As `to_bnb`, but with random values."""
    values = dict(tensors)
    for seed, name in enumerate(_matrices(tensors)):
        shape = tuple(tensors.pop(name).T.shape)
        matrix, value = random_matrix(USUAL["gptq"], shape, exponent=-7, seed=seed)
        values[name] = value.T.float().contiguous()
        parts = {"qweight": "codes", "qzeros": "zeros", "scales": "scales"}
        stem = name.removesuffix("weight")
        tensors |= {stem + key: matrix.parts[role] for key, role in parts.items()}
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}, values


def to_compressed(tensors, preset):
    """Quantize the experts in place with compressed-tensors' own compressor. Gives the scheme."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    layout = {"W4A16": "pack-quantized", "W8A8": "int-quantized"}.get(preset, "float-quantized")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = layout
    ignore = _other_layers(tensors)
    compressor = BaseCompressor.get_value_from_registry(layout)
    for name in _matrices(tensors):
        weight = tensors.pop(name)
        groups = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1])
        scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        parts = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        ignore=ignore,
        format=layout,
        quantization_status="compressed",
    )
    return config.model_dump(mode="json")


@torch.no_grad()
def holding(fused, values, **form):
    """The model in `fused`, whose experts have the `values` of the layers that `split` made."""
    model = reference(fused)
    for path, module in model.named_modules():
        if not path.endswith(".experts"):
            continue
        for number in range(EXPERTS):
            for projection in ("gate_up_proj", "down_proj"):
                rows = getattr(module, projection)[number]
                rows = rows.T if form["transposed"] else rows
                if form.get("unsloth"):
                    rows.copy_(values[f"{path}.{projection}s.{number}.weight"])
                elif projection == "down_proj":
                    rows.copy_(values[f"{path}.{number}.down_proj.weight"])
                else:
                    halves = (rows[::2], rows[1::2]) if form.get("interleaved") else rows.chunk(2)
                    for half, layer in zip(halves, ("gate_proj", "up_proj"), strict=True):
                        half.copy_(values[f"{path}.{number}.{layer}.weight"])
    return model

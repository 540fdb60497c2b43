"""Quantized checkpoints, each written by its format's own tool."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, edit_tensors, reference, write_llama
from tests.support.encodings import USUAL, random_matrix

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
MOE = WIDE | {"kind": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2}
MOE |= {"moe_intermediate_size": 128, "head_dim": 32}


def write_bnb(folder, fields=WIDE, dtype=torch.bfloat16, **options):
    plain = write_llama(folder / "plain", dtype=dtype, **fields)
    return quantize_bnb(plain, folder / "quantized", **options)


def quantize_bnb(plain, folder, **options):
    pytest.importorskip("bitsandbytes")
    options = options or {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = transformers.BitsAndBytesConfig(**options)
    reference(plain, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return folder


def bnb_reference(folder, **options):
    model = reference(folder, device_map="cpu", **options)
    for module in model.modules():
        # On some CPUs bitsandbytes would requantize for a kernel that rounds its scales.
        module.support_avx512bf16_for_cpu = False
    return model


def write_compressed(folder, preset, dtype=torch.float32, fields=WIDE, **weights):
    plain = write_llama(folder / "plain", dtype=dtype, **fields)
    return quantize_compressed(plain, folder / "quantized", preset, **weights)


def quantize_compressed(plain, folder, preset, **weights):
    """`preset` is the name of one for every linear layer, or gives a name for each target."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = reference(plain)
    groups = {}
    for target, name in (preset if isinstance(preset, dict) else {"Linear": preset}).items():
        scheme = groups[f"group_{len(groups)}"] = preset_name_to_scheme(name, [target])
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            grid = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
            rows, columns = module.weight.shape
            blocks = module.weight.data.view(grid[0], rows // grid[0], grid[1], columns // grid[1])
            global_scale = getattr(module, "weight_global_scale", None)
            if global_scale is not None:
                global_scale.data = generate_gparam(blocks.amin(), blocks.amax())
            about = module.quantization_scheme.weights
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), about, global_scale)
            for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
                if (target := getattr(module, name, None)) is not None:
                    target.data = value.view(target.shape).to(target.dtype)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.01)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.fill_(100)
    compressor = ModelCompressor.from_pretrained_model(model)
    with torch.compiler.set_stance("force_eager"):  # Compiling its FP4 functions takes seconds.
        compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def write_fp8(folder, fields=WIDE, block=(32, 64), fused=False):
    """transformers' quantizer asks for a GPU, so its conversion is called on its own."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    write_llama(folder, dtype=torch.bfloat16, **fields)
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = reference(folder).state_dict() if fused else load_file(folder / "model.safetensors")
    for name in [name for name in tensors if re.search(r"_proj(\.weight)?$", name)]:
        key = name if name.endswith(".weight") else f"{name}.weight"
        made = quantize.convert({key: [tensors.pop(name)]})
        tensors |= {name: made[key], f"{name}_scale_inv": made[f"{key}_scale_inv"]}
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return folder


def write_mxfp4(folder):
    """Any bytes are valid MXFP4. The format's own quantizer needs a GPU."""
    fields = {"kind": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16}
    write_llama(folder, dtype=torch.bfloat16, **WIDE | fields)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def write_fbgemm(folder, fields):
    """FP8 by rows in `folder`, whose values in float32 are the model in `folder / "plain"`.

    FBGEMM needs a GPU. The shapes of the scales are those of transformers' modules for it.
    """
    plain = write_llama(folder / "plain", **fields)
    values = {name: value.clone() for name, value in load_file(plain / "model.safetensors").items()}
    tensors = dict(values)
    for name in [name for name in values if re.search(r"_proj(\.weight)?$", name)]:
        scale = values[name].abs().amax(1, keepdim=True) / 448  # Of the inputs, fused or not.
        tensors[name] = (values[name] / scale).to(torch.float8_e4m3fn)
        values[name] = tensors[name].float() * scale
        tensors[f"{name}_scale"] = scale.mT.contiguous() if name.endswith("down_proj") else scale
    save_file(tensors, folder / "model.safetensors")
    edit_tensors(plain / "model.safetensors", lambda _: values)
    shutil.copy(plain / "config.json", folder)
    scheme = transformers.FbgemmFp8Config().to_dict()
    edit_json(folder / "config.json", quantization_config=scheme)
    return folder


def write_gptq(folder, fields):
    """Random GPTQ in `folder`, whose values in float32 are the model in `folder / "plain"`."""
    plain = write_llama(folder / "plain", **fields)
    values = load_file(plain / "model.safetensors")
    tensors = dict(values)
    for seed, name in enumerate(name for name in values if name.endswith("_proj.weight")):
        shape = tuple(tensors.pop(name).T.shape)
        matrix, value = random_matrix(USUAL["gptq"], shape, exponent=-7, seed=seed)
        values[name] = value.T.float().contiguous()
        parts = {"qweight": "codes", "qzeros": "zeros", "scales": "scales"}
        tensors |= {name[:-6] + key: matrix.parts[role] for key, role in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    save_file(values, plain / "new.safetensors")
    (plain / "new.safetensors").replace(plain / "model.safetensors")
    shutil.copy(plain / "config.json", folder)
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
    edit_json(folder / "config.json", quantization_config=scheme)
    return folder


def edit_scheme(folder, **fields):
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=scheme | fields)

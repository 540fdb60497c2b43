"""The launches and syncs of a quantized layer of a 70B model, on the simulated GPU.

`python -m benchmarks.gpu_quantized [REV]` counts them for one token, beside those of an earlier
commit if one is named. `benchmarks.gpu` times the same formats on a real card.
"""

import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.earlier_commit import export, importing_from

ON_THE_SIMULATOR = "from tests import simulated_cuda; simulated_cuda.load_for_a_program()"
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
SHARE_OF_THE_LAUNCHES = 1 / 8
GROUP = 128
_Tensors = dict[str, Any]


def _words(rows: int, columns: int) -> Any:
    import torch

    return torch.randint(-(2**31), 2**31, (rows, columns), dtype=torch.int32)


def _bytes(rows: int, columns: int) -> Any:
    import torch

    return _words(rows, columns // 4).view(torch.uint8)


def _scales(*shape: int) -> Any:
    import torch

    return (torch.rand(shape) + 1) / 512


def _awq(outputs: int, inputs: int) -> _Tensors:
    return {
        "qweight": _words(inputs, outputs // 8),
        "qzeros": _words(inputs // GROUP, outputs // 8),
        "scales": _scales(inputs // GROUP, outputs).half(),
    }


def _gptq(order: str, outputs: int, inputs: int) -> _Tensors:
    import torch

    groups = getattr(torch, order)(inputs, dtype=torch.int32) // GROUP
    return _awq(outputs, inputs) | {"qweight": _words(inputs // 8, outputs), "g_idx": groups}


def _gptq_8_bit(outputs: int, inputs: int) -> _Tensors:
    tensors = _gptq("arange", outputs, inputs)
    return tensors | {
        "qweight": _words(inputs // 4, outputs),
        "qzeros": _words(inputs // GROUP, outputs // 4),
        "scales": tensors["scales"] / 16,
    }


def _nf4(outputs: int, inputs: int) -> _Tensors:
    import bitsandbytes.functional as bnb
    import torch

    blocks = outputs * inputs // 64
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [outputs, inputs]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.04}
    return {
        "weight": _bytes(outputs, inputs // 2).view(-1, 1),
        "weight.absmax": _bytes(1, blocks).flatten(),
        "weight.quant_map": bnb.get_4bit_type("nf4", device="cpu").clone(),
        "weight.nested_absmax": _scales(-(-blocks // 256)),
        "weight.nested_quant_map": bnb.create_dynamic_map(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*json.dumps(state).encode()]).byte(),
    }


def _int4(outputs: int, inputs: int) -> _Tensors:
    import torch

    return {
        "weight_packed": _words(outputs, inputs // 8),
        "weight_scale": _scales(outputs, inputs // GROUP).half(),
        "weight_shape": torch.tensor([outputs, inputs]),
    }


def _fp8(outputs: int, inputs: int) -> _Tensors:
    import torch

    below_two = _bytes(outputs, inputs).bitwise_and_(0xBF)
    return {
        "weight": below_two.view(torch.float8_e4m3fn),
        "weight_scale_inv": _scales(-(-outputs // GROUP), inputs // GROUP) * 8,
    }


def _mxfp4(outputs: int, inputs: int) -> _Tensors:
    """As DeepSeek stores it, which unlike gpt-oss's way also serves for a dense layer."""
    import torch

    scales = torch.randint(118, 121, (outputs, inputs // 32), dtype=torch.uint8)
    return {"weight": _bytes(outputs, inputs // 2).view(torch.int8), "weight_scale": scales}


def _nvfp4(outputs: int, inputs: int) -> _Tensors:
    """As ModelOpt stores it."""
    import torch

    return {
        "weight": _bytes(outputs, inputs // 2),
        "weight_scale": (_scales(outputs, inputs // 16) * 2**16).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(2e-5),
    }


def _mxfp8(outputs: int, inputs: int) -> _Tensors:
    import torch

    scales = torch.randint(120, 123, (outputs, inputs // 32), dtype=torch.uint8)
    return {"weight": _fp8(outputs, inputs)["weight"], "weight_scale": scales}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
FORMATS: dict[str, tuple[Callable[[int, int], _Tensors], dict[str, Any]]] = {
    "GPTQ": (partial(_gptq, "arange"), _GPTQ | {"desc_act": False}),
    "GPTQ act-order": (partial(_gptq, "randperm"), _GPTQ | {"desc_act": True}),
    "AWQ": (_awq, _GPTQ | {"quant_method": "awq"}),
    "NF4 nested": (_nf4, {"load_in_4bit": True, "bnb_4bit_compute_dtype": "float16"}),
    "compressed-tensors int4": (_int4, _COMPRESSED | {"config_groups": {"group_0": _W4A16}}),
    "FP8": (_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "MXFP4": (_mxfp4, {"quant_method": "fp8"}),
    "NVFP4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "GPTQ 8-bit": (_gptq_8_bit, _GPTQ | {"bits": 8, "desc_act": False}),
    "MXFP8": (_mxfp8, {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
}
LIBRARIES = {"NF4 nested": "bitsandbytes", "compressed-tensors int4": "compressed_tensors"}


def write_layer(folder: str | Path, name: str, fields: dict[str, int]) -> None:
    """A Llama of one layer and a tiny vocabulary, with random codes in one of the `FORMATS`."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    make, scheme = FORMATS[name]
    fields = fields | {"num_hidden_layers": 1, "vocab_size": 320}
    config = LlamaConfig(**fields, dtype="float16", architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        weights = LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    tensors = {}
    for key, weight in weights.items():
        if key.endswith("_proj.weight"):
            stem = key.removesuffix("weight")
            tensors |= {stem + part: value for part, value in make(*weight.shape).items()}
        else:
            tensors[key] = (torch.randn(weight.shape) * 0.02 + (weight.ndim == 1)).half()
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    stored = config.to_dict() | {"quantization_config": scheme}
    Path(folder, "config.json").write_text(json.dumps(stored))


def open_as_if_large(folder: str, **options: Any) -> Any:
    """With whole matrices for units, as 80 layers have. One layer alone would be cut finer."""
    from layerfeed.api.options import parse_options
    from layerfeed.models.open import open_model

    location, settings = parse_options(folder, {"device": "cuda"} | options)
    limits = dataclasses.replace(settings.limits, least_cap=256 << 20)
    return open_model(location, dataclasses.replace(settings, limits=limits))


def count_layer(model: Any) -> tuple[int, int]:
    """The launches and the syncs of its layer, for one token, in a pass after the first."""
    import torch

    from tests.simulated_cuda.device import simulator

    marks = []

    def mark(*_: object) -> None:
        marks.append((simulator.state.launches, simulator.state.syncs))

    layer = model.model.layers[0]
    with layer.register_forward_pre_hook(mark), layer.register_forward_hook(mark):
        for _ in range(2):
            model(torch.tensor([[3]], device="cuda"))
    before, after = marks[-2:]
    return after[0] - before[0], after[1] - before[1]


def count_formats(work: str, is_earlier: bool) -> dict[str, tuple[int, int]]:
    """Each layer is resident in the automatic budget of a card with 16 GB.

    The formats that an earlier commit refuses are left out.
    """
    from layerfeed.common.errors import UnsupportedError

    if not is_earlier:  # Triton cannot run on the simulated device, but bitsandbytes can.
        from layerfeed.weights.kernels.gpu import by_bitsandbytes

        by_bitsandbytes.TRIAL.failure = "It is turned off."
    counts = {}
    for name in FORMATS:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            write_layer(folder, name, LLAMA_70B)
            try:
                model = open_as_if_large(folder)
            except UnsupportedError:
                if is_earlier:
                    continue
                raise
            with model.feed:
                counts[name] = count_layer(model)
    return counts


def time_formats(work: str, fields: dict[str, int]) -> dict[str, Any]:
    """For each format and number of tokens: the kernels, their error and the seconds of a layer.

    The layer is resident. `exact=True`, which takes the plain path, is what it is compared with.
    """
    import importlib.util

    import torch

    def run(folder: str, tokens: int, *, exact: bool) -> tuple[Any, float, list[str]]:
        model = open_as_if_large(folder, exact=exact)
        ids = torch.arange(3, 3 + tokens, device="cuda")[None]
        with model.feed:
            logits = model(ids).logits.float()
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(passes):
                model(ids)
            torch.cuda.synchronize()
            seconds = (time.perf_counter() - began) / passes
            return logits, seconds, [*model.lm_head.weight.state.provider.multiplier.calls]

    passes, many = (10, 256) if torch.version.cuda else (1, 9)
    rows = {}
    for name in FORMATS:
        if name in LIBRARIES and not importlib.util.find_spec(LIBRARIES[name]):
            continue
        with tempfile.TemporaryDirectory(dir=work) as folder:
            write_layer(folder, name, fields)
            for tokens in (1, many):
                expected, plain_seconds, _ = run(folder, tokens, exact=True)
                logits, seconds, kernels = run(folder, tokens, exact=False)
                error = float((logits - expected).abs().max() / expected.abs().max())
                if not error < 0.03:
                    raise SystemExit(f"{name}: {kernels} change the logits by {error}.")
                row = {"kernels": kernels, "seconds": seconds, "plain_seconds": plain_seconds}
                rows[f"{name}, {tokens} token{'s' * (tokens > 1)}"] = row
    return rows


def main(commit: str | None = None) -> None:
    def count(source: Path, *, is_earlier: bool) -> dict[str, Any]:
        setup = f"{ON_THE_SIMULATOR}\n{importing_from(source)}"
        return harness.run_apart(count_formats, work, is_earlier, setup=setup)

    harness.describe_machine()
    harness.WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.WORK) as work:
        now = count(harness.ROOT / "src", is_earlier=False)
        earlier = count(export(commit, Path(work)), is_earlier=True) if commit else {}
    for name, (launches, syncs) in now.items():
        harness.report(name, f"{launches} launches, {syncs} syncs", "no sync", syncs == 0)
        if earlier and name not in earlier:
            harness.report(f"  at {commit}", "not supported")
        elif earlier:
            then, syncs_then = earlier[name]
            met = launches <= SHARE_OF_THE_LAUNCHES * then
            target = f"an eighth, with 1/{then / launches:.1f}"
            harness.report(f"  at {commit}", f"{then} launches, {syncs_then} syncs", target, met)


if __name__ == "__main__":
    main(*sys.argv[1:])

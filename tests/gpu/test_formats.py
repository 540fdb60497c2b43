"""Quantized weights, experts and adapters on `cuda`, against their own libraries."""

from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import IDS, greedy, reference, weight_bytes, write_llama
from tests.support.quantized import (
    MOE,
    bnb_reference,
    write_bnb,
    write_compressed,
    write_fp8,
    write_mxfp4,
)
from tests.weights.quantized.test_formats import GPTQ
from tests.weights.quantized.test_published import PUBLISHED, assert_gives_its_logits

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"
pytestmark = pytest.mark.filterwarnings("ignore")
eager_reference = partial(reference, experts_implementation="eager")
WIDENED = {"dtype": "float32"}  # For mixtures. In bfloat16, rounding can change a router's pick.


@torch.no_grad()
def check(on_gpu, folder, loaded, rounding=3e-2, **options):
    """The reference computes on the CPU, where its numbers are known to be right."""
    expected = loaded(input_ids=IDS).logits
    tolerance = {"rtol": 0, "atol": rounding * expected.abs().max().item()}
    for how in ({"exact": True}, {}, {"device_memory": "auto"}):
        model = on_gpu(folder, **how, **options)
        for _ in range(2):
            logits = model(input_ids=IDS.cuda()).logits
            assert logits.is_cuda
            torch.testing.assert_close(logits.cpu(), expected, **tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True, "llm_int8_threshold": 2.5},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_bitsandbytes(on_gpu, tmp_path, options):
    folder = write_bnb(tmp_path, dtype=torch.float32, **options)
    check(on_gpu, folder, bnb_reference(folder), 3e-2 if "load_in_8bit" in options else 1e-3)


@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        ("W4A16_ASYM", {"group_size": 32}),
        ("W8A16", {}),
        ("W8A16", {"symmetric": False}),
        ("W4A16", {"num_bits": 2, "group_size": 32}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {"block_structure": [32, 64]}),
    ],
    ids=str,
)
def test_compressed_tensors(on_gpu, tmp_path, preset, weights):
    pytest.importorskip("compressed_tensors")
    folder = write_compressed(tmp_path, preset, **weights)
    check(on_gpu, folder, reference(folder))


@pytest.mark.parametrize("fused", [False, True])
def test_fp8(on_gpu, tmp_path, fused):
    per_expert = write_fp8(tmp_path / "reference", MOE)
    folder = write_fp8(tmp_path / "fused", MOE, fused=True) if fused else per_expert
    config = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = eager_reference(per_expert, quantization_config=config, device_map="cpu", **WIDENED)
    check(on_gpu, folder, loaded, 1e-3, **WIDENED)


def test_mxfp4(on_gpu, tmp_path):
    folder, config = write_mxfp4(tmp_path), transformers.Mxfp4Config(dequantize=True)
    loaded = eager_reference(folder, quantization_config=config, device_map="cpu")
    check(on_gpu, folder, loaded.float(), 1e-3, **WIDENED)


@pytest.mark.parametrize("name", ["awq", *GPTQ])
@pytest.mark.parametrize("exact", [False, True])
def test_awq_and_gptq(on_gpu, name, exact):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    ids, logits = expected.pop("input_ids"), expected.pop("logits")
    model = on_gpu(FIXTURES / name, exact=exact)
    torch.testing.assert_close(model(input_ids=ids.cuda()).logits.cpu(), logits, rtol=0, atol=1e-2)
    for key, weight in expected.items():
        assert torch.equal(model.get_parameter(key).clone().cpu(), weight)


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name.startswith("modelopt")])
def test_modelopt(on_gpu, name):
    for how in ({"exact": True}, {}):
        assert_gives_its_logits(on_gpu(FIXTURES / name, **how, **WIDENED), name)


def test_nvfp4_whose_global_scale_divides(on_gpu, tmp_path):
    pytest.importorskip("compressed_tensors")
    with torch.compiler.set_stance("force_eager"):
        folder = write_compressed(tmp_path, "NVFP4A16", torch.bfloat16)
        check(on_gpu, folder, reference(folder))


@pytest.mark.parametrize(("host", "device"), [("min", "min"), (0.4, 0.4), (2, 0.3), (0.3, 2)])
@torch.no_grad()
def test_experts_by_routing(on_gpu, tmp_path, host, device):
    fields = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    folder = write_llama(tmp_path, kind="qwen3_moe", **fields)
    host, device = (s if s == "min" else int(s * weight_bytes(folder)) for s in (host, device))
    model = on_gpu(folder, host_memory=host, device_memory=device, exact=True)
    assert runtime_of(model).pipeline.routes_experts == (
        device == "min" or device < weight_bytes(folder)
    )
    loaded, crowd = eager_reference(folder).cuda(), torch.arange(3, 303).view(4, 75)
    for ids in (IDS, crowd, crowd, IDS[:1, :1], IDS):
        assert torch.equal(model(input_ids=ids.cuda()).logits, loaded(input_ids=ids.cuda()).logits)
    assert torch.equal(greedy(model, count=10), greedy(loaded, count=10))


def test_resident_experts_take_transformers_own_kernel(on_gpu, tmp_path):
    folder = write_llama(tmp_path, **MOE)
    model = on_gpu(folder, host_memory="auto", device_memory="auto")
    assert not runtime_of(model).pipeline.routes_experts
    assert torch.equal(greedy(model), greedy(reference(folder).cuda()))


@pytest.mark.parametrize(
    ("base", "fields"),
    [
        ({}, {}),
        ({}, {"use_dora": True}),
        ({}, {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
        (MOE, {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
    ids=["lora", "dora", "tables", "experts"],
)
def test_adapters(on_gpu, tmp_path, base, fields):
    peft = pytest.importorskip("peft", "0.22")
    from tests.models.loading.test_adapter import write_adapter

    folder = write_llama(tmp_path / "base", **base)
    adapter = write_adapter(folder, tmp_path / "lora", **fields)
    loaded = peft.PeftModel.from_pretrained(reference(folder), adapter, torch_device="cpu")
    assert not torch.allclose(loaded(IDS).logits, reference(folder)(IDS).logits, atol=0.05)
    check(on_gpu, folder, loaded, 1e-3, adapter=adapter)

"""Gradients through each quantized format, against a plain model with the expanded weights."""

from functools import partial

import pytest
import torch

from tests.support import single_experts as single
from tests.support.checkpoints import IDS, reference
from tests.support.gradients import (
    add_lora,
    assert_same_gradients,
    assert_same_step,
    examples,
    expanded,
    gradients_of,
    plain_step_of,
    step_of,
)
from tests.support.quantized import (
    MOE,
    WIDE,
    write_bnb,
    write_compressed,
    write_fbgemm,
    write_fp8,
    write_gptq,
    write_mxfp4,
)
from tests.weights.kernels.products import kernels_used
from tests.weights.quantized.test_formats import FIXTURES, GPTQ
from tests.weights.quantized.test_published import PUBLISHED

pytestmark = pytest.mark.filterwarnings("ignore")
ONE_LAYER = WIDE | {"num_hidden_layers": 1}
bnb = partial(write_bnb, dtype=torch.float32)


def split_experts(folder, kind, **form):
    fused = single.write_fused(folder / "fused", kind)
    tensors = single.split(reference(fused), **form)
    return single.write_tensors(folder / "split", fused, tensors, single.to_bnb(tensors)[0])


WRITERS = {
    "nf4": partial(
        bnb, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "fp4": partial(bnb, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "nf4 in GPT-2": partial(bnb, fields={"kind": "gpt2", "num_hidden_layers": 2}),
    "W4A16": partial(write_compressed, preset="W4A16_ASYM", group_size=32),
    "W8A16": partial(write_compressed, preset="W8A16"),
    "NVFP4A16": partial(write_compressed, preset="NVFP4A16"),
    "MXFP4A16": partial(write_compressed, preset="MXFP4A16"),
    "fp8": write_fp8,
    "fp8 experts": partial(write_fp8, fields=MOE),
    "fbgemm": partial(write_fbgemm, fields=WIDE),
    "mxfp4 experts": write_mxfp4,
    "gptq experts": partial(write_gptq, fields=MOE),
    "Llama 4's experts": partial(split_experts, kind="llama4_text", transposed=True),
    "interleaved experts": partial(
        split_experts, kind="gpt_oss", transposed=True, interleaved=True
    ),
}
WRITERS |= {name: lambda _, name=name: FIXTURES / name for name in ("awq", *GPTQ, *PUBLISHED)}
ROUNDING = {
    "int8": partial(bnb, fields=ONE_LAYER, load_in_8bit=True),
    "W8A8": partial(write_compressed, preset="W8A8", fields=ONE_LAYER),
    "FP8_DYNAMIC": partial(write_compressed, preset="FP8_DYNAMIC", fields=ONE_LAYER),
}


@pytest.mark.parametrize("name", WRITERS)
def test_lora(stream, ram_path, name, caplog):
    open_model = partial(stream, WRITERS[name](ram_path), dtype="float32")
    exact = open_model(exact=True)
    ids = IDS % exact.config.vocab_size
    expected = plain_step_of(add_lora(expanded(exact)), examples(ids))
    assert_same_gradients(gradients_of(add_lora(exact), ids), expected[1])
    caplog.clear()
    sliced = add_lora(open_model(least_cap=2048))
    assert_same_gradients(gradients_of(sliced, ids), expected[1])
    if "GPT-2" not in name:  # It has dropout.
        assert_same_step(step_of(sliced, examples(ids), ids.shape[1]), expected)
    assert kernels_used(sliced)
    assert "needed whole" not in caplog.text


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", ROUNDING)
def test_the_gradient_passes_straight_through_a_rounding_of_the_inputs(
    stream, ram_path, name, exact
):
    layer = stream(ROUNDING[name](ram_path), exact=exact).model.layers[0].mlp.up_proj
    x, weight = torch.randn(5, 128, requires_grad=True), layer.weight.clone()
    output = layer(x)
    assert torch.equal(output, layer(x.detach()))
    assert not torch.allclose(output, x @ weight.T, atol=1e-4)
    gradient = torch.randn_like(output)
    torch.testing.assert_close(torch.autograd.grad(output, x, gradient)[0], gradient @ weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["nf4", "gptq", "fp8 experts"])
def test_in_16_bits_with_many_tokens(stream, ram_path, name, dtype):
    model = stream(WRITERS[name](ram_path), dtype=dtype)
    rows = examples(torch.arange(400).view(2, 200) % model.config.vocab_size)
    expected = plain_step_of(add_lora(expanded(model)), rows)
    assert_same_step(step_of(add_lora(model), rows), expected, share=0.25)

"""Experts that are stored one by one, where transformers has no conversion for them."""

import pytest
import torch
import transformers

from layerfeed.common.errors import CheckpointError
from layerfeed.models.running.feed import runtime_of
from tests.support import single_experts as single
from tests.support.checkpoints import IDS, TINY, reference, weight_bytes, write_model
from tests.support.quantized import bnb_reference
from tests.support.single_experts import EXPERTS, LAYERS, split, write_fused, write_tensors

FORMS = {
    "llama4": ("llama4_text", {"transposed": True}),
    "granite": ("granitemoe", {"transposed": False}),
    "mixtral with other names": ("mixtral", {"transposed": False}),
    "gpt-oss by unsloth": ("gpt_oss", {"transposed": True, "unsloth": True}),
    "gpt-oss by llm-compressor": ("gpt_oss", {"transposed": True, "interleaved": True}),
}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    return write_fused(tmp_path_factory.mktemp("llama4"), "llama4_text")


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


def assert_routed_and_packed(model, folder, products=3):
    """A token reads only its two experts in each layer, and multiplies by them as they are."""
    expert = single.expert_bytes(folder)
    needed = weight_bytes(folder) - LAYERS * (EXPERTS - 2) * expert
    calls = runtime_of(model).provider.multiplier.calls
    calls.clear()
    before = model.feed.stats().bytes_read
    logits(model, IDS[:1, :1])
    assert needed / 2 < model.feed.stats().bytes_read - before <= needed
    assert calls == {"fused": LAYERS * 2 * products}


@pytest.mark.parametrize("name", FORMS)
def test_plain_experts_give_the_numbers_of_the_fused_model(stream, tmp_path, name):
    kind, form = FORMS[name]
    fused = write_fused(tmp_path / "fused", kind)
    loaded = reference(fused, experts_implementation="eager")
    folder = write_tensors(tmp_path / "split", fused, split(loaded, **form))
    expected = logits(loaded)
    assert torch.equal(logits(stream(folder, exact=True)), expected)
    for budget in ("min", "auto"):
        torch.testing.assert_close(logits(stream(folder, host_memory=budget)), expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("llama4", single.to_gptq),
        ("granite", single.to_bnb),
        ("gpt-oss by unsloth", single.to_bnb),
        ("gpt-oss by llm-compressor", single.to_gptq),
    ],
)
def test_quantized_experts_are_routed_and_stay_packed(stream, tmp_path, caplog, name, quantize):
    kind, form = FORMS[name]
    fused = write_fused(tmp_path / "fused", kind)
    tensors = split(reference(fused), **form)
    scheme, values = quantize(tensors)
    folder = write_tensors(tmp_path / "split", fused, tensors, scheme)
    model = stream(folder)
    torch.testing.assert_close(
        logits(model), logits(single.holding(fused, values, **form)), **CLOSE
    )
    assert_routed_and_packed(model, folder, products=2 if form.get("unsloth") else 3)
    assert not [record for record in caplog.records if record.name == "layerfeed"]


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC", "W8A8", "nf4", "int8"])
def test_llama4_has_the_numbers_of_transformers_own_layers(stream, llama4, tmp_path, preset):
    tensors = split(reference(llama4), transposed=True)
    if preset in ("nf4", "int8"):
        scheme, _ = single.to_bnb(tensors, bits=4 if preset == "nf4" else 8)
    else:
        scheme = single.to_compressed(tensors, preset)
    folder = write_tensors(tmp_path / "split", llama4, tensors, scheme)
    loaded = bnb_reference(folder)
    assert type(loaded.model.layers[0].feed_forward.experts).__name__.startswith("Sequential")
    expected = logits(loaded)
    assert torch.equal(logits(stream(folder, exact=True)), expected)
    model = stream(folder)
    # A last bit can tip the rounding of an activation, in a few of the tokens.
    is_close = torch.isclose(logits(model), expected, **CLOSE).all(dim=-1)
    assert is_close.float().mean() >= (1 if preset in ("W4A16", "nf4") else 0.75)
    if preset != "int8":  # It has its library's product.
        assert_routed_and_packed(model, folder)


def test_a_loader_that_turns_fused_experts_leaves_these_as_they_are(stream, tmp_path):
    """Qwen3-VL's goes by the shape, which tells nothing of these square matrices."""
    text = TINY | {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 32, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [], "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    loaded = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    fused = write_model(loaded, tmp_path / "fused")
    folder = write_tensors(tmp_path / "split", fused, split(loaded, transposed=False))
    torch.testing.assert_close(logits(stream(folder)), logits(loaded), **CLOSE)


def without(ending):
    return lambda tensors: {n: value for n, value in tensors.items() if not n.endswith(ending)}


def cut(ending):
    return lambda tensors: {n: v[1:] if n.endswith(ending) else v for n, v in tensors.items()}


def turned(tensors):
    return {n: v.T.contiguous() if ".experts." in n else v for n, v in tensors.items()}


def numbered(tensors):
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    renamed = {}
    for name, value in tensors.items():
        layer = name.split(".")[-2]
        renamed[name.replace(layer, names[layer]) if ".experts." in name else name] = value
    return renamed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("1.feed_forward.experts.5.up_proj.weight"), r"lacks .*1.*experts.5.up_proj"),
        (cut("experts.3.down_proj.weight"), r"experts.3.down_proj.weight has the shape \[127, "),
        (cut("up_proj.weight"), "a gate_proj and an up_proj of different shapes"),
        (turned, "differs from the config"),
        (numbered, r"one by one, as in .*experts\.0\.w\d.weight, but none has a gate_proj"),
    ],
)
def test_experts_that_do_not_fit_are_refused(stream, llama4, tmp_path, damage, message):
    tensors = damage(split(reference(llama4), transposed=True))
    with pytest.raises(CheckpointError, match=message):
        stream(write_tensors(tmp_path / "split", llama4, tensors))


def test_a_damaged_layer_that_the_model_lacks_does_no_harm(stream, llama4, tmp_path):
    tensors = split(reference(llama4), transposed=True)
    tensors["model.layers.9.feed_forward.experts.1.up_proj.weight"] = torch.ones(2, 2)
    model = stream(write_tensors(tmp_path / "split", llama4, tensors))
    torch.testing.assert_close(logits(model), logits(reference(llama4)), **CLOSE)

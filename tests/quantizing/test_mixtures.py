"""Quantizing mixtures of experts, however their checkpoints store them."""

import re

import pytest
import torch
from transformers import conversion_mapping

from layerfeed import quantize
from tests.quantizing.test_formats import distance, tensors_in
from tests.support.checkpoints import IDS, bytes_per_pass, reference, weight_bytes, write_llama
from tests.support.quantized import MOE, WIDE, bnb_reference
from tests.weights.kernels.products import kernels_used

pytestmark = pytest.mark.filterwarnings("ignore")
LOCAL = WIDE | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128}
FIELDS = {
    "qwen3_moe": MOE,
    "mixtral": LOCAL | {"kind": "mixtral"},
    "llama4": LOCAL | {"kind": "llama4_text", "intermediate_size_mlp": 128, "head_dim": 32},
    "granite": LOCAL | {"kind": "granitemoe"},
    "gpt_oss": LOCAL | {"kind": "gpt_oss", "head_dim": 32},
}


def write_mixture(folder, kind, *, fused=False):
    write_llama(folder, dtype=torch.bfloat16, **FIELDS[kind])
    if not fused:
        return folder
    reference(folder).save_pretrained(folder / "fused", save_original_format=False)
    return folder / "fused"


def experts_of(model):
    weights = model.named_parameters()
    return {name: each.clone().double() for name, each in weights if each.ndim == 3}


def check_experts_shrank(stream, source, dest, most_moved=0.097, most_bytes=0.28):
    original = reference(source)
    model = stream(dest, exact=True)
    assert most_moved / 2 < distance(experts_of(model), experts_of(original)) < most_moved
    for name, weight in original.named_parameters():
        if "_proj" not in name or "bias" in name:  # Routers, norms, embeddings and the head.
            assert torch.equal(model.get_parameter(name).clone(), weight)
    matrices = [each for name, each in tensors_in(dest).items() if ".experts." in name]
    size = sum(each.nbytes for each in matrices if each.ndim == 2 and len(each) > 8)
    assert size <= most_bytes * 2 * sum(each.numel() for each in experts_of(original).values())
    return model, size


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "fused", "name", "limits"),
    [
        ("qwen3_moe", False, "int4", ()),
        ("qwen3_moe", False, "int8", (0.008, 0.51)),
        ("qwen3_moe", True, "fp8", (0.028, 0.51)),
        ("mixtral", True, "int4", ()),
        ("llama4", False, "int4", ()),
    ],
)
def test_experts_shrink_and_transformers_loads_them(
    stream, ram_path, caplog, kind, fused, name, limits
):
    source, dest = write_mixture(ram_path / "source", kind, fused=fused), ram_path / "dest"
    quantize(source, dest, format=name)
    assert "plain transformers" not in caplog.text
    model, size = check_experts_shrank(stream, source, dest, *limits)
    expected = reference(dest, experts_implementation="eager")(input_ids=IDS).logits
    assert torch.equal(model(input_ids=IDS).logits, expected)

    model = stream(dest)
    assert bytes_per_pass(model) < weight_bytes(dest) - size * 0.7
    assert set(kernels_used(model)) == {"fused"}


@pytest.mark.parametrize("kind", ["granite", "gpt_oss"])
def test_experts_that_transformers_has_no_rule_for(stream, ram_path, caplog, kind):
    source = write_mixture(ram_path / "source", kind)
    quantize(source, ram_path / "small")
    assert "not in plain transformers" in caplog.text
    check_experts_shrank(stream, source, ram_path / "small")

    caplog.clear()
    quantize(source, ram_path / "kept", keep_experts=True)
    assert "plain transformers" not in caplog.text
    loaded = reference(ram_path / "kept", experts_implementation="eager")
    assert distance(experts_of(loaded), experts_of(reference(source))) == 0
    found = stream(ram_path / "kept", exact=True)(input_ids=IDS).logits
    assert torch.equal(found, loaded(input_ids=IDS).logits)


def test_granites_experts_are_what_transformers_makes_of_them_given_a_rule(
    stream, ram_path, monkeypatch
):
    source = write_mixture(ram_path / "source", "granite")
    quantize(source, ram_path / "dest")
    found = stream(ram_path / "dest", exact=True)(input_ids=IDS).logits

    rules = conversion_mapping.get_checkpoint_conversion_mapping
    joining = rules("qwen2_moe")
    for number, rule in enumerate(joining):
        sides = [
            [pattern.replace("mlp.", "block_sparse_moe.") for pattern in patterns]
            for patterns in (rule.source_patterns, rule.target_patterns)
        ]
        joining[number] = type(rule)(*sides, rule.operations)
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: rules(kind) + joining if kind == "granitemoe" else rules(kind),
    )
    loaded = reference(ram_path / "dest", experts_implementation="eager")
    assert torch.equal(found, loaded(input_ids=IDS).logits)


def test_experts_that_stay_large_load_too(stream, ram_path):
    source = write_mixture(ram_path / "source", "mixtral")
    quantize(source, ram_path / "dest", keep_experts=True)
    loaded = reference(ram_path / "dest", experts_implementation="eager")
    assert distance(experts_of(loaded), experts_of(reference(source))) == 0
    found = stream(ram_path / "dest", exact=True)(input_ids=IDS).logits
    assert torch.equal(found, loaded(input_ids=IDS).logits)


def test_experts_that_share_their_bytes_in_a_pickle(stream, ram_path):
    source = write_mixture(ram_path / "source", "mixtral")
    tensors = tensors_in(source)
    shared = {name: tensors[re.sub(r"experts\.\d+", "experts.0", name)] for name in tensors}
    torch.save(shared, source / "pytorch_model.bin")
    quantize(source, ram_path / "dest", use_safetensors=False)
    expected = experts_of(reference(source, use_safetensors=False))
    assert 0.05 < distance(experts_of(reference(ram_path / "dest")), expected) < 0.097


def test_nf4_says_that_it_leaves_fused_experts(stream, ram_path, caplog):
    source = write_mixture(ram_path / "source", "qwen3_moe")
    quantize(source, ram_path / "dest", format="nf4")
    assert "experts and 1 more are not quantized: bitsandbytes has no fused" in caplog.text
    loaded = bnb_reference(ram_path / "dest", experts_implementation="eager")
    found = stream(ram_path / "dest", exact=True)(input_ids=IDS).logits
    assert torch.equal(found, loaded(input_ids=IDS).logits)

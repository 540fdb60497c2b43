"""Pre-quantized checkpoints, against each format's own library."""

import contextlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerfeed import LayerfeedError, pack, plan
from layerfeed.weights.recipes import evaluation
from tests.support.checkpoints import (
    IDS,
    bytes_per_pass,
    edit_json,
    edit_tensors,
    greedy,
    reference,
    weight_bytes,
    write_llama,
)
from tests.support.file_server import FileServer
from tests.support.quantized import (
    MOE,
    WIDE,
    bnb_reference,
    edit_scheme,
    quantize_bnb,
    write_bnb,
    write_compressed,
    write_fp8,
    write_mxfp4,
)
from tests.weights.kernels.products import always, kernels_used

FIXTURES = Path(__file__).parents[2] / "fixtures" / "quantized"
GPTQ = ["gptq", "gptq-act-order", "gptq-v2", "gptq-8bit", "gptq-dynamic"]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(evaluation, "_TILE_ON_CPU", 3000)


def assert_rounds_to(found, expected):
    rounding = (1e-4 if expected.dtype == torch.float32 else 3e-2) * expected.abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=rounding)


def inputs_of_steps(loaded):
    """The input of each module that picks experts or rounds activations, by the module's name.

    There a last bit can tip the choice, and the results then differ by far more than rounding.
    """
    inputs = {}
    with contextlib.ExitStack() as hooks:
        for name, module in loaded.named_modules():
            scheme = getattr(module, "quantization_scheme", None)
            if hasattr(module, "experts") or (scheme and scheme.input_activations):
                note = partial(lambda name, _, args: inputs.update({name: args[0].clone()}), name)
                hooks.enter_context(module.register_forward_pre_hook(note))
        loaded(input_ids=IDS)
    return inputs


def check_and_replace(expected, _, args):
    assert_rounds_to(args[0], expected)
    return expected.clone(), *args[1:]


@torch.no_grad()
def check(stream, folder, loaded, source=None, kernel="fused", **options):
    """Bit for bit when exact; to rounding in slices, and with everything kept."""
    logits, inputs = loaded(input_ids=IDS).logits, inputs_of_steps(loaded)
    model = stream(source or folder, exact=True, **options)
    for _ in range(2):
        torch.testing.assert_close(model(input_ids=IDS).logits, logits, rtol=0, atol=0)
    assert torch.equal(greedy(model), greedy(loaded))
    assert not kernels_used(model)
    for budget in ("min", "600KB", "auto"):
        model = stream(source or folder, host_memory=budget, upcast_is_faster=always, **options)
        for name, expected in inputs.items():
            model.get_submodule(name).register_forward_pre_hook(
                partial(check_and_replace, expected)
            )
        for _ in range(2):
            assert_rounds_to(model(input_ids=IDS).logits, logits)
        assert set(kernels_used(model)) == ({kernel} if kernel else set())


@pytest.fixture(scope="module")
def nf4(tmp_path_factory):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return write_bnb(tmp_path_factory.mktemp("nf4"), load_in_4bit=True, **options)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes_4bit(stream, tmp_path, kind, nested, dtype):
    folder = write_bnb(
        tmp_path,
        WIDE | {"attention_bias": True},
        dtype,
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=torch.bfloat16 if kind == "fp4" and nested else torch.uint8,
    )
    check(stream, folder, bnb_reference(folder))


def test_bitsandbytes_8bit(stream, tmp_path):
    fields = WIDE | {"attention_bias": True}
    folder = write_bnb(tmp_path, fields, torch.float32, load_in_8bit=True, llm_int8_threshold=2.5)
    check(stream, folder, bnb_reference(folder), kernel=None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compute_dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes_rows_that_end_inside_a_block(stream, tmp_path, dtype, compute_dtype):
    pytest.importorskip("bitsandbytes", "0.51", reason="Older releases expand such rows wrongly.")
    options = {"load_in_4bit": True, "bnb_4bit_compute_dtype": compute_dtype}
    folder = write_bnb(tmp_path, {"intermediate_size": 160}, dtype, **options)
    model, loaded = stream(folder, exact=True), bnb_reference(folder)
    for ids in (IDS, IDS[:1, :1]):
        assert torch.equal(model(ids).logits, loaded(ids).logits)


def test_bitsandbytes_on_transposed_layers(stream, tmp_path):
    plain = write_llama(tmp_path / "plain", kind="gpt2")
    folder = quantize_bnb(plain, tmp_path / "quantized")
    expected = bnb_reference(folder)(input_ids=IDS).logits
    torch.testing.assert_close(stream(folder)(input_ids=IDS).logits, expected)


def test_a_wrong_head_count_is_found_from_the_logical_shape(stream, tmp_path):
    folder = write_bnb(tmp_path, WIDE | {"num_key_value_heads": 4})
    loaded = bnb_reference(folder)
    edit_json(folder / "config.json", num_key_value_heads=2)
    wanted = r"k_proj.weight .*\[128, 128\].*\[64, 128\].*num_key_value_heads=4"
    with pytest.raises(LayerfeedError, match=wanted):
        stream(folder)
    check(stream, folder, loaded, num_key_value_heads=4)


def test_a_head_size_of_its_own(stream, tmp_path):
    folder = write_bnb(tmp_path, WIDE | {"head_dim": 48})
    check(stream, folder, bnb_reference(folder))


@pytest.mark.parametrize(
    ("preset", "weights"),
    [
        ("W4A16", {"group_size": 32}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("W4A16", {"strategy": "channel", "group_size": None}),
        ("W8A16", {}),
        ("W8A8", {}),
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {"block_structure": [32, 64]}),
    ],
    ids=str,
)
def test_compressed_tensors(stream, tmp_path, preset, weights):
    folder = write_compressed(tmp_path, preset, **weights)
    check(stream, folder, reference(folder))


def test_compressed_tensors_marked_frozen_and_in_another_dtype(stream, tmp_path):
    folder = write_compressed(tmp_path, "W8A8")
    loaded = reference(folder, dtype=torch.bfloat16)
    edit_scheme(folder, quantization_status="frozen")
    check(stream, folder, loaded, dtype="bfloat16")


def test_activations_are_rounded_where_tensor_subclasses_are_turned_off(stream, tmp_path):
    folder = write_compressed(tmp_path, "W8A8")
    model, expected = stream(folder, exact=True), reference(folder)(input_ids=IDS).logits
    with torch._C.DisableTorchFunctionSubclass():
        assert torch.equal(model(input_ids=IDS).logits, expected)


def test_compressed_tensors_with_act_order(stream, tmp_path):
    """Swapping two groups' scales and the index that names them changes nothing."""
    folder = write_compressed(tmp_path, "W4A16_ASYM", group_size=32)
    loaded = reference(folder)
    loaded(input_ids=IDS)

    def reverse_groups(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            stem, groups = name.removesuffix("scale"), tensors[name].shape[1]
            tensors |= {key: tensors[key].flip(1) for key in (name, f"{stem}zero_point")}
            tensors[f"{stem}g_idx"] = (torch.arange(groups * 32) // 32).flip(0).int()
        return tensors

    shuffled = shutil.copytree(folder, tmp_path / "shuffled")
    edit_tensors(shuffled / "model.safetensors", reverse_groups)
    check(stream, shuffled, loaded)


@pytest.mark.parametrize(
    ("fields", "fused"), [(WIDE, False), (MOE, False), (MOE, True)], ids=["dense", "moe", "fused"]
)
def test_fp8(stream, tmp_path, fields, fused):
    per_expert = write_fp8(tmp_path / "reference", fields)
    folder = write_fp8(tmp_path / "fused", fields, fused=True) if fused else per_expert
    check(stream, folder, reference(per_expert, experts_implementation="eager"))


def test_fp8_blocks_that_the_edge_cuts(stream, tmp_path):
    folder, name = write_fp8(tmp_path), "model.layers.0.mlp.up_proj.weight"
    scale = torch.rand(2, 2)
    edit_scheme(folder, weight_block_size=[256, 96])

    def rescale(tensors):
        for key in [key for key in tensors if key.endswith("_scale_inv")]:
            rows, columns = tensors[key.removesuffix("_scale_inv")].shape
            tensors[key] = torch.rand(-(-rows // 256), -(-columns // 96))
        return tensors | {f"{name}_scale_inv": scale}

    edit_tensors(folder / "model.safetensors", rescale)
    values = load_file(folder / "model.safetensors")[name].float()
    expected = values * scale[torch.arange(384) // 256][:, torch.arange(128) // 96]
    assert torch.equal(stream(folder, dtype="float32").get_parameter(name).clone(), expected)


def test_mxfp4(stream, tmp_path):
    folder = write_mxfp4(tmp_path)
    config = transformers.Mxfp4Config(dequantize=True)
    loaded = reference(folder, quantization_config=config, experts_implementation="eager")
    check(stream, folder, loaded)
    experts = 2 * 8 * 3 * 128 * 384 * 17 // 32
    dense = weight_bytes(folder) - experts
    assert bytes_per_pass(stream(folder)) < dense + experts * 2 / 8


@pytest.mark.parametrize("name", ["awq", *GPTQ])
@pytest.mark.parametrize("exact", [False, True])
def test_awq_and_gptq(stream, name, exact):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    ids, logits = expected.pop("input_ids"), expected.pop("logits")
    model = stream(FIXTURES / name, exact=exact)
    torch.testing.assert_close(model(input_ids=ids).logits, logits, rtol=0, atol=1e-2)
    assert exact or kernels_used(model).keys() <= {"fused", "expanding"}
    assert (
        kernels_used(model).total() == 0 if exact else kernels_used(model).total() >= len(expected)
    )
    assert len(expected) == (6 if name == "gptq-dynamic" else 7)
    for key, weight in expected.items():
        assert torch.equal(model.get_parameter(key).clone(), weight)


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq-act-order", "gptq-8bit", "gptq-dynamic"])
def test_awq_and_gptq_in_slices(stream, name):
    whole = stream(FIXTURES / name, dtype="float32", exact=True)
    model = stream(FIXTURES / name, dtype="float32", least_cap=1024)
    assert len(model.model.layers[0].mlp.down_proj.weight.state.pieces) >= 4
    torch.testing.assert_close(model(input_ids=IDS).logits, whole(input_ids=IDS).logits)


def test_a_gptq_zero_point_of_zero_borrows_from_its_neighbour(stream, tmp_path):
    """Version 1 is version 2 with 0x11111111 taken from each word, as GPTQModel writes it."""
    stem, weights = "model.layers.0.mlp.up_proj", []
    for layout, word in (("gptq_v2", 0x70305020), ("gptq", 0x70305020 - 0x11111111)):
        folder = shutil.copytree(FIXTURES / "gptq-v2", tmp_path / layout)
        edit_scheme(folder, format=layout, checkpoint_format=layout)
        zeros = {f"{stem}.qzeros": torch.full((2, 16), word, dtype=torch.int32)}
        edit_tensors(folder / "model.safetensors", lambda tensors, zeros=zeros: tensors | zeros)
        weights.append(stream(folder).get_parameter(f"{stem}.weight").clone())
    assert torch.equal(*weights)


def test_from_every_store(stream, nf4, s3, tmp_path):
    loaded = bnb_reference(nf4)
    pack(nf4, tmp_path / "packed")
    with FileServer(nf4) as server:
        check(stream, nf4, loaded, server.url, disk_cache="200KB", cache_dir=tmp_path / "cache")
    check(stream, nf4, loaded, s3.upload(nf4))
    check(stream, nf4, loaded, tmp_path / "packed")


def test_weights_stay_packed(stream, nf4):
    stored, expanded = weight_bytes(nf4), weight_bytes(nf4.parent / "plain")
    assert bytes_per_pass(stream(nf4)) < stored < expanded / 2
    kept = stream(nf4, host_memory=int(expanded * 0.7))
    assert bytes_per_pass(kept) <= 2 * WIDE["hidden_size"]  # A row of the embedding, at most.
    assert plan(nf4, device="cpu", host_memory="min").bytes_per_token < stored


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "hqq"}, "quantized with 'hqq'.*awq, bitsandbytes"),
        ({"bits": 3}, "gptq with 3 bits"),
        ({"checkpoint_format": "marlin"}, "the marlin layout"),
        ({"group_size": 16}, r"scales has the shape \[\d+, \d+\], and gptq needs"),
        ({"group_size": "many"}, "not valid gptq"),
        ({"quant_method": "awq"}, "awq with the gptq layout"),
        ({"quant_method": "fp8"}, "qweight holds quantized values.*lacks the scales"),
    ],
)
def test_a_scheme_that_cannot_be_read(stream, tmp_path, fields, message):
    folder = shutil.copytree(FIXTURES / "gptq", tmp_path / "gptq")
    edit_scheme(folder, **fields)
    with pytest.raises(LayerfeedError, match=message):
        stream(folder)


def test_act_order_that_the_config_denies(stream, tmp_path):
    folder = shutil.copytree(FIXTURES / "gptq-act-order", tmp_path / "gptq")
    edit_scheme(folder, desc_act=False)
    with pytest.raises(LayerfeedError, match="g_idx"):
        stream(folder)(input_ids=IDS)


@pytest.mark.parametrize("write", [write_fp8, write_bnb, write_mxfp4])
def test_packed_values_are_never_cast(stream, tmp_path, write):
    folder = write(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(LayerfeedError, match=r"holds quantized values.*no quantization_config"):
        stream(folder)
    edit_json(folder / "config.json", **config)

    def lose_a_scale(tensors):
        del tensors[next(name for name in tensors if "scale" in name or "absmax" in name)]
        return tensors

    edit_tensors(folder / "model.safetensors", lose_a_scale)
    with pytest.raises(LayerfeedError, match="lacks"):
        stream(folder)


def test_a_missing_extra_is_named(stream, nf4, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(LayerfeedError, match="pip install bitsandbytes"):
        stream(nf4)

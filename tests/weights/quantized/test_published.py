"""Checkpoints that ModelOpt, AutoRound and GPTQModel wrote, and how they declare themselves."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from layerfeed import LayerfeedError, pack
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.recipes import evaluation
from tests.support.checkpoints import IDS, edit_json, edit_tensors
from tests.support.file_server import FileServer
from tests.support.quantized import edit_scheme
from tests.weights.kernels.products import kernels_used
from tests.weights.quantized.test_formats import FIXTURES

MODELOPT = ["nvfp4", "nvfp4-awq", "nvfp4-fused", "fp8-fused", "fp8-channel", "mixed"]
AUTO_ROUND = ["symmetric", "asymmetric", "to-gptq", "to-awq", "floats", "nvfp4"]
PUBLISHED = [f"modelopt-{name}" for name in MODELOPT] + [
    f"auto-round-{name}" for name in AUTO_ROUND
]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(evaluation, "_TILE_ON_CPU", 1000)


@pytest.fixture
def copy_of(ram_path):
    return lambda name: shutil.copytree(FIXTURES / name, ram_path / name)


def scheme_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@torch.no_grad()
def assert_gives_its_logits(model, name):
    """AutoRound and GPTQModel computed their integer formats' logits from 16-bit weights."""
    expected = load_file(FIXTURES / name / "expected.safetensors")
    rounding = 1e-5 if name.startswith("modelopt") or name.endswith("floats") else 2e-2
    logits = model(input_ids=expected["input_ids"].to(model.device)).logits.cpu()
    torch.testing.assert_close(logits, expected["logits"].float(), rtol=0, atol=rounding)


@pytest.mark.parametrize("name", PUBLISHED)
def test_whole_in_slices_and_kept(stream, name, caplog):
    assert_gives_its_logits(stream(FIXTURES / name, dtype="float32", exact=True), name)
    for options in ({"least_cap": 1024}, {"host_memory": "auto"}):
        model = stream(FIXTURES / name, dtype="float32", **options)
        assert_gives_its_logits(model, name)
        for_pre_quant_scale = {"the plain path"} if "nvfp4-awq" in name else set()
        assert set(kernels_used(model)) == {"fused"} | for_pre_quant_scale
        if "least_cap" in options:
            assert len(model.model.layers[0].self_attn.o_proj.weight.state.pieces) > 1
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-nvfp4-fused", "modelopt-fp8-fused"])
def test_only_the_picked_experts_are_read(stream, name):
    model = stream(FIXTURES / name, dtype="float32")
    assert runtime_of(model).pipeline.routes_experts

    def bytes_read_for(ids):
        before = model.feed.stats().bytes_read
        for _ in range(10):
            model(input_ids=ids)
        return model.feed.stats().bytes_read - before

    assert bytes_read_for(IDS[:1, :1]) < 0.9 * bytes_read_for(IDS)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json"),
        ("modelopt-mixed", "hf_quant_config.json"),
        ("gptq-dynamic", "quantize_config.json"),
        ("awq", "quant_config.json"),
    ],
)
def test_settings_in_a_file_of_their_own_from_every_store(stream, copy_of, s3, name, file):
    folder = copy_of(name)
    if name == "awq":  # As AutoAWQ wrote it before 0.2.
        settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
        (folder / file).write_text(json.dumps(settings))
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "expected.safetensors").unlink()
    pack(folder, folder.with_name("packed"))
    with FileServer(folder) as server:
        for source in (server.url, s3.upload(folder), folder.with_name("packed")):
            model = stream(source, dtype="float32")
            assert_gives_its_logits(model, name)
            assert set(kernels_used(model)) == {"fused"}


EXPERTS = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_algo": "NVFP4", "quant_library": "modelopt"},
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        {"quant_method": "modelopt_fp4"},
        {"quant_algo": "NVFP4", "group_size": 16.0},
        FP8 | {"moe_quant_algo": "NVFP4", "group_size": 16},
        FP8 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": EXPERTS},
    ],
    ids=["no method", "nested", "implied", "with a point", "fp8", "fp8 by module"],
)
def test_the_ways_to_declare_nvfp4(stream, copy_of, scheme):
    folder = copy_of("modelopt-nvfp4")
    (folder / "hf_quant_config.json").unlink()
    edit_json(folder / "config.json", quantization_config=scheme)
    assert_gives_its_logits(stream(folder, dtype="float32"), folder.name)


@pytest.mark.parametrize("scheme", [FP8, {"quant_method": "modelopt"}], ids=["fp8", "modelopt"])
def test_a_config_that_needs_modelopts_own_file(stream, copy_of, scheme):
    folder = copy_of("modelopt-nvfp4")
    edit_json(folder / "config.json", quantization_config=scheme)
    assert_gives_its_logits(stream(folder, dtype="float32"), folder.name)
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(LayerfeedError, match=r"Restore config\.json and hf_quant_config\.json"):
        stream(folder)


def test_fp8_beside_nvfp4_experts_under_the_names_of_compressed_tensors(stream, copy_of):
    """MiniMax publishes this mixture. Its global scales divide."""

    def rename(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith(".weight")]:
            tensors[f"{name}_packed"] = tensors.pop(name)
            tensors[f"{name}_global_scale"] = 1 / tensors.pop(f"{name}_scale_2")
        return tensors

    folder = copy_of("modelopt-nvfp4")
    edit_tensors(folder / "model.safetensors", rename)
    scheme = {"quant_method": "mxfp8", "moe_quant_format": "nvfp4-pack-quantized"}
    edit_json(folder / "config.json", quantization_config=scheme)
    assert_gives_its_logits(stream(folder, dtype="float32"), folder.name)


def test_fused_experts_whose_rows_are_outputs(stream, copy_of):
    """The fused tensor is then a module's `weight`, and each expert has its own global scale."""
    folder = copy_of("modelopt-nvfp4")
    tensors = load_file(folder / "model.safetensors")
    experts = "model.layers.0.mlp.experts"
    fused = {
        f"{experts}.down_proj.{part}": torch.stack(
            [tensors.pop(f"{experts}.{number}.down_proj.{part}") for number in range(4)]
        )
        for part in ("weight", "weight_scale", "weight_scale_2")
    }
    edit_tensors(folder / "model.safetensors", lambda _: tensors | fused)
    mapping = {r"experts\.down_proj\.weight$": "experts.down_proj"}
    assert_gives_its_logits(stream(folder, dtype="float32", key_mapping=mapping), folder.name)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("modelopt-mixed", "quantized_layers"),
        ("auto-round-to-gptq", "dynamic"),
        ("auto-round-symmetric", "extra_config"),
    ],
)
def test_modules_that_had_other_names_in_memory(stream, copy_of, name, key):
    folder = copy_of(name)
    renamed = {
        rule.replace("_proj", "_old"): value for rule, value in scheme_of(folder)[key].items()
    }
    edit_scheme(folder, **{key: renamed})
    assert_gives_its_logits(stream(folder, dtype="float32"), name)


def test_rules_whose_order_was_lost(stream, copy_of):
    """transformers sorts the keys of a config that it saves."""
    folder = copy_of("gptq-dynamic")
    edit_scheme(folder, dynamic=dict(reversed(scheme_of(folder)["dynamic"].items())))
    assert_gives_its_logits(stream(folder, dtype="float32"), folder.name)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("auto-round-symmetric", "auto_round:gptq:exllamav2"),
        ("auto-round-asymmetric", "auto_round:exllamav2"),
    ],
)
def test_auto_round_as_it_was_declared_before_0_5(stream, copy_of, name, backend):
    folder = copy_of(name)
    edit_scheme(folder, quant_method="intel/auto-round", packing_format=None, backend=backend)
    assert_gives_its_logits(stream(folder, dtype="float32"), name)


def test_auto_round_packed_as_awq(stream, copy_of):
    """AutoRound 0.16.1 fails to write this itself. It packs with the class of its export to AWQ."""
    folder = copy_of("auto-round-to-awq")
    edit_scheme(folder, quant_method="auto-round", packing_format="auto_round:auto_awq")
    assert_gives_its_logits(stream(folder, dtype="float32"), folder.name)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("modelopt-nvfp4", {"group_size": 32}, "scales of the shape .* as NVFP4"),
        ("modelopt-nvfp4", {"quant_algo": "MXFP4"}, "float8_e4m3fn scales .* as MXFP4"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_SVD"}, "the algorithm NVFP4_SVD"),
        ("modelopt-fp8-channel", {"quant_algo": "FP8"}, r"scales of the shape \[\d+\] as FP8,"),
        ("modelopt-fp8-fused", {"quant_algo": "MXFP8"}, "as MXFP8"),
        ("gptq-dynamic", {"dynamic": None}, "scales has the shape"),
        ("gptq-dynamic", {"dynamic": {"+:.*": {"bits": 2}}}, "2 bits in model.layers"),
        ("gptq-dynamic", {"dynamic": {"+:(": {"bits": 8}}}, r"the pattern '\('"),
        ("gptq-8bit", {"bits": 4}, "scales has the shape"),
        ("gptq-8bit", {"bits": "8"}, "'8' bits in model.layers"),
        ("auto-round-symmetric", {"extra_config": {}}, "scales has the shape"),
        ("auto-round-symmetric", {"packing_format": "auto_round:mlx"}, "packing format"),
        ("auto-round-symmetric", {"act_bits": 8}, "quantized activations"),
        ("auto-round-symmetric", {"rotation_config": {"block_size": 32}}, "rotation_config"),
        ("auto-round-floats", {"data_type": "mx_int"}, "data type mx_int"),
    ],
)
def test_tensors_that_fit_no_declared_scheme(stream, copy_of, name, fields, message):
    folder = copy_of(name)
    edit_scheme(folder, **fields)
    with pytest.raises(LayerfeedError, match=message):
        stream(folder)


def test_a_module_must_have_the_format_that_names_it(stream, copy_of):
    folder = copy_of("modelopt-mixed")
    layers = scheme_of(folder)["quantized_layers"]
    edit_scheme(
        folder, quantized_layers=layers | {DOWN: {"quant_algo": "MXFP8"}, "x": layers[DOWN]}
    )
    with pytest.raises(LayerfeedError, match=f"as MXFP8, in {DOWN}"):
        stream(folder)


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_2"])
def test_a_lost_scale(stream, copy_of, part):
    folder = copy_of("modelopt-mixed")
    lost = f"{DOWN}.{part}"
    edit_tensors(folder / "model.safetensors", lambda t: {k: t[k] for k in t.keys() - {lost}})
    with pytest.raises(LayerfeedError, match="lacks"):
        stream(folder)


def test_an_8_bit_zero_point_of_zero_borrows_from_its_neighbour(stream, copy_of):
    folder, weights = copy_of("gptq-8bit"), []
    for layout, word in (("gptq_v2", 0x70005000), ("gptq", 0x70005000 - 0x01010101)):
        edit_scheme(folder, format=layout, checkpoint_format=layout)
        zeros = {f"{DOWN}.qzeros": torch.full((4, 16), word, dtype=torch.int32)}
        edit_tensors(folder / "model.safetensors", lambda tensors, zeros=zeros: tensors | zeros)
        weights.append(stream(folder).get_parameter(f"{DOWN}.weight").clone())
    assert torch.equal(*weights)

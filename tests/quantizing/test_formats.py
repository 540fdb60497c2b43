"""What `quantize` writes, as transformers and layerfeed each read it."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerfeed import LayerfeedError, quantize
from layerfeed.quantizing import tasks, writer
from tests.support.checkpoints import (
    IDS,
    edit_json,
    edit_tensors,
    reference,
    reference_logits,
    weight_files,
    write_llama,
    write_model,
    write_tokenizer,
)
from tests.support.quantized import WIDE, bnb_reference, write_fp8
from tests.weights.kernels.products import kernels_used

pytestmark = pytest.mark.filterwarnings("ignore")
# How far rounding moves normal weights, and the share of bfloat16's bytes that it leaves.
FORMATS = {
    "int4": (0.097, 0.28),
    "nf4": (0.092, 0.30),
    "int8": (0.008, 0.51),
    "fp8": (0.028, 0.51),
}
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def plain(ram):
    folder = write_llama(ram / "to-quantize", dtype=torch.bfloat16, attention_bias=True, **WIDE)
    write_tokenizer(folder)
    return folder


def tensors_in(folder):
    return {name: each for path in weight_files(folder) for name, each in load_file(path).items()}


def matrices_of(model):
    weights = model.named_parameters()
    return {name: each.clone().double() for name, each in weights if name.endswith("_proj.weight")}


def distance(found, expected):
    changes = sum((found[name] - expected[name]).square().sum() for name in expected)
    return (changes / sum(each.square().sum() for each in expected.values())).sqrt().item()


@torch.no_grad()
@pytest.mark.parametrize("name", FORMATS)
def test_transformers_loads_it_and_gives_the_same_logits(stream, plain, ram_path, caplog, name):
    quantize(plain, ram_path, format=name)
    load = bnb_reference if name == "nf4" else reference
    expected = load(ram_path)(input_ids=IDS).logits
    model = stream(ram_path, exact=True)
    assert torch.equal(model(input_ids=IDS).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(ram_path).chat_template

    fast = stream(ram_path)
    fast(input_ids=IDS[:1, :1])
    assert kernels_used(fast)["fused"] >= 14

    most_moved, most_bytes = FORMATS[name]
    moved = distance(matrices_of(model), matrices_of(reference(plain)))
    assert most_moved / 2 < moved < most_moved
    said = re.search(r"lossy: .* moved by ([\d.]+)%", caplog.text)
    assert float(said[1]) == pytest.approx(100 * moved, rel=0.05)

    before, after = tensors_in(plain), tensors_in(ram_path)
    for key in [key for key in before if not key.endswith("_proj.weight")]:
        assert torch.equal(after.pop(key), before.pop(key))
    sizes = [sum(each.nbytes for each in tensors.values()) for tensors in (before, after)]
    assert sizes[1] <= most_bytes * sizes[0]


def test_the_search_beats_plain_rounding_and_keeps_outliers(stream, ram_path):
    source = write_llama(ram_path / "source", **WIDE)

    def add_outliers(tensors):
        tensors[f"{UP}.weight"][0, ::64] = torch.tensor([0.6, -0.6])
        return tensors

    edit_tensors(source / "model.safetensors", add_outliers)
    original = matrices_of(reference(source))
    for name in ("int4", "nf4"):
        quantize(source, ram_path / name, format=name)
    found = matrices_of(stream(ram_path / "int4"))
    peaks = found[f"{UP}.weight"][0, ::64]
    assert peaks.tolist() == pytest.approx([0.6, -0.6], rel=0.01)

    def rounded(weight):
        groups = weight.view(-1, 64)
        scales = groups.abs().amax(1, keepdim=True) / 7.5  # As compressed-tensors chooses them.
        return ((groups / scales).round().clamp(-8, 7) * scales).view_as(weight)

    plainly = {name: rounded(weight) for name, weight in original.items()}
    assert distance(found, original) < 0.97 * distance(plainly, original)

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    by_library = matrices_of(stream(source, quantization_config=config, cache_dir=ram_path))
    searched = matrices_of(stream(ram_path / "nf4"))
    assert distance(searched, original) < 0.99 * distance(by_library, original)


@pytest.mark.parametrize("name", FORMATS)
def test_slices_give_the_same_bytes_as_whole_matrices(plain, ram_path, monkeypatch, name):
    quantize(plain, ram_path / "whole", format=name)
    for module in (tasks, writer):
        monkeypatch.setattr(module, "SLICE_BYTES", 5000)
    quantize(plain, ram_path / "sliced", format=name)
    (whole,), (sliced,) = weight_files(ram_path / "whole"), weight_files(ram_path / "sliced")
    assert whole.read_bytes() == sliced.read_bytes()


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_and_every_tensor_is_aligned(stream, ram_path, name):
    """Odd sizes everywhere, which int8's words do not divide."""
    sizes = {"vocab_size": 321, "intermediate_size": 101, "num_hidden_layers": 1, "mlp_bias": True}
    source = write_llama(ram_path / "source", dtype=torch.float16, **sizes)

    def clear_a_row(tensors):
        tensors[f"{UP}.weight"][3] = 0
        return tensors

    edit_tensors(source / "model.safetensors", clear_a_row)
    quantize(source, ram_path / "copy", format=name)
    found = matrices_of(stream(ram_path / "copy"))
    assert not found[f"{UP}.weight"][3].any()
    assert distance(found, matrices_of(reference(source))) < FORMATS[name][0]

    (path,) = weight_files(ram_path / "copy")
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    for key, tensor in load_file(path).items():
        assert (8 + length + header[key]["data_offsets"][0]) % tensor.itemsize == 0


def test_the_group_size_follows_the_widths(tiny, ram_path, caplog):
    """The MLP is 160 wide."""
    for folder, asked, size in (("auto", None, 32), ("asked", 64, 64)):
        assert "not quantized" not in caplog.text
        quantize(tiny, ram_path / folder, group_size=asked)
        scheme = json.loads((ram_path / folder / "config.json").read_text())["quantization_config"]
        assert scheme["config_groups"]["group_0"]["weights"]["group_size"] == size
    assert "down_proj and 3 more are not quantized: their width" in caplog.text
    expected = reference_logits(tiny)
    assert (reference_logits(ram_path / "asked") - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_no_number(copy, tmp_path, name, value):
    def spoil(tensors):
        if f"{UP}.weight" in tensors:
            tensors[f"{UP}.weight"][5, 5] = value
        return tensors

    for path in weight_files(copy):
        edit_tensors(path, spoil)
    with pytest.raises(LayerfeedError, match=rf"{UP}\.weight holds values that are infinite"):
        quantize(copy, tmp_path / "dest", format=name)
    assert not (tmp_path / "dest" / "config.json").exists()


def test_fp8_becomes_int4_but_is_not_rounded_again_for_nothing(stream, ram_path):
    source = write_fp8(ram_path / "fp8")
    quantize(source, ram_path / "int4")
    model = stream(ram_path / "int4", exact=True)
    assert distance(matrices_of(model), matrices_of(reference(source))) < FORMATS["int4"][0]
    assert torch.equal(model(input_ids=IDS).logits, reference_logits(ram_path / "int4"))
    with pytest.raises(LayerfeedError, match=r"quantized already.* int8 would be \d+%"):
        quantize(source, ram_path / "int8", format="int8")
    assert not (ram_path / "int8").exists()


def test_quantized_tensors_that_nothing_uses_are_not_expanded(ram_path, caplog):
    source = write_fp8(ram_path / "fp8")
    edit_json(source / "config.json", num_hidden_layers=1)
    quantize(source, ram_path / "int4")
    assert not any(re.search(r"layers\.1\..*_proj", name) for name in tensors_in(ram_path / "int4"))
    assert "Left out, since LlamaForCausalLM does not use them" in caplog.text


def test_a_classifiers_head_stays(ram_path):
    config = transformers.DistilBertConfig(vocab_size=99, dim=64, n_heads=2, n_layers=1)
    write_model(transformers.DistilBertForSequenceClassification(config), ram_path / "source")
    quantize(ram_path / "source", ram_path / "copy")
    before, after = tensors_in(ram_path / "source"), tensors_in(ram_path / "copy")
    assert torch.equal(after["classifier.weight"], before["classifier.weight"])
    assert "distilbert.transformer.layer.0.ffn.lin1.weight_packed" in after


def test_small_weights_in_float16(stream, ram_path):
    source = write_llama(ram_path / "source", dtype=torch.float16, num_hidden_layers=1)
    name = f"{UP}.weight"
    edit_tensors(source / "model.safetensors", lambda found: found | {name: found[name] / 5000})
    quantize(source, ram_path / "copy", format="fp8")
    expected = {name: matrices_of(reference(source))[name]}
    assert distance(matrices_of(stream(ram_path / "copy")), expected) < FORMATS["fp8"][0]


@pytest.mark.parametrize("name", ["int4", "nf4"])
@pytest.mark.parametrize("kind", ["gpt2", "falcon", "olmo_hybrid"])
def test_layers_that_transformers_loads_in_its_own_way(stream, ram_path, kind, name):
    source = write_llama(ram_path / "source", kind=kind)
    if (kind, name) == ("falcon", "nf4"):
        with pytest.raises(LayerfeedError, match="no layers that nf4 can shrink"):
            quantize(source, ram_path / "copy", format=name)
        return
    quantize(source, ram_path / "copy", format=name)
    model = stream(ram_path / "copy", exact=True)
    moved = [
        (model.get_parameter(key).clone() - weight).norm() / weight.norm()
        for key, weight in reference(source).named_parameters()
    ]
    assert 0.05 < max(moved) < 0.12
    found = model(input_ids=IDS).logits
    load = bnb_reference if name == "nf4" else reference
    torch.testing.assert_close(found, load(ram_path / "copy")(input_ids=IDS).logits)

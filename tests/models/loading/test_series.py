"""transformers is shown two experts of a layer, and the result is as if it had seen them all."""

import gc

import pytest
import torch
import transformers

from layerfeed.common.errors import CheckpointError
from layerfeed.models.loading import series
from tests.support.checkpoints import TINY, edit_tensors, reference, write_llama, write_model

MOE = {"kind": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 2}
MOE |= {"moe_intermediate_size": 16, "num_hidden_layers": 2}


@pytest.fixture
def shown(monkeypatch):
    """For each load, the number of single experts' tensors that transformers was given."""
    counts, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def counting(cls, *args, **options):
        if "state_dict" in options:
            counts.append(sum(".experts." in name for name in options["state_dict"]))
        return load(cls, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(counting))
    return counts


def assert_same_weights(model, loaded):
    expected = dict(loaded.named_parameters())
    assert dict(model.named_parameters()).keys() == expected.keys()
    for name, weight in model.named_parameters():
        assert weight.dtype == expected[name].dtype
        assert torch.equal(weight.clone(), expected[name]), name


def edit(folder, name, change):
    def changed(tensors):
        value = change(tensors.pop(f"model.layers.1.mlp.experts.{name}.weight"))
        return (
            tensors
            if value is None
            else tensors | {f"model.layers.1.mlp.experts.{name}.weight": value}
        )

    edit_tensors(folder / "model.safetensors", changed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_experts_stand_for_all(stream, tmp_path, shown, dtype):
    folder = write_llama(tmp_path, **MOE)
    assert_same_weights(stream(folder, dtype=dtype), reference(folder, dtype=dtype))
    assert shown == [2 * 3 * 2]


def test_a_series_with_an_odd_member_is_shown_whole(stream, tmp_path, shown):
    folder = write_llama(tmp_path, **MOE)
    edit(folder, "5.up_proj", torch.Tensor.half)
    assert_same_weights(stream(folder), reference(folder))
    assert shown == [5 * 2 + 12]


def test_a_key_mapping_sees_every_expert(stream, tmp_path):
    folder = write_llama(tmp_path, **MOE)
    mapping = {r"experts\.5\.": "elsewhere.5."}
    with pytest.raises(CheckpointError, match=r"has the shape \[11, "):
        stream(folder, key_mapping=mapping)


def test_a_loader_that_divides_the_experts_is_shown_all(stream, tmp_path, shown):
    """ERNIE's gives the first half of them to text, and the second to images."""
    text = TINY | {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "moe_k": 2}
    text |= {"moe_num_experts": 3, "moe_intermediate_size": [16, 16]}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [3, 3, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "ernie4_5_vl_moe", text_config=text, vision_config=vision
    )
    loaded = transformers.AutoModelForImageTextToText.from_config(config)
    assert_same_weights(stream(write_model(loaded, tmp_path)), loaded)
    assert shown == [3 * 2, 3 * 6]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("5.up_proj", lambda _: None),
        ("11.up_proj", lambda _: None),
        ("0.down_proj", lambda _: None),
        ("5.down_proj", lambda value: value[1:]),
    ],
)
def test_a_damaged_expert_gives_the_same_error(stream, tmp_path, monkeypatch, name, change):
    folder = write_llama(tmp_path, **MOE)
    edit(folder, name, change)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.experts") as shortened:
        stream(folder)
    assert gc.isenabled()
    monkeypatch.setattr(series, "_is_regular", lambda _: False)
    with pytest.raises(CheckpointError) as in_full:
        stream(folder)
    assert str(shortened.value) == str(in_full.value)


def test_hidden_experts_count_among_the_unused(stream, tmp_path, shown, caplog):
    folder = write_llama(tmp_path, **MOE)
    extra = {f"draft.experts.{number}.weight": torch.ones(2) for number in range(9)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | extra)
    stream(folder)
    assert shown == [2 * 3 * 2 + 2]
    assert "draft.experts.2.weight and 6 more" in caplog.text


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was(stream, tiny, is_on):
    before = gc.get_threshold(), gc.get_freeze_count()
    try:
        if not is_on:
            gc.disable()
        stream(tiny)
        assert gc.isenabled() == is_on
    finally:
        gc.enable()
    assert (gc.get_threshold(), gc.get_freeze_count()) == before

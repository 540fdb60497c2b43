"""`finetune` on a GPU, and float16's loss scale."""

import json
import re

import pytest
import torch
from safetensors import safe_open

from layerfeed import LayerfeedError
from layerfeed.training import optimizer
from layerfeed.training.optimizer import LossScale
from tests.support.checkpoints import edit_tensors
from tests.support.finetuning import during_step, stop, train, weights_of, write_rows, write_small

# The CPU and a GPU draw other dropout masks.
ON_GPU = {"device": "cuda", "device_memory": "min", "dropout": 0, "epochs": 1}


@pytest.fixture
def inputs(ram_path):
    return write_small(ram_path / "base"), write_rows(ram_path / "rows.jsonl")


def distance(adapter, other):
    """As a share of how far training moved the second factors, which start at zero."""
    found, expected = (
        torch.cat([each.flatten() for name, each in weights_of(folder).items() if "lora_B" in name])
        for folder in (adapter, other)
    )
    return (found - expected).norm() / expected.norm()


def scale_head(base, factor):
    def scale(tensors):
        return tensors | {"model.norm.weight": tensors["model.norm.weight"] * factor}

    edit_tensors(base / "model.safetensors", scale)


def test_a_job_moves_between_a_gpu_and_the_cpu(inputs, ram_path):
    on_cpu = ON_GPU | {"device": "cpu"}
    for options in (ON_GPU, on_cpu):
        with pytest.raises(KeyboardInterrupt), during_step(2, stop):
            train(*inputs, ram_path / "moved", **options)
    train(*inputs, ram_path / "moved", **ON_GPU)
    assert distance(ram_path / "moved", train(*inputs, ram_path / "cpu", **on_cpu)) < 1e-2


def test_a_step_that_overflows_runs_again_and_its_scale_is_saved(inputs, ram_path, capsys):
    scale_head(inputs[0], 2000)
    output = ram_path / "half"
    with pytest.raises(KeyboardInterrupt), during_step(3, stop):
        train(*inputs, output, dtype="float16", **ON_GPU)
    scales = re.findall(r"runs again with a loss scale of ([\d.]+)\.", capsys.readouterr().err)
    (state,) = output.glob("*state*")
    with safe_open(state, "pt") as file:
        saved = json.loads(file.metadata()["layerfeed-finetune"])
    assert saved["loss_scale"]["value"] == float(scales[-1]) < 16

    train(*inputs, output, dtype="float16", **ON_GPU)
    assert f"loss scale of {scales[0]}." not in capsys.readouterr().err
    assert distance(output, train(*inputs, ram_path / "full", **ON_GPU)) < 0.3


def test_gradients_that_overflow_at_the_least_scale_stop_the_job(inputs, ram_path, monkeypatch):
    scale_head(inputs[0], 2000)
    monkeypatch.setattr(optimizer, "_LEAST_SCALE", 16.0)
    with pytest.raises(LayerfeedError, match=r"gradients of step 1 are not finite.*bfloat16"):
        train(*inputs, ram_path / "out", dtype="float16", **ON_GPU)


def test_the_scale_grows_after_good_steps_up_to_a_limit():
    scale, values = LossScale(), []
    for _ in range(3000):
        scale = scale.after_good_step()
        values.append(scale.value)
    assert (values[198], values[199], values[-1]) == (16, 32, 2**14)

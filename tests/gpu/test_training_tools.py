"""PEFT, Trainer and TRL on `cuda`, where autograd has a thread of its own."""

from functools import partial

import pytest
import torch

from layerfeed import LayerfeedError
from layerfeed.common.hooks import warn_once
from tests.simulated_cuda import device
from tests.support.checkpoints import reference
from tests.support.trainers import (
    TOOLS,
    USUAL_WARNINGS,
    Bases,
    adapted,
    assert_same,
    checkpointing,
    lora,
    recipes,
    sft_trainer,
    trained,
    trainer,
)

pytestmark = pytest.mark.filterwarnings(*USUAL_WARNINGS)


@pytest.fixture(scope="module")
def bases(ram):
    return Bases(ram / "bases-for-tools")


@pytest.fixture
def one_gpu(monkeypatch):
    """As with CUDA_VISIBLE_DEVICES=0. The simulated one runs none of TRL's Triton kernels."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if device.simulator:
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)


@pytest.fixture
def compare(bases, on_gpu, tmp_path, one_gpu):
    return partial(bases.compare, partial(on_gpu, dtype="auto"), tmp_path)


@pytest.mark.parametrize(
    ("tool", "kind", "memory"),
    [
        ("Trainer", "bfloat16", "min"),
        ("Trainer", "mixture", "min"),
        ("SFTTrainer", "int4", "min"),
        ("SFTTrainer", "float32", "auto"),
        ("DPOTrainer", "nf4", "auto"),
        ("DPOTrainer", "float32", "min"),
    ],
)
def test_the_adapter_is_that_of_the_loaded_model(compare, tool, kind, memory):
    make, most_reads = TOOLS[tool]
    budgets = {"device_memory": memory, "host_memory": memory}
    reads = compare(kind, lambda *given: trained(make(*given)), **budgets)
    assert reads <= (1 if memory == "auto" else most_reads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(compare, reentrant):
    def train(model, folder):
        tuned = adapted(model, lora(lora_dropout=0.3))
        return trained(trainer(tuned, folder, **checkpointing(reentrant)))

    compare("float32", train)


def test_float16_with_loss_scaling(compare):
    compare("nf4", lambda model, folder: trained(sft_trainer(model, folder, fp16=True)), half=True)


def test_a_trainer_that_sees_two_gpus_uses_one(bases, on_gpu, simulator, tmp_path, caplog):
    warn_once.cache_clear()
    base = bases["float32"]
    model = on_gpu(base)
    before = recipes(model)
    tool = trainer(adapted(model), tmp_path / "streamed", per_device_train_batch_size=1)
    found = trained(tool)
    assert isinstance(tool.model_wrapped, torch.nn.DataParallel)
    assert simulator.state.devices_used == 1
    assert recipes(model) == before
    assert "CUDA_VISIBLE_DEVICES" in caplog.text
    loss = tool.evaluate()["eval_loss"]
    with pytest.raises(LayerfeedError, match="nothing to train"):
        trainer(on_gpu(base), tmp_path / "frozen").train()

    tool = trainer(adapted(reference(base)), tmp_path / "loaded")
    assert_same(found, trained(tool))
    assert loss == pytest.approx(tool.evaluate()["eval_loss"], rel=1e-4)


def test_a_trainer_that_wants_the_gpu_for_a_model_on_the_cpu(stream, tiny, tmp_path):
    with pytest.raises(LayerfeedError, match=r"device=.*use_cpu=True"):
        trainer(adapted(stream(tiny)), tmp_path, use_cpu=False)

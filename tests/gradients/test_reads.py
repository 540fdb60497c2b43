"""How much a plain `backward()` reads, and that it reads ahead."""

import pytest
import torch

from tests.support.checkpoints import reference, weight_bytes, write_llama
from tests.support.gradients import (
    BLOCK,
    DEEP,
    add_lora,
    assert_same_gradients,
    checkpoint,
    gradients_of,
    note_reads_on_demand,
)
from tests.support.quantized import MOE
from tests.support.reads import watch_reads

WAYS = {"plain": None, "checkpointed": False, "reentrant": True}


@pytest.fixture(scope="module")
def deep(ram):
    return write_llama(ram / "deep-for-gradients", **DEEP)


@pytest.fixture
def on_demand(monkeypatch):
    return note_reads_on_demand(monkeypatch)


def train(model, way, steps=3):
    """The bytes that a step reads, on average and with the first."""
    add_lora(model)
    if WAYS[way] is not None:
        checkpoint(model, WAYS[way])
    for _ in range(steps):
        gradients_of(model)
    return model.feed.stats().bytes_read / steps


@pytest.mark.parametrize("way", WAYS)
def test_a_step_reads_each_block_twice_and_ahead(stream, deep, way, on_demand):
    read = train(stream(deep, host_memory=5 * BLOCK + 20_000), way)
    assert 1.6 < read / weight_bytes(deep) < 2
    assert on_demand == ["model.layers.0"]


@pytest.mark.parametrize("way", WAYS)
def test_blocks_in_parts_are_read_ahead_too(stream, deep, way, on_demand):
    read = train(stream(deep, host_memory=BLOCK // 2), way, steps=1)
    assert read / weight_bytes(deep) < (2.05 if way == "plain" else 3.05)
    # Where the order turns round, the units that stay in the ring may leave no gap for the next.
    assert len(on_demand) <= (1 if way == "plain" else 2 * DEEP["num_hidden_layers"])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_each_expert_is_read_twice(stream, ram_path, way, exact):
    folder = write_llama(ram_path, **MOE | {"num_hidden_layers": 4})
    model = stream(folder, exact=exact)
    reads = watch_reads(model)
    train(model, way, steps=1)
    counts = [reads.count(name) for name in set(reads) if "experts[" in name]
    assert len(counts) > 24
    assert sum(counts) <= 2 * len(counts) + 2
    expected = gradients_of(add_lora(reference(folder)))
    assert_same_gradients(gradients_of(model), expected)


def test_only_the_blocks_above_the_first_adapter_are_read_again(stream, deep):
    model = add_lora(stream(deep, host_memory=5 * BLOCK + 20_000), only=r"layers\.2[4-9]")
    gradients_of(model)
    assert model.feed.stats().bytes_read < 1.5 * weight_bytes(deep)


def test_inference_after_training_reads_the_model_once(stream, deep, on_demand):
    model = stream(deep, host_memory=5 * BLOCK + 20_000)
    before = train(model, "checkpointed", steps=1)
    model.eval().generate(torch.tensor([[3]]), min_new_tokens=4, max_new_tokens=4)
    assert model.feed.stats().bytes_read - before < 4.1 * weight_bytes(deep)
    assert on_demand == ["model.layers.0"]

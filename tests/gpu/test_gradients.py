"""Gradients on `cuda`, where autograd has a thread of its own and activations must leave."""

from functools import partial

import pytest
import torch

from layerfeed.training.step.backprop import Backprop
from tests.support.checkpoints import IDS, reference, weight_bytes, write_llama
from tests.support.gradients import (
    BLOCK,
    DEEP,
    add_lora,
    assert_same_gradients,
    assert_same_step,
    checkpoint,
    examples,
    expanded,
    gradients_of,
    note_reads_on_demand,
    plain_step_of,
    ragged,
    step_of,
)
from tests.support.quantized import MOE, write_bnb, write_compressed, write_mxfp4

pytestmark = pytest.mark.filterwarnings("ignore")
WRITERS = {
    "dense": write_llama,
    "mamba": partial(write_llama, kind="mamba", num_hidden_layers=2),
    "a mixture": partial(write_llama, **MOE),
    "nf4": partial(write_bnb, dtype=torch.float32),
    "int4": partial(write_compressed, preset="W4A16"),
    "mxfp4 experts": write_mxfp4,
}


@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.parametrize("name", WRITERS)
def test_each_way_gives_the_gradients_of_the_cpu(on_gpu, stream, ram_path, name, budget):
    folder, rows = WRITERS[name](ram_path), examples(IDS)
    expected = plain_step_of(add_lora(expanded(stream(folder, dtype="float32", exact=True))), rows)
    model = add_lora(on_gpu(folder, dtype="float32", device_memory=budget))
    assert_same_gradients(gradients_of(model), expected[1], 2e-3)
    assert_same_step(step_of(model, rows, tokens_at_once=12), expected, 2e-3)
    assert_same_gradients(gradients_of(checkpoint(model)), expected[1], 2e-3)


@pytest.mark.parametrize("step", [gradients_of, partial(step_of, rows=examples(IDS))])
def test_the_backward_pass_is_read_ahead(on_gpu, ram_path, monkeypatch, step):
    on_demand, folder = note_reads_on_demand(monkeypatch), write_llama(ram_path, **DEEP)
    budget = 6 * BLOCK
    model = add_lora(on_gpu(folder, host_memory=budget, device_memory=budget))
    step(model)
    assert 1.5 < model.feed.stats().bytes_read / weight_bytes(folder) < 2.1
    assert on_demand == ["model.layers.0"]


def test_a_backward_pass_inside_a_pass(on_gpu, tiny):
    """On autograd's own thread it would wait for the turn that the caller has."""

    def gradient(model):
        def differentiate(mlp, args):
            x = args[0].detach().requires_grad_()
            found.extend(torch.autograd.grad(mlp.up_proj(x).square().sum(), x))

        found = []
        with model.model.layers[1].mlp.register_forward_pre_hook(differentiate):
            model(input_ids=IDS.to(model.device))
        return found[0].cpu()

    torch.testing.assert_close(gradient(on_gpu(tiny)), gradient(reference(tiny)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("way", ["checkpointed", "a step"])
def test_recomputing_takes_the_same_kernel_and_the_same_masks(on_gpu, tiny, simulator, way):
    """Grouped heads in float32 have no fused kernel, unless they are expanded first."""
    ids = torch.arange(140)[None]
    model = add_lora(on_gpu(tiny), dropout=0.3).train()
    if way == "checkpointed":
        expected, found = gradients_of(model, ids), gradients_of(checkpoint(model), ids)
    else:
        found = step_of(model, examples(ids))[1]
        step = Backprop(model)
        step._blocks = []
        step.accumulate(examples(ids), scale=1 / 139, seed=0)
        expected = {name: model.get_parameter(name).grad.cpu() for name in found}
    assert_same_gradients(found, expected)
    assert simulator.math_attention == 0


def peak_of_a_step(model, rows):
    step_of(model, rows[:1])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step_of(model, rows, tokens_at_once=128)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("fields", [{}, MOE | {"hidden_size": 64}], ids=["dense", "a mixture"])
def test_waiting_activations_leave_the_device(on_gpu, ram_path, fields):
    peaks = {}
    for layers, count in ((3, 1), (6, 1), (3, 4)):
        folder = write_llama(
            ram_path / f"{layers}-{count}", **fields | {"num_hidden_layers": layers}
        )
        model = add_lora(on_gpu(folder, device_memory=weight_bytes(folder) // layers // 2))
        peaks[layers, count] = peak_of_a_step(model, ragged(*[128] * count))
    states = 128 * 64 * 4
    gradients_of_three_layers = 3 * 7 * 2048
    assert peaks[6, 1] - peaks[3, 1] < gradients_of_three_layers + states
    # One that waits inside a block holds what it is computing on, and not the block's graph.
    assert (peaks[3, 4] - peaks[3, 1]) / 3 < peaks[3, 1] / 2


def test_a_step_fits_a_small_device(on_gpu, tiny, simulator):
    model, rows = add_lora(on_gpu(tiny)), ragged(*[60] * 12)
    step_of(model, rows[:1])
    simulator.state.capacity = torch.cuda.memory_allocated() + (3 << 20)
    assert_same_step(step_of(model, rows), plain_step_of(add_lora(reference(tiny)), rows), 2e-3)

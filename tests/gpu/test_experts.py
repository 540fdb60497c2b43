"""Guessing and summing experts on `cuda`."""

import pytest
import torch

from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import reference, write_llama
from tests.support.mixtures import EXPERT, always_waiting, trusting_all, write_predictable
from tests.support.quantized import MOE
from tests.weights.test_copying import assert_copies_run_alone


def walk(model):
    tokens = torch.arange(10, 20).view(-1, 1, 1).cuda()
    return torch.cat([model(input_ids=ids).logits for ids in tokens])


@pytest.mark.parametrize(("change", "slots", "exact"), [(0.01, 30, False), (30, 5, True)])
@torch.no_grad()
def test_right_and_wrong_guesses(on_gpu, ram_path, monkeypatch, change, slots, exact):
    always_waiting(monkeypatch)
    trusting_all(monkeypatch)
    folder = write_predictable(ram_path, change)
    model = on_gpu(folder, host_memory=30 * EXPERT, device_memory=slots * EXPERT, exact=exact)
    expected = walk(reference(folder, experts_implementation="eager").cuda())
    torch.testing.assert_close(walk(model), expected, **({"rtol": 0, "atol": 0} if exact else {}))
    stats = model.feed.stats()
    assert stats.guess_hits
    assert runtime_of(model).pipeline.allocation.routers
    assert stats.device_bytes <= slots * EXPERT


def test_a_layer_of_experts_waits_for_the_gpu_once(on_gpu, ram_path, monkeypatch, simulator):
    always_waiting(monkeypatch)
    folder = write_predictable(ram_path)
    model = on_gpu(folder, host_memory=30 * EXPERT, device_memory=40 * EXPERT)
    ids, syncs = torch.tensor([[7]]).cuda(), []
    for _ in range(3):  # The picks are then on the device, so that no copy is waited for.
        model(input_ids=ids)
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda *_: syncs.append(simulator.state.syncs))
    experts.register_forward_hook(lambda *_: syncs.append(simulator.state.syncs))
    assert runtime_of(model).pipeline.guessing.runs_routers
    model(input_ids=ids)
    assert syncs[1] - syncs[0] == 1


def test_copied_blocks_use_their_own_experts(on_gpu, tmp_path):
    folder = write_llama(tmp_path, **MOE)
    assert_copies_run_alone(on_gpu(folder, host_memory="auto", device_memory="auto"), folder)

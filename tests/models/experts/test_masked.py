"""Llama 4 gives every token to every expert. Only the picked ones are read."""

import pytest
import torch

from layerfeed.models import compat
from layerfeed.models.running.feed import runtime_of
from tests.support.checkpoints import IDS, edit_tensors, greedy, reference, weight_bytes
from tests.support.mixtures import always_waiting, trusting_all
from tests.support.single_experts import LAYERS, expert_bytes, write_fused

COUNT = 16


@pytest.fixture(scope="module")
def llama4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama4")
    write_fused(folder, "llama4_text", num_local_experts=COUNT, num_experts_per_tok=1)

    def quieter(tensors):  # So that a router's picks can be guessed from an earlier layer.
        return {n: v / 100 if "o_proj" in n or "down_proj" in n else v for n, v in tensors.items()}

    edit_tensors(folder / "model.safetensors", quieter)
    return folder


@torch.no_grad()
def test_the_layer_still_works_as_we_take_it_to(llama4):
    experts = reference(llama4).model.layers[0].feed_forward.experts
    assert compat.takes_masked_states(experts)
    layout = compat.experts_layout(experts)
    states = torch.zeros(COUNT, 3, 128)
    states[5, 1] = torch.linspace(-1, 1, 128)
    expected = torch.zeros_like(states)
    expected[5, 1] = layout.between(states[5, 1] @ experts.gate_up_proj[5]) @ experts.down_proj[5]
    torch.testing.assert_close(experts(states.flatten(0, 1)), expected.flatten(0, 1))


def test_a_layer_that_has_changed_streams_whole_and_says_so(llama4, caplog):
    experts = reference(llama4).model.layers[0].feed_forward.experts
    experts.down_proj_bias = torch.nn.Parameter(torch.ones(COUNT, 128))
    assert not compat.takes_masked_states(experts)
    assert "Reading only the experts that are picked is off" in caplog.text


@torch.no_grad()
def test_only_the_picked_experts_are_read(stream, llama4):
    model, loaded = stream(llama4), reference(llama4)
    torch.testing.assert_close(model(input_ids=IDS).logits, loaded(input_ids=IDS).logits)
    expert = expert_bytes(llama4) // 2  # There are twice as many here.
    assert model.feed.stats().host_bytes < 2 * expert
    before = model.feed.stats().bytes_read
    model(input_ids=IDS[:1, :1])
    needed = weight_bytes(llama4) - LAYERS * (COUNT - 1) * expert
    assert LAYERS * expert < model.feed.stats().bytes_read - before <= needed


@torch.no_grad()
def test_any_rows_may_be_given_to_any_experts(stream, llama4):
    states = torch.randn(COUNT, 5, 128) * (torch.rand(COUNT, 5, 1) < 0.4)
    states[:, 2] = 0
    layers = (
        each.model.layers[1].feed_forward.experts for each in (stream(llama4), reference(llama4))
    )
    torch.testing.assert_close(*(layer(states.flatten(0, 1)) for layer in layers))


def test_its_picks_are_guessed(stream, llama4, monkeypatch):
    always_waiting(monkeypatch)
    trusting_all(monkeypatch)
    model = stream(llama4, host_memory=weight_bytes(llama4) // 2)
    assert runtime_of(model).pipeline.lender.experts
    ids = IDS[:1, :1]
    assert torch.equal(greedy(model, ids, 20), greedy(reference(llama4), ids, 20))
    stats = model.feed.stats()
    assert stats.guess_hits > stats.guesses / 4  # By chance it would be one in 16.

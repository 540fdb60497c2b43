"""A deep copy of a layer is an ordinary one. PEFT makes one of each module that it saves whole."""

import copy
import pickle

import pytest
import torch

from tests.support.checkpoints import IDS, reference, write_llama
from tests.support.quantized import MOE


def assert_copies_run_alone(model, folder):
    """Copies of all the blocks go into a loaded model, and then the same change is made to both."""
    model(IDS.to(model.device))
    blocks = copy.deepcopy(model.model.layers)
    model.feed.close()
    loaded, mixed = reference(folder), reference(folder)
    mixed.model.layers = blocks.cpu()
    with torch.no_grad():
        for weight in (*loaded.model.layers.parameters(), *blocks.parameters()):
            weight.mul_(2)
        torch.testing.assert_close(mixed(IDS).logits, loaded(IDS).logits)


@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.parametrize("fields", [{}, MOE], ids=["dense", "mixture"])
def test_copied_blocks_run_without_the_model(stream, tmp_path, fields, budget):
    folder = write_llama(tmp_path, **fields)
    assert_copies_run_alone(stream(folder, host_memory=budget), folder)


def test_a_copy_has_weights_of_its_own(stream, tiny):
    layer = stream(tiny, host_memory="auto").model.layers[0].mlp.down_proj
    x = torch.randn(2, layer.in_features)
    before = layer(x)
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        twin.weight.mul_(2)
        torch.testing.assert_close(twin(x), 2 * before)
    assert torch.equal(layer(x), before)


def test_a_copy_can_be_cast_and_pickled(stream, tiny):
    block = stream(tiny, host_memory="auto").model.layers[0]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(block))).double()
    x = torch.randn(2, block.hidden_size)
    torch.testing.assert_close(twin.mlp(x.double()).detach().float(), block.mlp(x))

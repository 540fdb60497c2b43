"""Opening a quantized checkpoint makes no request for each matrix."""

import pytest
import torch

from layerfeed.weights.recipes import reading
from tests.support.checkpoints import IDS, edit_tensors, reference_logits
from tests.support.quantized import bnb_reference, write_bnb, write_compressed
from tests.weights.quantized.test_formats import FIXTURES

THREE_LAYERS = {"num_hidden_layers": 3}
KINDS_OF_MATRIX = 7
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def read_at_open(monkeypatch):
    """The recipes that were read outside the queues."""
    found, read_now = [], reading.read_now

    def note(reader, recipes):
        found.extend(recipes)
        return read_now(reader, recipes)

    monkeypatch.setattr(reading, "read_now", note)
    return found


def test_groups_give_the_shape(stream, ram_path, read_at_open):
    folder = write_compressed(ram_path, "W4A16", fields=THREE_LAYERS, group_size=32)
    assert torch.equal(stream(folder, exact=True)(IDS).logits, reference_logits(folder))
    assert not read_at_open


def test_a_last_word_that_is_part_empty(stream, ram_path, read_at_open):
    fields = THREE_LAYERS | {"intermediate_size": 99}
    folder = write_compressed(ram_path, "W4A16", fields=fields, strategy="channel", group_size=None)
    assert torch.equal(stream(folder, exact=True)(IDS).logits, reference_logits(folder))
    assert len(read_at_open) == KINDS_OF_MATRIX


@pytest.mark.parametrize("width", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes(stream, ram_path, read_at_open, width):
    stream(write_bnb(ram_path, THREE_LAYERS, **{width: True}))
    assert len(read_at_open) == KINDS_OF_MATRIX


@pytest.mark.parametrize("name", ["modelopt-mixed", "gptq-8bit", "auto-round-floats"])
def test_other_formats_read_nothing(stream, read_at_open, name):
    stream(FIXTURES / name)
    assert not read_at_open


@pytest.mark.parametrize("renamed", [("fc1", "fc2"), ("mlp.0", "mlp.2")], ids="/".join)
def test_matrices_of_one_size_that_only_a_number_tells_apart(stream, ram_path, renamed):
    """4-bit codes are stored flat, so nothing but its own state says which way a matrix lies."""
    folder = write_bnb(ram_path, THREE_LAYERS)
    expected = bnb_reference(folder)(IDS).logits
    old_names = dict(zip(renamed, ("mlp.up_proj", "mlp.down_proj"), strict=True))

    def rename(tensors):
        for new, old in old_names.items():
            tensors = {name.replace(old, new): value for name, value in tensors.items()}
        return tensors

    edit_tensors(folder / "model.safetensors", rename)
    model = stream(folder, exact=True, key_mapping=old_names)
    assert torch.equal(model(IDS).logits, expected)

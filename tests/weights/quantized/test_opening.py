"""Opening a quantized checkpoint makes no request for each matrix."""

import pytest
import torch

from layerfeed.weights.recipes import reading
from tests.support.checkpoints import IDS, reference_logits
from tests.support.quantized import write_bnb, write_compressed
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

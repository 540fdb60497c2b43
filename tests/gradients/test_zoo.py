"""LoRA's gradients in every causal architecture, by `backward()` and by a step of `finetune`.

It skips the same ones as `tests/models/test_zoo.py`, whose floors count them.
"""

import pytest

from tests.models.test_zoo import write_or_skip
from tests.support.checkpoints import IDS, reference
from tests.support.floors import ARCHITECTURES
from tests.support.gradients import (
    add_lora,
    assert_same_gradients,
    assert_same_step,
    examples,
    gradients_of,
    loss_of,
    step_of,
    take_gradients,
)


def in_training(model):
    """In training mode, where some models compute otherwise, but with nothing left to chance."""
    for holder in (model.config, *add_lora(model).modules()):
        for name, value in vars(holder).items():
            is_rate = "drop" in name or "jitter" in name or name == "p"
            if is_rate and type(value) is float:
                vars(holder)[name] = 0.0
    return model.train()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture(model_type, stream, ram_path):
    folder = write_or_skip(model_type, ram_path)
    loaded = in_training(reference(folder, experts_implementation="eager"))
    loss = loss_of(loaded)
    loss.backward()
    expected = take_gradients(loaded)

    assert_same_gradients(gradients_of(in_training(stream(folder))), expected)
    sliced = in_training(stream(folder, least_cap=8192))
    assert any(len(each.state.pieces) > 1 for each in sliced.parameters() if not each.requires_grad)
    found = step_of(sliced, examples(IDS), tokens_at_once=IDS.shape[1])
    assert_same_step(found, (loss.item(), expected))

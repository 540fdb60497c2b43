"""LoRA's gradients in every causal architecture, by `backward()` and by a step of `finetune`."""

import pytest
import torch

from layerfeed.training.step.backprop import Backprop
from tests.models.test_zoo import NEVER_SKIPPED, write_or_skip
from tests.support.checkpoints import IDS, reference
from tests.support.floors import ARCHITECTURES
from tests.support.gradients import (
    add_lora,
    assert_same_gradients,
    examples,
    gradients_of,
    loss_of,
    take_gradients,
)
from tests.support.zoo import UnsuitableError, blaming_transformers


def without_randomness(model):
    """In training mode, where some models compute otherwise, but with nothing dropped."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or "jitter" in name or name == "p"
            if is_rate and type(value) is float:
                vars(module)[name] = 0.0
    return model.train()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architecture(model_type, stream, ram_path, caplog):
    folder = write_or_skip(model_type, ram_path)
    loaded = without_randomness(add_lora(reference(folder, experts_implementation="eager")))
    with blaming_transformers():
        loss = loss_of(loaded)
        loss.backward()
    expected = take_gradients(loaded)

    least = without_randomness(add_lora(stream(folder)))
    assert_same_gradients(gradients_of(least), expected)
    sliced = without_randomness(add_lora(stream(folder, least_cap=8192)))
    step = Backprop(sliced)
    step.tokens_at_once = IDS.shape[1]
    targets = IDS[:, 1:].numel()
    found = step.accumulate(examples(IDS), scale=1 / targets, seed=0)
    assert found / targets == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(take_gradients(sliced), expected)
    print("WHOLE" if step._sizes.has_whole_logits else "", "NOBLOCKS" if not step._blocks else "", model_type)

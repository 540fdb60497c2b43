"""The private parts of transformers that only a model on a GPU needs."""

import pytest
import torch

from tests.support.checkpoints import greedy, reference
from tests.support.hooks import assert_told_once, removing_hooks


@pytest.mark.parametrize("name", ["PREFILL", "IS_ASSISTANT"])
def test_a_model_generates_without_one_and_says_so_once(on_gpu, tiny, caplog, name):
    with removing_hooks() as remove:
        remove(name)
        for _ in range(2):
            assert torch.equal(greedy(on_gpu(tiny)).cpu(), greedy(reference(tiny)))
    assert_told_once(caplog)

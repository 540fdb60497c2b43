"""Products with a matrix that arrives in slices."""

import pytest
import torch
from torch.nn import functional

from tests.support.checkpoints import reference
from tests.weights.kernels.products import Products


@pytest.mark.parametrize("shape", [(), (1,), (3, 1)])
def test_a_bias_broadcasts_over_slices(stream, tiny, shape):
    weight, whole = stream(tiny).lm_head.weight, reference(tiny).lm_head.weight
    assert len(weight.state.pieces) > 1
    x, bias = torch.randn(3, whole.shape[1]), torch.randn(shape)
    with Products() as products:
        found = functional.linear(x, weight, bias)
    torch.testing.assert_close(found, functional.linear(x, whole, bias))
    assert len(products.matrices) == len(weight.state.pieces)


@pytest.mark.parametrize("rest", [(), (5,)])
def test_the_transpose_on_the_left(stream, tiny, rest, caplog):
    weight, whole = stream(tiny).lm_head.weight, reference(tiny).lm_head.weight
    x = torch.randn(len(whole), *rest)
    torch.testing.assert_close(weight.T @ x, whole.T @ x)
    assert "needed whole" not in caplog.text

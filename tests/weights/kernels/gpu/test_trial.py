"""How a GPU kernel is compared with the plain path, and gives way. These kernels are stand-ins."""

import sys

import pytest
import torch

from layerfeed.weights.kernels import multiplier, table
from layerfeed.weights.kernels.gpu import by_triton
from layerfeed.weights.kernels.gpu.trial import Trial
from layerfeed.weights.kernels.multiplier import Multiplier, Placed
from tests.support.encodings import USUAL, random_matrix

MATRIX, VALUE = random_matrix(USUAL["int4"], (32, 256))


@pytest.fixture
def multiply_with(monkeypatch):
    """Checks products by a new model whose table has these kernels, and returns its counts."""

    def multiply(*kernels, tokens=(1, 5, 40)):
        first = [each._replace(device_type="cpu") for each in kernels]
        monkeypatch.setattr(multiplier, "KERNELS", [*first, table.KERNELS[-1]])
        tile = torch.empty(1 << 20, dtype=torch.uint8)
        model = Multiplier(torch.device("cpu"), tile, lambda _: False)
        for count in tokens:
            x = torch.linspace(-1, 1, count * 256).view(count, 256)
            found = model.multiply(x, [Placed(MATRIX)], 32, None, transposed=True)
            torch.testing.assert_close(found, (x.double() @ VALUE.T).float(), rtol=0, atol=1e-2)
        return model.calls

    return multiply


def on_trial(library, product, seen):
    def multiply(task):
        seen.append(len(task.x))
        return product(task.x)

    return Trial(library, "Mend it.").kernel("ours", lambda _: True, multiply, uses_tile=False)


def right(x):
    return x @ VALUE.T.float()


def broken(_):
    raise OSError("some source\nno compiler")


def test_a_right_kernel_is_tried_once_on_a_small_input(multiply_with, caplog):
    seen, before = [], torch.get_rng_state()
    kernel = on_trial("right", right, seen)
    for _ in range(2):
        assert multiply_with(kernel, tokens=(40, 5)) == {"ours": 2}
    assert seen == [2, 40, 5, 40, 5]
    assert torch.equal(torch.get_rng_state(), before)
    assert not caplog.text


@pytest.mark.parametrize(
    ("product", "cause"),
    [
        (broken, "cannot run here (OSError: no compiler)"),
        (lambda x: right(x.unflatten(1, (-1, 2)).flip(2).flatten(1)), "gave other numbers"),
        (lambda x: right(x).index_fill(1, torch.tensor(3), torch.nan), "gave other numbers"),
    ],
    ids=["raises", "swaps neighbours", "has a NaN"],
)
def test_a_wrong_kernel_gives_way_for_good(multiply_with, caplog, request, product, cause):
    seen = []
    kernel = on_trial(request.node.name, product, seen)
    for _ in range(2):
        assert multiply_with(kernel) == {"the plain path": 3}
    assert len(seen) == 1
    (notice,) = caplog.messages
    assert cause in notice
    assert notice.endswith("Mend it.")


def test_a_kernel_that_fails_later_gives_way_too(multiply_with):
    kernel = on_trial("late", lambda x: broken(x) if len(x) == 5 else right(x), [])
    assert multiply_with(kernel) == {"ours": 1, "the plain path": 2}


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=repr,
)
def test_running_out_of_memory_is_no_failure(multiply_with, error):
    errors = [error]

    def product(x):
        if errors:
            raise errors.pop()
        return right(x)

    kernel = on_trial("hungry", product, [])
    with pytest.raises(type(error)):
        multiply_with(kernel)
    assert multiply_with(kernel) == {"ours": 3}


def test_without_triton_there_is_one_notice(multiply_with, monkeypatch, caplog):
    monkeypatch.setattr(by_triton.TRIAL, "failure", None)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "layerfeed.weights.kernels.gpu.programs", raising=False)
    by_triton._programs.cache_clear()
    assert multiply_with(*by_triton.KERNELS) == {"the plain path": 3}
    (notice,) = caplog.messages
    assert "ModuleNotFoundError" in notice
    assert "pip install" in notice

"""What runs in the process whose Triton is an interpreter."""

from unittest import mock

import numpy
import torch

from layerfeed import AutoModel
from layerfeed.weights.kernels import multiplier
from layerfeed.weights.kernels.gpu import by_triton
from tests.support.encodings import random_matrix, with_every_scale
from tests.weights.kernels.gpu.products import ENCODINGS, task_for


def start():
    from triton.runtime.interpreter import InterpretedFunction

    torch.set_num_threads(1)
    # It prepares the whole language again for each call, which would take most of the time.
    first_call, called = InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return first_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


def expand(matrix, dtype):
    """The tile itself, since a product would spread each NaN."""
    rows, columns = matrix.shape
    task = task_for(torch.ones(1, columns, dtype=dtype), matrix, transposed=True)
    by_triton.multiply_in_tiles(task)
    return task.tile.view(dtype)[: rows * columns].view(rows, columns)


def every_code(name, scale):
    """The values of all 256 bytes, times one stored scale."""
    encoding = ENCODINGS[name]
    matrix, _ = random_matrix(encoding, (1, 256 * 8 // encoding.bits))
    matrix.operands.codes.view(torch.uint8).copy_(torch.arange(256))
    matrix.operands.scales.fill_(scale)
    with numpy.errstate(all="ignore"):
        return expand(matrix, torch.bfloat16)[0].tolist()


def check_every_scale(name):
    matrix, weights = with_every_scale(name)
    with numpy.errstate(all="ignore"):
        found = expand(matrix, torch.float32)
    torch.testing.assert_close(found, weights, rtol=0, atol=0, equal_nan=True)


def with_wild_groups(name):
    """The weights with groups that are out of range, and with the nearest that are not."""
    encoding = ENCODINGS[name]
    matrix, _ = random_matrix(encoding, (256, 8) if encoding.rows_are_inputs else (8, 64))
    found = []
    for groups in ([-(2**31), 2**31 - 1, 2], [0, 1, 1]):
        matrix.operands.groups[:3] = torch.tensor(groups)
        found.append(expand(matrix, torch.float32).tolist())
    return found


def run_model(folder, ids):
    """The logits of a model on the CPU that has Triton's kernels, and the kernels that ran."""
    kernels = [each._replace(device_type="cpu") for each in by_triton.KERNELS]
    with mock.patch.object(multiplier, "KERNELS", kernels):
        model = AutoModel.from_pretrained(folder, device="cpu", dtype="float32")
        with model.feed:
            logits = [model(torch.tensor([each])).logits.tolist() for each in ids]
            return logits, set(model.lm_head.weight.state.provider.multiplier.calls)

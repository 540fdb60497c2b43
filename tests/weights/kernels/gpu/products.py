"""Checks of the Triton kernels against float64, for the interpreter and for a real card alike."""

import torch

from layerfeed.weights.kernels.gpu.by_triton import multiply_fused, multiply_in_tiles
from layerfeed.weights.kernels.matrix import Case, Task
from tests.support.encodings import QUANTIZED, possible_shape, random_matrix

ENCODINGS = {name: each for name, each in QUANTIZED.items() if each.packing != "flat"}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def task_for(x, matrix, *, transposed, tile_bytes=1 << 20):
    case = Case("cuda", matrix.encoding, True, transposed, len(x), x.dtype, x.dtype)
    tile = torch.full((tile_bytes,), 255, dtype=torch.uint8, device=x.device)
    return Task(x, matrix, case, tile, keeps_sums=False)


def fenced(tensor, device):
    """A copy between bytes that are NaN in most dtypes, and that begins off a vector's edge."""
    margin = 4096 + 4
    memory = torch.full((tensor.nbytes + 2 * margin,), 255, dtype=torch.uint8, device=device)
    return memory[margin:-margin].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def matrix_on(device, name, outputs, inputs, *, transposed, exponent=-4):
    """A matrix, and the float64 value by which the inputs are multiplied."""
    encoding = ENCODINGS[name]
    shape = possible_shape(encoding, *((outputs, inputs) if transposed else (inputs, outputs)))
    matrix, value = random_matrix(
        encoding, shape, exponent=exponent, place=lambda part: fenced(part, device)
    )
    return matrix, value.T if transposed else value


def check_fused(name, dtype, device, *, transposed, outputs, inputs, tokens=2, exponent=-4):
    matrix, value = matrix_on(
        device, name, outputs, inputs, transposed=transposed, exponent=exponent
    )
    x = torch.randn(tokens, len(value), generator=torch.Generator().manual_seed(1)).to(dtype)
    found = multiply_fused(task_for(fenced(x, device), matrix, transposed=transposed))
    error = (found.cpu() - x.double() @ value).abs()
    assert found.dtype == torch.float32
    assert (error <= 1e-6 * (x.double().abs() @ value.abs())).all()


def check_tiles(name, dtype, device, *, transposed, outputs, inputs, lines=16):
    """The identity times the tiles gives each weight, which must be rounded as torch rounds."""
    matrix, value = matrix_on(device, name, outputs, inputs, transposed=transposed)
    x = torch.eye(len(value), dtype=dtype, device=device)
    tile_bytes = lines * len(value) * dtype.itemsize
    found = multiply_in_tiles(task_for(x, matrix, transposed=transposed, tile_bytes=tile_bytes))
    torch.testing.assert_close(found.cpu(), value.float().to(dtype), rtol=0, atol=0)

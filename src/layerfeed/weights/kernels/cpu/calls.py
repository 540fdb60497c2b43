"""What every call of a generated function needs: the function, its job and its threads."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable

import torch

from layerfeed.common.sizes import round_up
from layerfeed.pipeline.units import CACHE_LINE
from layerfeed.weights.kernels.cpu import compiler
from layerfeed.weights.kernels.cpu.job import COUNTERS, CallFields, MatrixFields
from layerfeed.weights.kernels.cpu.target import Target, cannot_compile
from layerfeed.weights.kernels.matrix import StoredMatrix
from layerfeed.weights.recipes.encoding import grid_of

_WORK_FOR_THREADS = 1 << 17  # With fewer multiplications, waking the threads takes longer.
_Job = ctypes.c_int64 * (len(COUNTERS) + len(MatrixFields._fields) + len(CallFields._fields))


def threads_for(work: int) -> int:
    # All or one, since OpenMP ends the threads that a smaller team leaves out.
    return torch.get_num_threads() if work >= _WORK_FOR_THREADS else 1


@functools.cache
def function(target: Target, write: Callable[..., None], *settings: object) -> compiler.Compiled:
    source = compiler.source_of(target, write, *settings)
    try:
        return compiler.load(target, source)
    except (OSError, RuntimeError) as error:
        raise cannot_compile(error) from error


def job(matrix: StoredMatrix, call: CallFields[int]) -> ctypes.Array[ctypes.c_int64]:
    return _Job(*COUNTERS, *fields_of(matrix), *call)


def fields_of(matrix: StoredMatrix) -> MatrixFields[int]:
    fields = matrix.arguments
    if isinstance(fields, MatrixFields):
        return fields
    encoding, operands = matrix.encoding, matrix.operands
    assert encoding
    assert operands
    addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
    offset = matrix.recipe.codec.nested_offset if matrix.recipe else 0.0
    (offset_bits,) = struct.unpack("I", struct.pack("f", offset))
    sizes = *matrix.shape, encoding.row_bytes(matrix.shape[1])
    grid = grid_of(encoding, matrix.shape, operands)
    made: MatrixFields[int] = MatrixFields._make((*addresses, offset_bits, *sizes, *grid))
    matrix.arguments = made
    return made


def zeros(counts: list[int]) -> tuple[object, list[int]]:
    """Room for so many floats each: what keeps it alive, and addresses at the start of a line."""
    sizes = [round_up(4 * count, CACHE_LINE) for count in counts]
    memory = bytearray(sum(sizes) + CACHE_LINE)
    first = round_up(ctypes.addressof(ctypes.c_char.from_buffer(memory)), CACHE_LINE)
    return memory, list(itertools.accumulate(sizes[:-1], initial=first))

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
from layerfeed.weights.kernels.cpu.job import COUNTERS, FIELDS, CallFields, MatrixFields
from layerfeed.weights.kernels.cpu.target import Target, cannot_compile
from layerfeed.weights.kernels.matrix import StoredMatrix
from layerfeed.weights.recipes.encoding import grid_of

_WORK_FOR_THREADS = 1 << 17  # With fewer multiplications, waking the threads takes longer.
_Job = ctypes.c_int64 * (len(COUNTERS) + len(FIELDS))

Room = tuple[object, list[int]]  # What keeps some memory alive, and addresses in it.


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


def zeros(counts: list[int]) -> Room:
    """Room for so many floats each."""
    memory = bytearray(_bytes_for(counts))
    return memory, _addresses(ctypes.addressof(ctypes.c_char.from_buffer(memory)), counts)


def room_in(tile: torch.Tensor, counts: list[int]) -> Room | None:
    """The same in a tile, which is not cleared. None if that is too small."""
    if len(tile) < _bytes_for(counts):
        return None
    return tile, _addresses(tile.data_ptr(), counts)


def _bytes_for(counts: list[int]) -> int:
    return 4 * sum(counts) + CACHE_LINE * len(counts)


def _addresses(start: int, counts: list[int]) -> list[int]:
    """Each is at the start of a line."""
    sizes = (round_up(4 * count, CACHE_LINE) for count in counts[:-1])
    return list(itertools.accumulate(sizes, initial=round_up(start, CACHE_LINE)))

"""Tensors with a page beside them that ends the process if it is touched."""

import ctypes
import mmap

import torch

_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(tensor, gap=0):
    """A copy between two guard pages, which ends `gap` bytes before the second.

    With a `gap` of None it begins at the first. An odd gap gives an address that suits no dtype.
    """
    page = mmap.PAGESIZE
    room = -(-(tensor.nbytes + (gap or 0)) // page) * page
    pages = mmap.mmap(-1, room + 2 * page)
    start = page if gap is None else page + room - gap - tensor.nbytes
    copy = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    raw = torch.frombuffer(pages, dtype=torch.uint8)
    raw[start : start + tensor.nbytes] = tensor.flatten().view(torch.uint8)
    for guard in (0, page + room):
        assert _mprotect(raw.data_ptr() + guard, page, _NO_ACCESS) == 0
    return copy.view(tensor.shape)


def guarded_zeros(counts):
    """Stands in for `calls.zeros`, with a guard page after each buffer."""
    buffers = [guarded(torch.zeros(max(1, count))) for count in counts]
    return buffers, [buffer.data_ptr() for buffer in buffers]

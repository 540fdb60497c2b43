"""Writing and reading a safetensors file of float32, with few of its tensors in memory at once."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from layerfeed.checkpoint.safetensors import MAX_HEADER_BYTES, make_header
from layerfeed.storage.destination import Destination

_LENGTH_BYTES = 8
_READ_BYTES = 32 << 20
_FLOAT = np.dtype("<f4")


def write_tensors(
    dest: Destination, name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> None:
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    data = (tensor.cpu().numpy().astype(_FLOAT).tobytes() for tensor in tensors.values())
    dest.write(name, itertools.chain([_header(shapes, metadata)], data))


class TensorFile:
    """A file that `write_tensors` wrote. It raises `ValueError` for any other, or a cut one."""

    def __init__(self, dest: Destination, name: str) -> None:
        self._dest = dest
        self._name = name
        self._size = size = dest.sizes[name]
        length = int.from_bytes(dest.read(name, 0, min(size, _LENGTH_BYTES)), "little")
        self._data_start = _LENGTH_BYTES + length
        if self._data_start > min(size, MAX_HEADER_BYTES):
            raise ValueError("it has no whole header")
        header = dest.read(name, 0, self._data_start)
        try:
            table = json.loads(header[_LENGTH_BYTES:])
            self.metadata: dict[str, str] = table.pop("__metadata__")
            self.shapes = {key: tuple(entry["shape"]) for key, entry in table.items()}
            is_ours = header == _header(self.shapes, self.metadata)
        except (AttributeError, KeyError, TypeError, ValueError):
            is_ours = False
        if not is_ours:
            raise ValueError("its header is damaged")
        if self._data_start + sum(map(_size_of, self.shapes.values())) != size:
            raise ValueError("it does not have the size that its header gives")

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        position = self._data_start
        waiting = bytearray()
        for key, shape in self.shapes.items():
            size = _size_of(shape)
            while len(waiting) < size:
                end = min(position + _READ_BYTES, self._size)
                waiting += self._dest.read(self._name, position, end)
                position = end
            values = np.frombuffer(waiting[:size], _FLOAT).reshape(shape)
            del waiting[:size]
            yield key, torch.tensor(values)


def _header(shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, str]) -> bytes:
    entries = ((key, "float32", shape, _size_of(shape)) for key, shape in shapes.items())
    return make_header(entries, metadata)


def _size_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _FLOAT.itemsize

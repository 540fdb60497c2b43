"""Laying tensors out in safetensors files, and writing a file as its pieces are made.

All sizes are known beforehand, so a header can go first and no file is ever held whole.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from layerfeed.checkpoint.safetensors import ALIGNMENT, make_header
from layerfeed.quantizing.formats.interface import Format, Part
from layerfeed.quantizing.tasks import Task

INDEX = "model.safetensors.index.json"
_MOST_HELD = 64 << 20
# A kill loses one shard, so they are small, unless there would be very many.
_SHARD_BYTES = range(256_000_000, 5_000_000_000)
_USUAL_COUNT = 100


@dataclass
class Shard:
    name: str = ""
    tasks: list[Task] = field(default_factory=list)
    parts: dict[str, Part] = field(default_factory=dict)

    @functools.cached_property
    def order(self) -> list[str]:
        """The tensors as they are made, so that a matrix lies beside its scales.

        The format allows no padding. So those that would misalign the others wait until the end.
        """
        even = [name for name, part in self.parts.items() if not _is_odd(part)]
        odd = [name for name, part in self.parts.items() if _is_odd(part)]
        return even + sorted(odd, key=lambda name: -self.parts[name].dtype.itemsize)

    @functools.cached_property
    def header(self) -> bytes:
        parts = ((name, self.parts[name]) for name in self.order)
        tensors = ((name, str(part.dtype), part.shape, part.size) for name, part in parts)
        return make_header(tensors, {"format": "pt"})

    @property
    def data_size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def size(self) -> int:
        return len(self.header) + self.data_size

    def content(self, pieces: Iterable[tuple[str, torch.Tensor]]) -> Iterator[bytes]:
        """The file's bytes, from pieces of its tensors. One that comes early is held until due."""
        yield self.header
        names = iter([name for name in self.order if self.parts[name].size])
        to_come = {name: part.size for name, part in self.parts.items()}
        held: dict[str, list[bytes]] = {}
        due = next(names, None)
        for name, piece in pieces:
            to_come[name] -= piece.nbytes
            if piece.nbytes:
                held.setdefault(name, []).append(_bytes_of(piece))
            while due in held:
                yield from held.pop(due)
                if not to_come[due]:
                    due = next(names, None)
        assert not any(to_come.values()), f"{self.name} does not fit its header"


def lay_out(
    tasks: list[Task], chosen: Format, dtype: torch.dtype, most_bytes: int | None
) -> list[Shard]:
    parts_of_task = [task.parts(chosen, dtype) for task in tasks]
    if most_bytes is None:
        total = sum(part.size for parts in parts_of_task for part in parts.values())
        most_bytes = min(max(total // _USUAL_COUNT, _SHARD_BYTES.start), _SHARD_BYTES.stop)
    shards = [Shard()]
    size = held = 0
    for task, parts in zip(tasks, parts_of_task, strict=True):
        more = sum(part.size for part in parts.values())
        if size and (size + more > most_bytes or held > _MOST_HELD):
            shards.append(Shard())
            size = held = 0
        shards[-1].tasks.append(task)
        shards[-1].parts |= parts
        size += more
        held += sum(part.size for part in parts.values() if _is_odd(part))
    for number, shard in enumerate(shards, 1):
        shard.name = f"model-{number:05}-of-{len(shards):05}.safetensors"
    return shards


def index_of(shards: list[Shard]) -> dict[str, object]:
    total = sum(shard.data_size for shard in shards)
    weight_map = {name: shard.name for shard in shards for name in shard.parts}
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}


def _is_odd(part: Part) -> bool:
    return part.size % ALIGNMENT != 0


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()

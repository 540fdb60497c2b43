"""Cutting a checkpoint's files into parts and frames."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from layerfeed.checkpoint.digests import BATCH_BYTES
from layerfeed.checkpoint.index import Checkpoint
from layerfeed.storage.packed.frames import FRAME_BYTES, WIDTHS
from layerfeed.storage.packed.manifest import PartEntry
from layerfeed.storage.protocol import FileInfo

# A part is what a resumed job can skip, and what opening must look at.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 128, 32 << 20, 1 << 30


@dataclass
class Batch:
    """Frames that are read together, as (size, width)."""

    offset: int
    size: int = 0
    frames: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class PartPlan:
    name: str
    file: FileInfo
    size: int = 0
    batches: list[Batch] = field(default_factory=list)

    def matches(self, entry: PartEntry) -> bool:
        frames = sum(len(batch.frames) for batch in self.batches)
        return (entry.raw_size, entry.frames) == (self.size, frames)


def plan_parts(checkpoint: Checkpoint) -> list[PartPlan]:
    total = sum(file.size for file in checkpoint.files)
    part_bytes = min(max(total // _PARTS, _SMALLEST_PART), _LARGEST_PART)
    tensors: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for entry in checkpoint.tensors.values():
        tensors[entry.extent.file.name].append((*entry.extent[1:], entry.item_size))
    plans: list[PartPlan] = []
    for file in checkpoint.files:
        offset, first = 0, len(plans)
        for size, width in _frames_of(file, sorted(tensors[file.name])):
            if len(plans) == first or plans[-1].size + size > part_bytes:
                plans.append(PartPlan(f"{file.name}.{len(plans) - first:04}.lfz", file))
            batches = plans[-1].batches
            if not batches or batches[-1].size + size > BATCH_BYTES:
                batches.append(Batch(offset))
            batches[-1].frames.append((size, width))
            batches[-1].size += size
            plans[-1].size += size
            offset += size
    return plans


def _frames_of(file: FileInfo, tensors: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    """(size, width) of frames that tile the file. None reaches across the end of a tensor."""
    runs, end = [], 0
    for offset, size, width in tensors:
        if offset >= end:  # Tensors of a pickle may share their bytes.
            runs += [(offset - end, 1), (size, width if width in WIDTHS else 1)]
            end = offset + size
    for size, width in [*runs, (file.size - end, 1)]:
        for at in range(0, size, FRAME_BYTES):
            yield min(FRAME_BYTES, size - at), width

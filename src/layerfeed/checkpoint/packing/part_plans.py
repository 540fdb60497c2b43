"""Cutting a checkpoint's files into parts and frames."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from layerfeed.checkpoint.digests import BATCH_BYTES
from layerfeed.checkpoint.index import Checkpoint
from layerfeed.checkpoint.tensors import TensorEntry
from layerfeed.storage.packed.frames import FRAME_BYTES, WIDTHS
from layerfeed.storage.packed.manifest import PartEntry
from layerfeed.storage.protocol import FileInfo

# A part is what a resumed job can skip, and what opening must look at.
_PARTS = 128
_SMALLEST_PART = 32 << 20
_LARGEST_PART = 1 << 30


@dataclass
class Batch:
    """Frames that are read together, as (size, width)."""

    offset: int
    size: int = 0
    frames: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class PartPlan:
    """A part that is to be written. `size` counts its bytes of the original `file`."""

    name: str
    file: FileInfo
    size: int = 0
    batches: list[Batch] = field(default_factory=list)

    def matches(self, entry: PartEntry) -> bool:
        """Whether a part that exists was cut as this plan would cut it."""
        frames = sum(len(batch.frames) for batch in self.batches)
        return (entry.raw_size, entry.frames) == (self.size, frames)


def plan_parts(checkpoint: Checkpoint) -> list[PartPlan]:
    """Plan every part. The same checkpoint always gives the same plans, so a job can resume."""
    total = sum(file.size for file in checkpoint.files)
    part_bytes = min(max(total // _PARTS, _SMALLEST_PART), _LARGEST_PART)
    tensors_in: defaultdict[str, list[TensorEntry]] = defaultdict(list)
    for tensor in checkpoint.tensors.values():
        tensors_in[tensor.extent.file.name].append(tensor)
    plans = []
    for file in checkpoint.files:
        plans += _plan_file(file, tensors_in[file.name], part_bytes)
    return plans


def _plan_file(file: FileInfo, tensors: list[TensorEntry], part_bytes: int) -> list[PartPlan]:
    plans: list[PartPlan] = []
    offset = 0
    for size, width in _frames_of(file, tensors):
        if not plans or plans[-1].size + size > part_bytes:
            plans.append(PartPlan(f"{file.name}.{len(plans):04}.lfz", file))
        plan = plans[-1]
        if not plan.batches or plan.batches[-1].size + size > BATCH_BYTES:
            plan.batches.append(Batch(offset))
        batch = plan.batches[-1]
        batch.frames.append((size, width))
        batch.size += size
        plan.size += size
        offset += size
    return plans


def _frames_of(file: FileInfo, tensors: list[TensorEntry]) -> Iterator[tuple[int, int]]:
    """The size and width of frames that tile the file. None reaches across the end of a tensor."""
    spans = sorted((each.extent.offset, each.extent.size, each.item_size) for each in tensors)
    runs = []
    end = 0
    for offset, size, width in spans:
        if offset >= end:  # Tensors of a pickle may share their bytes.
            runs.append((offset - end, 1))  # A header or padding.
            runs.append((size, width if width in WIDTHS else 1))
            end = offset + size
    runs.append((file.size - end, 1))
    for size, width in runs:
        for at in range(0, size, FRAME_BYTES):
            yield min(FRAME_BYTES, size - at), width

"""A unit is what must be in memory at once."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch

from layerfeed.common.sizes import round_up
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import PAGE, PAGE_ALIGNED_FROM

CACHE_LINE = 64
DEVICE_ALIGNMENT = 256
_LARGEST_GAP = 512
_SCALAR = 4


class Layout(NamedTuple):
    """Where each of a unit's extents starts in its memory."""

    size: int
    alignment: int
    starts: dict[Extent, int]


class MergedRead(NamedTuple):
    """Neighbouring extents, read as one to `start` in the unit's host memory."""

    extent: Extent
    start: int


class Use(Enum):
    """When the model needs a unit."""

    EVERY_PASS = auto()
    ONCE = auto()  # Once before a run of passes, as an encoder or a vision tower is.
    LOOKUP = auto()  # Rows are read from the source one by one, and the unit itself seldom.
    ROUTED = auto()  # An expert, in the passes whose router picks it.


class Unit:
    """Some extents of the checkpoint that are read, lent and released together.

    `scratch` is the memory that it takes to turn the bytes into weights. `converted_size` is that
    of the weights then, if they are worth keeping instead of the bytes. A unit's `companion` is
    loaded before it, and stays in hand until another companion is wanted. A routed unit is one of
    `choices`, of which a token makes `picks`. A copy of its router takes `router_size`.
    """

    def __init__(
        self,
        name: str,
        extents: Iterable[Extent],
        *,
        scratch: int = 0,
        converted_size: int = 0,
        is_companion: bool = False,
        companion: "Unit | None" = None,
        use: Use = Use.EVERY_PASS,
        is_embedding: bool = False,
        picks: int = 0,
        choices: int = 1,
        router_size: int = 0,
    ) -> None:
        self.name = name
        self.scratch = scratch
        self.converted_size = converted_size
        self.is_companion = is_companion
        self.companion = companion
        self.use = use
        self.recurs = use is Use.EVERY_PASS
        self.is_embedding = is_embedding
        self.picks = picks
        self.choices = choices
        self.router_size = router_size
        self.extents = sorted(set(extents), key=_place_in_files)
        self.reads, self.host_layout = _lay_out_on_host(self.extents)
        self.stored_size = sum(read.extent.size for read in self.reads)

    @cached_property
    def device_layout(self) -> Layout:
        starts = {}
        end = 0
        for extent in self.extents:
            starts[extent] = end
            end += round_up(extent.size, DEVICE_ALIGNMENT)
        return Layout(end, DEVICE_ALIGNMENT, starts)

    def __repr__(self) -> str:
        return f"Unit({self.name!r}, {self.stored_size} bytes)"


def stored_size(units: Iterable[Unit]) -> int:
    """The bytes that these units take in the checkpoint, before any packing."""
    return sum(unit.stored_size for unit in units)


def split_experts(units: Sequence[Unit]) -> tuple[list[Unit], list[Unit]]:
    """The dense units, and the routed ones."""
    dense = [unit for unit in units if unit.use is not Use.ROUTED]
    return dense, [unit for unit in units if unit.use is Use.ROUTED]


def picked_share(experts: Sequence[Unit]) -> float:
    """The share of the experts that one token picks."""
    return sum(unit.picks / unit.choices for unit in experts) / max(1, len(experts))


def used_share(for_one: float, tokens: float) -> float:
    """The share of the experts that so many tokens use, if each picks its share at random."""
    return 1 - math.pow(1 - for_one, tokens)


def _place_in_files(extent: Extent) -> tuple[str, int, int]:
    return extent.file.name, extent.offset, extent.size


def _lay_out_on_host(extents: list[Extent]) -> tuple[list[MergedRead], Layout]:
    """Give each byte the address, modulo a cache line or a page, that it has in its file.

    O_DIRECT then needs no copy. And transformers computes on memory-mapped files, so kernels whose
    last bit depends on alignment see here what they see there.
    """
    runs: list[list[Extent]] = []
    ends: list[int] = []
    for extent in extents:
        if runs and _continues(runs[-1][0], ends[-1], extent):
            runs[-1].append(extent)
            ends[-1] = max(ends[-1], extent.offset + extent.size)
        else:
            runs.append([extent])
            ends.append(extent.offset + extent.size)

    reads = []
    starts = {}
    position = 0
    alignment = CACHE_LINE
    for run, end in zip(runs, ends, strict=True):
        file, offset, _ = run[0]
        step = PAGE if end - offset >= PAGE_ALIGNED_FROM else CACHE_LINE
        alignment = max(alignment, step)
        position += (offset - position) % step
        reads.append(MergedRead(Extent(file, offset, end - offset), position))
        starts.update({extent: position + extent.offset - offset for extent in run})
        position += end - offset
    return reads, Layout(round_up(position, alignment), alignment, starts)


def _continues(first: Extent, end: int, extent: Extent) -> bool:
    """Whether one read serves. bitsandbytes leaves a few bytes of JSON between large tensors."""
    gap = min(_LARGEST_GAP, (end - first.offset) // 1000)
    if extent.size <= _SCALAR:  # NVFP4's global scales alternate with others that are not used.
        gap = max(gap, 2 * _SCALAR)
    return first.file == extent.file and extent.offset <= end + gap


class Loaded(NamedTuple):
    """A unit's bytes, where they can be computed on."""

    memory: torch.Tensor
    layout: Layout

    def bytes_of(self, extent: Extent) -> torch.Tensor:
        start = self.layout.starts[extent]
        return self.memory[start : start + extent.size]

"""Reading a long list of recipes in order, far enough ahead that the link stays busy."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.reader import Read, Reader
from layerfeed.pipeline.units import Loaded, Unit
from layerfeed.storage.extents import Extent
from layerfeed.weights.recipes.evaluation import Evaluator
from layerfeed.weights.recipes.graph import Recipe, extents_of

BYTES_AHEAD = 192 << 20
_BATCH_BYTES = 4 << 20  # Small neighbours share a request.
_CHUNK_BYTES = 4 << 20
_CPU = torch.device("cpu")


class _Batch(NamedTuple):
    recipes: list[Recipe]
    unit: Unit
    memory: HostMemory
    read: Read


class Arrived(NamedTuple):
    """A recipe whose bytes are in memory, and stay there as long as this does."""

    recipe: Recipe
    loaded: Loaded

    def value(self) -> torch.Tensor:
        return Evaluator(self.loaded.bytes_of, _CPU)(self.recipe)


def read_in_order(
    source: Source, recipes: Iterable[Recipe], advance: Callable[[int], object]
) -> Generator[Arrived, None, None]:
    """Yield each recipe once it is read. `advance` gets the bytes that have been handed on."""
    reader = Reader(source, _CHUNK_BYTES)
    to_begin = _in_batches(recipes)
    begun: deque[_Batch] = deque()

    def read_ahead() -> None:
        ahead = sum(batch.unit.stored_size for batch in begun)
        while ahead < BYTES_AHEAD and (found := next(to_begin, None)):
            some, extents = found
            unit = Unit("to quantize", extents)
            memory = HostMemory(unit.host_layout.size)
            begun.append(_Batch(some, unit, memory, reader.start(unit, memory.buffer)))
            ahead += unit.stored_size

    try:
        read_ahead()
        while begun:
            reader.wait(begun[0].read)
            batch = begun.popleft()
            read_ahead()
            loaded = Loaded(batch.memory.tensor, batch.unit.host_layout)
            yield from (Arrived(recipe, loaded) for recipe in batch.recipes)
            advance(sum(extent.size for extent in batch.unit.extents))
    finally:
        if begun and not source.loop.closed:
            reader.cancel_all()


def _in_batches(recipes: Iterable[Recipe]) -> Iterator[tuple[list[Recipe], list[Extent]]]:
    some: list[Recipe] = []
    extents: list[Extent] = []
    size = 0
    for recipe in recipes:
        own = extents_of(recipe)
        some.append(recipe)
        extents += own
        size += sum(extent.size for extent in own)
        if size >= _BATCH_BYTES:
            yield some, extents
            some, extents, size = [], [], 0
    if some:
        yield some, extents

"""Random budgets, chunk sizes, demands and completion orders."""

import asyncio
import ctypes
import random

import pytest

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline import budget as budgets
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.reader import fetch
from layerfeed.pipeline.units import Unit, Use
from layerfeed.storage import FileInfo, registry
from layerfeed.storage.extents import Extent
from layerfeed.storage.loop import StoreLoop

DATA = random.Random(0).randbytes(2_000_000)
FILE = FileInfo("data", len(DATA), "1")


class ShufflingStore:
    """Ends reads in random order, scribbles first, and notes which memory it is given."""

    def __init__(self, _url, seed):
        self._chance, self.buffers = random.Random(seed), set()

    async def read_into(self, file, offset, buffer):
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        self.buffers.add((address, address + len(buffer)))
        buffer[:] = b"\xff" * len(buffer)
        await asyncio.sleep(self._chance.choice([0, 0, 0, 0.001, 0.004]))
        buffer[:] = DATA[offset : offset + len(buffer)]

    async def aclose(self):
        pass

    def bytes_touched(self):
        total, reached = 0, 0
        for start, stop in sorted(self.buffers):
            total, reached = total + max(0, stop - max(start, reached)), max(reached, stop)
        return total


def random_units(chance):
    units, has_experts = [], chance.random() < 0.5
    for number in range(chance.randint(1, 25)):
        sizes = [chance.choice([1, 500, 9000, 60_000]) for _ in range(chance.randint(1, 3))]
        extents = [Extent(FILE, chance.randrange(len(DATA) - size), size) for size in sizes]
        use = chance.choices(list(Use), [8, 1, 1, 12 * has_experts * bool(number)])[0]
        units.append(Unit(str(number), extents, use=use, picks=2 * (use is Use.ROUTED)))
    return units


def check_random_demands(seed, monkeypatch, device=None):
    chance = random.Random(seed)
    units, on_device = random_units(chance), device is not None
    floor, size = (
        budgets.least(units, on_device=on_device).total,
        sum(u.host_layout.size for u in units),
    )
    spare = [int(size * chance.choice([0, 0.1, 0.5, 1.5]) * chance.random()) for _ in range(2)]
    budget = budgets.Budget(floor.host + spare[0], floor.device and floor.device + spare[1])
    experts = [unit for unit in units if unit.picks]
    allocation = None if experts else budgets.keep_all(units, budget)
    allocation = allocation or budgets.keep_some(units, budget)
    assert budget.covers(allocation.total)

    # Hedged requests have buffers outside the budget.
    monkeypatch.setattr("layerfeed.storage.network.retry._MOST_HEDGES", 0)
    monkeypatch.setitem(registry._factories, "shuffle", ShufflingStore)
    loop = StoreLoop(registry.Location("shuffle://", storage_options={"seed": seed}))
    pipeline = Pipeline(Source(loop), units, allocation, device)
    pipeline.reader._chunk_size = chance.choice([4096, 10_000, 1 << 20])
    disorder = chance.choice([0, 0.1, 0.6])

    def check(loaded, extent):
        found = loaded.bytes_of(extent).cpu().numpy().tobytes()
        assert found == DATA[extent.offset :][: extent.size]

    try:
        for _ in range(6 if experts else 3):
            with (
                pipeline.lifecycle.turn(),
                pipeline.lifecycle.one_pass(0, whole=chance.random() < 0.8),
            ):
                for unit in units:
                    if unit.picks and chance.random() < 0.6:
                        likely = chance.sample(experts, chance.randrange(len(experts)))
                        sure = chance.choice([1, 2, len(likely)])  # The rest are guesses.
                        picked = [unit, *likely[:1]]
                        pipeline.lender.experts.expect(picked, likely[1:sure], likely[sure:])
                    unit = chance.choice(units) if chance.random() < disorder else unit
                    one_off = chance.choices(units, k=2) if chance.random() < disorder / 2 else None
                    loaded = pipeline.lender.lend(unit, one_off)
                    for extent in unit.extents:
                        check(loaded, extent)
        assert loop.store.inner.bytes_touched() <= budget.host
        check(fetch(pipeline.reader, [row := Extent(FILE, 77, 999)]), row)  # With the ring full.
    finally:
        pipeline.close()


@pytest.mark.parametrize("seed", range(0, 120, 2))
def test_no_deadlock_no_overrun_and_the_right_bytes(seed, monkeypatch):
    check_random_demands(seed, monkeypatch)

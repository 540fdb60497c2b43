"""The rings and their waits, without a model."""

import contextlib
import inspect
import random

import pytest
import torch

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.budget import Allocation, Tier
from layerfeed.pipeline.devices import pinning
from layerfeed.pipeline.devices.blocking import BlockingDevice
from layerfeed.pipeline.devices.cuda import CudaDevice
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Unit
from layerfeed.storage.extents import Extent
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from tests.pipeline.test_properties import check_random_demands

CUDA = torch.device("cuda", 0)
DATA = random.Random(0).randbytes(400_000)
# Each is a method of the device, and one of the lines that call it, numbered by their first calls.
WAITS = {
    "the first copy for the memory's last user": ("copy_waits_for", 0),
    "a copy for the last reader of its target": ("copy_waits_for", 1),
    "the check of copies for its pattern": ("compute_waits_for", 0),
    "a kernel for its unit": ("compute_waits_for", 1),
    "a turn for the one before": ("compute_waits_for", 2),
    "a read for the copy out of its room": ("host_waits_for", 0),
    "read-ahead for the copy out of its room": ("has_passed", 0),
    "a reset for both streams": ("drain", 0),
    "closing for both streams": ("drain", 1),
}


class Forgetful(CudaDevice):
    """Notes the waits that it is asked for, and leaves one of them out."""

    def __init__(self, without=None):
        super().__init__(CUDA)
        self.waits_seen = set()
        for method in {method for method, _ in WAITS.values()}:
            setattr(self, method, self._unless(without, method, getattr(self, method)))
        if without == WAITS["closing for both streams"]:
            self.pinner = None  # Unpinning waits too, and would cover for it.

    def _unless(self, without, method, wait):
        numbers = {}

        def maybe_wait(*event):
            caller = inspect.currentframe().f_back
            number = numbers.setdefault((caller.f_code, caller.f_lineno), len(numbers))
            self.waits_seen.add((method, number))
            return True if (method, number) == without else wait(*event)

        return maybe_wait


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path


def open_pipeline(folder, device, chance):
    loop = StoreLoop(Location(folder))
    file = loop.run(loop.store.stat("data"))
    units = [
        Unit(str(n), [Extent(file, n * 30_000 + at, chance.randint(1, 9000)) for at in (3, 15_000)])
        for n in range(12)
    ]
    largest = max(max(unit.host_layout.size, unit.device_layout.size) for unit in units)
    kept = chance.sample(units, 4)
    allocation = Allocation(
        Tier(largest * chance.randint(1, 4), kept[:2]),
        Tier(largest * chance.randint(1, 4), kept[2:]),
        scratch=largest,
    )
    return Pipeline(Source(loop), units, allocation, device), units


def wrong_units(folder, device, seed):
    """Run passes with skips, repeats, an abandoned pass and changes of stream."""
    chance, results = random.Random(seed), []
    pipeline, units = open_pipeline(folder, device, chance)

    def consume(unit):
        loaded = pipeline.lender.lend(unit)
        for extent in unit.extents:
            torch.cuda._sleep(200_000)  # On a real card, it lets the host run ahead.
            staged = pipeline.buffers.scratch[: extent.size].copy_(loaded.bytes_of(extent))
            results.append((extent, staged.clone()))

    for number in range(5):
        with (
            torch.cuda.stream(torch.cuda.Stream() if number else None),
            contextlib.suppress(InterruptedError),
            pipeline.lifecycle.turn(),
            pipeline.lifecycle.one_pass(0, whole=True),
        ):
            for unit in units:
                consume(unit if chance.random() < 0.9 else chance.choice(units))
                if number == 2 and unit is units[6]:
                    raise InterruptedError
    pipeline.close()
    torch.cuda.synchronize()
    return sum(
        result.cpu().numpy().tobytes() != DATA[extent.offset : extent.offset + extent.size]
        for extent, result in results
    )


def test_every_byte_is_right(folder):
    waits = set()
    for seed in range(60):
        device = Forgetful()
        assert wrong_units(folder, device, seed) == 0
        waits |= device.waits_seen
    assert waits == set(WAITS.values())


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_is_needed(folder, simulator, wait):
    def races(seed):
        wrong_units(folder, Forgetful(WAITS[wait]), seed)
        return any(fault.startswith("race") for fault in simulator.take_faults())

    assert any(map(races, range(200)))


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("end", ["discarded", "collected"])
def test_unpinning_needs_its_own_wait(simulator, end, waits):
    """The copy is started here, since a pipeline has one in flight at its end only by chance."""
    device = CudaDevice(CUDA)
    if not waits:
        device.pinner.drain = lambda: None
    memory, target = HostMemory(4096, device.pinner), device.empty(4096)
    memory.pin(range(4096))
    device.copy_waits_for(device.mark_compute())
    device.copy([(target, memory.tensor)])
    if end == "discarded":
        memory.discard()
    else:
        del memory
    assert simulator.state.registered == 0
    assert simulator.take_faults() == ([] if waits else ["race: memory was unpinned under a copy"])


def test_units_that_lie_across_pinned_pieces(folder, monkeypatch):
    monkeypatch.setattr(pinning, "PIECE", 4096)
    for seed in range(10):
        device = Forgetful()
        assert wrong_units(folder, device, seed) == 0
        assert WAITS["a kernel for its unit"] in device.waits_seen  # It did not fall back.


def test_blocking_copies(folder):
    for seed in range(10):
        assert wrong_units(folder, BlockingDevice(CUDA), seed) == 0


@pytest.mark.parametrize("seed", range(1, 120, 2))
def test_no_deadlock_no_overrun_and_the_right_bytes(seed, monkeypatch):
    check_random_demands(seed, monkeypatch, CudaDevice(CUDA))

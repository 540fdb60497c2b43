"""The production rings, on a device that runs late and on a real one."""

import contextlib
import random

import pytest
import torch

from layerfeed.pipeline.budget import Allocation, Tier
from layerfeed.pipeline.device import BlockingDevice, CudaDevice
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Unit
from layerfeed.storage._loop import StoreLoop
from layerfeed.storage._registry import Location
from layerfeed.storage._source import Source
from layerfeed.storage._tensors import Extent
from tests.support.late_device import LateDevice

WAITS = [
    ("copy_waits_for", "__init__"),
    ("copy_waits_for", "_send"),
    ("compute_waits_for", "get"),
    ("compute_waits_for", "resumes"),
    ("host_waits_for", "_collect_copies"),
    ("has_passed", "_collect_copies"),
    ("drain", "reset"),
    ("drain", "close"),
]
DATA = random.Random(0).randbytes(400_000)


class RealCuda(CudaDevice):
    def __init__(self):
        super().__init__(torch.device("cuda", 0))

    def launch(self, kernel):
        torch.cuda._sleep(200_000)  # Lets the host run ahead.
        kernel()

    def switch_stream(self):
        torch.cuda.set_stream(torch.cuda.Stream())

    def finish(self):
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


class Blocking(BlockingDevice):
    def launch(self, kernel):
        kernel()

    def switch_stream(self):
        pass

    finish = switch_stream


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path


def wrong_units(folder, device, seed):
    """Run passes with skips, repeats, an abandoned pass and changes of stream."""
    chance = random.Random(seed)
    loop = StoreLoop(Location(folder))
    file = loop.run(loop.store.stat("data"))
    units = [
        Unit(str(n), [Extent(file, n * 30_000 + at, chance.randint(1, 9000)) for at in (3, 15_000)])
        for n in range(12)
    ]
    largest = max(max(unit.host.size, unit.device.size) for unit in units)
    kept = chance.sample(units, 4)
    allocation = Allocation(
        Tier(largest * chance.randint(1, 4), kept[:2]),
        Tier(largest * chance.randint(1, 4), kept[2:]),
        scratch=largest,
    )
    pipeline = Pipeline(Source(loop), units, allocation, device)
    scratch, results = pipeline.scratch, []

    def consume(unit):
        loaded = pipeline.acquire(unit)
        for extent in unit.extents:
            source, staged = loaded.bytes_of(extent), scratch[: extent.size]
            results.append((extent, result := torch.empty_like(source)))
            device.launch(lambda source=source, staged=staged: staged.copy_(source))
            device.launch(lambda result=result, staged=staged: result.copy_(staged))

    for number in range(5):
        with (
            contextlib.suppress(InterruptedError),
            pipeline.turn(),
            pipeline.one_pass(0, whole=True),
        ):
            for unit in units:
                consume(unit if chance.random() < 0.9 else chance.choice(units))
                if number == 2 and unit is units[6]:
                    raise InterruptedError
        device.switch_stream()
    pipeline.close()
    device.finish()
    return sum(
        result.cpu().numpy().tobytes() != DATA[extent.offset : extent.offset + extent.size]
        for extent, result in results
    )


def test_every_byte_is_right_however_late_the_device_runs(folder):
    waits = set()
    for seed in range(60):
        device = LateDevice(seed)
        assert wrong_units(folder, device, seed) == 0
        waits |= device.waits_seen
    assert waits == set(WAITS)


@pytest.mark.parametrize("wait", WAITS, ids="-in-".join)
def test_each_wait_is_needed(folder, wait):
    assert any(wrong_units(folder, LateDevice(seed, wait), seed) for seed in range(200))


def test_blocking_copies(folder):
    for seed in range(10):
        assert wrong_units(folder, Blocking(torch.device("cpu")), seed) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_every_byte_is_right_on_cuda(folder, seed):
    assert wrong_units(folder, RealCuda(), seed) == 0

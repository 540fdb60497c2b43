"""The simulator finds each kind of fault that the other tests rely on it to find."""

import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.simulated_cuda import UnavailableError, build


@pytest.fixture
def pages():
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return memory, torch.frombuffer(memory, dtype=torch.uint8)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(simulator, other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


def test_memory_is_poisoned_and_finite(simulator):
    assert torch.empty(9, device="cuda").isnan().all()
    simulator.leave_free(4096)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(4097, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_that_does_not_wait_races(simulator, waits):
    tensor, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    torch.cuda.synchronize()
    assert bool(simulator.take_faults()) is not waits


@pytest.mark.parametrize("recorded", [False, True])
def test_memory_that_is_freed_under_another_stream(simulator, recorded):
    tensor, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.add_(1)
    if recorded:
        tensor.record_stream(side)
    del tensor
    assert bool(simulator.take_faults()) is not recorded


def test_a_source_that_changes_under_its_copy(simulator):
    source = torch.zeros(8, pin_memory=True)
    source.to("cuda", non_blocking=True)
    source += 1
    torch.cuda.synchronize()
    assert simulator.take_faults() == ["race: the host changed the source of a copy in flight"]


def test_a_rare_fault_is_not_lost_behind_a_common_one(simulator):
    source = torch.zeros(8, pin_memory=True)
    for _ in range(200):
        source.to("cuda", non_blocking=True)
        source += 1
        torch.cuda.synchronize()
    tensor = torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.add_(1)
    torch.cuda.synchronize()
    common, rare = simulator.take_faults()
    assert common == "race: the host changed the source of a copy in flight"
    assert rare.startswith("race: aten::add_")


def test_pinned_memory_that_loses_its_pages_or_stays_registered(simulator, pages):
    (memory, tensor), cudart = pages, torch.cuda.cudart()
    assert cudart.cudaHostRegister(tensor.data_ptr(), len(tensor), 0) == 0
    assert simulator.take_problems() == [f"{len(tensor)} bytes are still registered"]
    memory.madvise(mmap.MADV_DONTNEED)
    assert cudart.cudaHostUnregister(tensor.data_ptr()) == 0
    assert simulator.take_problems() == ["stale pinning: registered memory lost its pages"]


def test_the_drivers_refusals(simulator, pages):
    (_, tensor), cudart = pages, torch.cuda.cudart()
    assert cudart.cudaHostRegister(tensor.data_ptr(), mmap.PAGESIZE, 0) == 0
    with pytest.raises(RuntimeError, match="invalid argument"):
        tensor.cuda()
    assert cudart.cudaHostRegister(tensor.data_ptr(), len(tensor), 0) == 712
    with pytest.raises(RuntimeError, match="712"):
        torch.ones(1, device="cuda")
    assert torch.ones(1, device="cuda").item() == 1
    assert cudart.cudaHostUnregister(tensor.data_ptr()) == 0


def test_a_fault_fails_a_program(simulator):
    program = "from tests import simulated_cuda; simulated_cuda.load_for_a_program()\n"
    program += "import torch; ones = torch.ones(2, device='cuda')\n"
    program += "with torch.cuda.stream(torch.cuda.Stream()): ones += 1"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 1
    assert "race: aten::add_" in done.stderr


@pytest.mark.parametrize(
    ("about", "compiler", "reason"),
    [
        ({"__version__": "2.13.0+cu130", "cuda": "13.0"}, "g++", "CPU-only build"),
        ({"__version__": "2.11.0+cpu"}, "g++", "needs torch 2.13, and this is 2.11"),
        ({"__version__": "2.13.0+cpu"}, "no-such-compiler", "no-such-compiler is not on PATH"),
    ],
)
def test_it_says_why_it_cannot_be_built(about, compiler, reason):
    with pytest.raises(UnavailableError, match=reason):
        build.check_can_build(about, compiler)

"""How much memory is free."""

import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from layerfeed.pipeline.devices import free_memory, system_limits

GB = 10**9


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_container_limits(tmp_path):
    files = {
        "membership": "0::/pod/job\n4:memory:/docker/elsewhere\n2:cpu:/\n",
        "pod/job/memory.max": "max\n",
        "pod/memory.max": "1000\n",
        "pod/memory.current": "700\n",
        "pod/memory.stat": "anon 500\ninactive_file 200\n",
        "memory/memory.limit_in_bytes": "900\n",
        "memory/memory.usage_in_bytes": "100\n",
        "memory/memory.stat": "total_inactive_file 0\n",
    }
    write_files(tmp_path, files)
    assert list(system_limits.container_headroom(tmp_path, tmp_path / "membership")) == [500, 800]


def test_the_limit_at_which_a_container_is_throttled(tmp_path):
    files = {"memory.max": "max\n", "memory.high": "1000\n", "memory.current": "700\n"}
    write_files(tmp_path, files | {"memory.stat": "active_file 50\n", "membership": "0::/\n"})
    assert list(system_limits.container_headroom(tmp_path, tmp_path / "membership")) == [350]


def test_a_sandbox_that_has_a_limit_and_no_statistics(tmp_path):
    files = {"memory/memory.limit_in_bytes": "900\n", "memory/memory.usage_in_bytes": "100\n"}
    write_files(tmp_path, files | {"membership": "4:memory:/\n"})
    assert list(system_limits.container_headroom(tmp_path, tmp_path / "membership")) == [800]


@pytest.mark.parametrize(("mode", "expected"), [("0", []), ("2", [300 * 1024])])
def test_linux_that_never_overcommits(tmp_path, mode, expected):
    meminfo = "CommitLimit:    1000 kB\nCommitted_AS:    700 kB\nHugePages_Total:  0\n"
    write_files(tmp_path, {"sys/vm/overcommit_memory": f"{mode}\n", "meminfo": meminfo})
    assert list(system_limits.commit_headroom(tmp_path)) == expected


def test_windows_is_not_asked_to_commit_more_than_it_can(monkeypatch):
    def memory_status(pointer):
        """Fills in the structure by the offsets that Windows documents."""
        words = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint64))
        assert ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint32))[0] == 64
        words[4] = 3 * GB
        return 1

    kernel32 = SimpleNamespace(GlobalMemoryStatusEx=memory_status)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    monkeypatch.setattr(system_limits, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=16 * GB))
    monkeypatch.setattr(free_memory, "container_headroom", lambda: iter(()))
    assert GB < free_memory.auto_host_budget() < 2 * GB
    assert free_memory.free_bytes(torch.device("cpu"), unfilled=GB) == 4 * GB


UNDER_A_LIMIT = """
import mmap, resource, threading
import psutil
from layerfeed.pipeline.devices.free_memory import auto_host_budget

def allocate(barrier):
    bytearray(100_000)
    barrier.wait()

threading.stack_size(8 << 20)
for limit, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
    before = resource.getrlimit(limit)
    taken = getattr(psutil.Process().memory_info(), field)
    resource.setrlimit(limit, (taken + (2 << 30), before[1]))
    budget = auto_host_budget()
    assert 0 < budget < 1 << 30, budget
    with mmap.mmap(-1, budget, flags=mmap.MAP_PRIVATE):
        barrier = threading.Barrier(65)
        for _ in range(64):
            threading.Thread(target=allocate, args=[barrier], daemon=True).start()
        mmap.mmap(-1, 512 << 20, flags=mmap.MAP_PRIVATE).close()
        barrier.wait()
    resource.setrlimit(limit, before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not enforce these limits.")
def test_auto_leaves_room_for_threads_and_activations_under_ulimit():
    command = [sys.executable, "-c", UNDER_A_LIMIT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("host", "device"), [(None, None), (4 * GB, None), (None, 4 * GB)])
def test_apples_two_budgets_come_from_one_memory(monkeypatch, host, device):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=16 * GB))
    # The tests may run in a container with less.
    monkeypatch.setattr(free_memory, "container_headroom", lambda: iter(()))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 15 * GB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 * GB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: GB)
    assert free_memory.free_bytes(torch.device("mps")) == 14 * GB  # torch can reuse 2 GB.
    auto_host, auto_device = free_memory.auto_budgets(torch.device("mps"), host, device)
    assert (host or auto_host) + (device or auto_device) == free_memory.auto_host_budget() < 12 * GB
    assert host or device or auto_device > 5 * auto_host

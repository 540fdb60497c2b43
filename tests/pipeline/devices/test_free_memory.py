"""How much memory is free."""

from types import SimpleNamespace

import pytest
import torch

from layerfeed.pipeline.devices import free_memory

GB = 10**9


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
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(free_memory.container_headroom(tmp_path, tmp_path / "membership")) == [500, 800]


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

"""How much memory is free, and what `"auto"` means for a budget."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# The rest is left for activations, the KV cache and the user's own program.
_SHARE = 0.75
_RESERVE = 512 << 20
_UNIFIED_RING = 1 << 30
# The files of cgroup v2 and v1: the limit, the usage, and the part of that which can be reclaimed.
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def auto_host_budget() -> int:
    return _leave_room(free_bytes(torch.device("cpu")))


def auto_budgets(device: torch.device, host: int | None, on_device: int | None) -> tuple[int, int]:
    """The host's and the device's budgets, given the sizes that the user chose, if any."""
    automatic = auto_host_budget()
    if not shares_host_memory(device):
        can_tell = hasattr(torch.get_device_module(device), "mem_get_info")
        return automatic, _leave_room(free_bytes(device)) if can_tell else 0
    # A weight that the device keeps needs no copy in a pass, so the host gets little but a ring.
    if on_device is None:
        ring = min(automatic // 8, _UNIFIED_RING) if host is None else host
        on_device = min(_leave_room(free_bytes(device)), max(0, automatic - ring))
    return max(0, automatic - on_device), on_device


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "mps"


def free_bytes(device: torch.device) -> int:
    """The memory that is free on a device. For one that cannot tell, it is the host's."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + unused)
    limits = [psutil.virtual_memory().available, *container_headroom()]
    if shares_host_memory(device):
        held = backend.driver_allocated_memory()
        unused = held - backend.current_allocated_memory()  # torch keeps it for reuse.
        return int(min(*limits, backend.recommended_max_memory() - held) + unused)
    return min(limits)


def _leave_room(free: int) -> int:
    return max(free // 4, int(free * _SHARE) - _RESERVE)


def container_headroom(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """The memory left under each cgroup limit that binds this process."""
    try:
        groups = [line.split(":", 2) for line in membership.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            folder = (mount / "memory" if controllers else mount) / level
            with contextlib.suppress(OSError, ValueError):  # No such level, or a limit of "max".
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                rows = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, free + sum(int(rows.get(key, 0)) for key in reclaimable))

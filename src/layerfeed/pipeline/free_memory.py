"""How much memory is free, and what `"auto"` means for a budget."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# The rest is left for activations, the KV cache and the user's own program.
_SHARE, _RESERVE = 0.75, 512 << 20
# The files of cgroup v2 and v1: the limit, the usage, and the part of that which can be reclaimed.
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def auto_host_budget() -> int:
    return _leave_room(free_bytes(torch.device("cpu")))


def auto_device_budget(device: torch.device) -> int:
    can_tell = device.type == "mps" or hasattr(getattr(torch, device.type), "mem_get_info")
    return _leave_room(free_bytes(device)) if can_tell else 0


def free_bytes(device: torch.device) -> int:
    """The host's, for a device that cannot tell."""
    backend = getattr(torch, device.type)
    if hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + unused)
    limits = [psutil.virtual_memory().available, *container_headroom()]
    if device.type == "mps":  # It shares the host's memory.
        limits.append(backend.recommended_max_memory() - backend.driver_allocated_memory())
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

"""How much memory is free, and what `"auto"` means for a budget."""

import psutil
import torch

from layerfeed.pipeline.devices.system_limits import (
    container_headroom,
    mapping_headroom,
    spare_address_space,
)

# The rest is left for activations, the KV cache and the user's own program.
_SHARE = 0.75
_RESERVE = 512 << 20
# The stacks of the threads that read, and the kernels' compiler, map far more than they touch.
_MAPPED_LATER = 512 << 20
_UNIFIED_RING = 1 << 30


def auto_host_budget() -> int:
    spare_address_space()
    limits = [max(0, headroom - _MAPPED_LATER) for headroom in mapping_headroom()]
    limits.append(free_bytes(torch.device("cpu")))
    return _leave_room(min(limits))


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


def free_bytes(device: torch.device, *, unfilled: int = 0) -> int:
    """The memory that is free on a device. For one that cannot tell, it is the host's.

    `unfilled` bytes of host memory have been mapped and not yet touched. They count as free.
    """
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        unused = backend.memory_reserved(device) - backend.memory_allocated(device)
        return int(backend.mem_get_info(device)[0] + unused)
    limits = [psutil.virtual_memory().available, *container_headroom()]
    limits += [headroom + unfilled for headroom in mapping_headroom()]
    if shares_host_memory(device):
        held = backend.driver_allocated_memory()
        unused = held - backend.current_allocated_memory()  # torch keeps it for reuse.
        return int(min(*limits, backend.recommended_max_memory() - held) + unused)
    return min(limits)


def _leave_room(free: int) -> int:
    return max(free // 4, int(free * _SHARE) - _RESERVE)

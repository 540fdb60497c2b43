"""The limits that the system sets on this process's memory, beside the size of the RAM."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_STRICT_OVERCOMMIT = "2"
_M_ARENA_MAX = -8  # An option of glibc's `mallopt`.
_FEW_ARENAS = 2


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # Rows of memory.stat.


# Above memory.high a process is not killed, but throttled until it all but stops.
_CGROUP_V2 = _CgroupFiles(
    limits=("memory.max", "memory.high"),
    usage="memory.current",
    reclaimable=("inactive_file", "active_file"),
)
_CGROUP_V1 = _CgroupFiles(
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    reclaimable=("total_inactive_file", "total_active_file"),
)


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = (
        ("dwLength", ctypes.c_uint32),
        ("dwMemoryLoad", ctypes.c_uint32),
        ("ullTotalPhys", ctypes.c_uint64),
        ("ullAvailPhys", ctypes.c_uint64),
        ("ullTotalPageFile", ctypes.c_uint64),
        ("ullAvailPageFile", ctypes.c_uint64),
        ("ullTotalVirtual", ctypes.c_uint64),
        ("ullAvailVirtual", ctypes.c_uint64),
        ("ullAvailExtendedVirtual", ctypes.c_uint64),
    )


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
        inner = Path(group.lstrip("/"))
        for level in (inner, *inner.parents):
            if controllers:
                yield from _cgroup_headroom(mount / "memory" / level, _CGROUP_V1)
            else:
                yield from _cgroup_headroom(mount / level, _CGROUP_V2)


def mapping_headroom() -> Iterator[int]:
    """The room left under each limit that counts memory once it is mapped, touched or not."""
    if sys.platform == "win32":
        status = _MemoryStatus(dwLength=ctypes.sizeof(_MemoryStatus))
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            yield status.ullAvailPageFile  # Despite its name, all that can still be committed.
    elif sys.platform == "linux":
        yield from _ulimit_headroom()
        yield from commit_headroom()


def spare_address_space() -> None:
    """Under `ulimit -v`, keep glibc from reserving a heap of 64 MiB for each new thread.

    The threads that read would take gigabytes of addresses so, after the budget has been chosen.
    """
    if sys.platform != "linux" or "MALLOC_ARENA_MAX" in os.environ:
        return
    limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and limit != psutil.RLIM_INFINITY:
        mallopt(_M_ARENA_MAX, _FEW_ARENAS)


def commit_headroom(proc: Path = Path("/proc")) -> Iterator[int]:
    """What Linux would still grant, if it is set never to overcommit."""
    with contextlib.suppress(OSError, KeyError):
        if (proc / "sys/vm/overcommit_memory").read_text().strip() == _STRICT_OVERCOMMIT:
            kibibytes = _table(proc / "meminfo")
            yield max(0, kibibytes["CommitLimit:"] - kibibytes["Committed_AS:"]) * 1024


def _ulimit_headroom() -> Iterator[int]:
    """The room under `ulimit -v` and `ulimit -d`."""
    process = psutil.Process()
    used = process.memory_info()
    for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield max(0, limit - taken)


def _cgroup_headroom(folder: Path, files: _CgroupFiles) -> Iterator[int]:
    for name in files.limits:
        with contextlib.suppress(OSError, ValueError):  # No such level, or a limit of "max".
            limit = int((folder / name).read_text())
            usage = int((folder / files.usage).read_text())
            yield max(0, limit - usage + _reclaimable(folder, files))


def _reclaimable(folder: Path, files: _CgroupFiles) -> int:
    try:
        rows = _table(folder / "memory.stat")
    except OSError:  # gVisor has limits, but not this file.
        return 0
    return sum(rows.get(key, 0) for key in files.reclaimable)


def _table(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {name: int(value) for name, value, *_ in rows}

"""The share of the time for which some thread of this process holds the GIL. Linux only.

Another process samples the lock's own flag, so that the threads of native libraries count too.
A thread that holds the lock while it waits for a core counts as well.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator

SEARCHED = 1 << 17  # CPython's runtime state is larger, and has the flag within this much.
SAMPLER = """
import os, select, sys, time
memory, address = int(sys.argv[1]), int(sys.argv[2])
print(flush=True)
held, began = 0, time.perf_counter()
last = began
while not select.select([sys.stdin], [], [], 0.001)[0]:
    now = time.perf_counter()
    held += os.pread(memory, 1, address)[0] * (now - last)  # A late sample stands for more.
    last = now
print(held / (last - began))
"""


def flag_address(memory: int) -> int:
    """Where the flag lies: the one word that reads as 1 with the GIL held, and else as 0."""
    start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    candidates = set(range(0, SEARCHED, 4))
    for _ in range(5):
        held = ctypes.string_at(start, SEARCHED)
        released = os.pread(memory, SEARCHED, start)
        candidates = {
            at for at in candidates if held[at : at + 4] == b"\1\0\0\0" and not released[at]
        }
    (offset,) = candidates
    return start + offset


class Gil:
    """Make one while no other thread runs. `share` is the result of the last `watch`."""

    def __init__(self) -> None:
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)
        self._address = flag_address(self._memory)
        self.share = 0.0

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        command = [sys.executable, "-c", SAMPLER, str(self._memory), str(self._address)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, pass_fds=[self._memory], text=True, **pipes) as sampler:
            sampler.stdout.readline()
            yield
            self.share = float(sampler.communicate("\n")[0])

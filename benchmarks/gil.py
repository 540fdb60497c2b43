"""How often and how long the threads of this process hold the GIL, those of Rust or C too.

It needs Linux and a C compiler. Start the process with `library()` in LD_PRELOAD.
"""

import ctypes
import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness


class Held(NamedTuple):
    """`wall_seconds` also counts the time for which a holder has had to wait for a core."""

    takes: float
    cpu_seconds: float
    wall_seconds: float


def library() -> str:
    path = str(harness.WORK / "gil.so")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path, "-ldl"], check=True)
    return path


class Gil:
    """Counts from the moment that it is made."""

    def __init__(self) -> None:
        path = os.environ["LD_PRELOAD"]
        self._library = ctypes.CDLL(path)
        # A call by way of CDLL has just dropped the GIL. One by way of PyDLL has last taken it.
        for name, loaded in {"drop": self._library, "take": ctypes.PyDLL(path)}.items():
            loaded.last_signalled.restype = ctypes.c_void_p
            condition = loaded.last_signalled()
            ctypes.c_void_p.in_dll(self._library, f"signalled_on_{name}").value = condition

    def held(self) -> Held:
        """The totals so far."""
        time.sleep(0)  # This thread's time counts once it drops the GIL.
        return Held(*(ctypes.c_double.in_dll(self._library, name).value for name in Held._fields))


def check() -> None:
    """Stop unless a busy wait counts in full, and a sleep does not."""
    gil = Gil()
    before, until = gil.held(), time.thread_time() + 0.1
    while time.thread_time() < until:
        pass
    time.sleep(0.1)
    counted = gil.held().cpu_seconds - before.cpu_seconds
    if not 0.09 < counted < 0.11:
        raise SystemExit(f"0.1 s with the GIL held was counted as {counted:.3f} s.")

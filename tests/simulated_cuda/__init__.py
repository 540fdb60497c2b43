"""A `cuda` device, two of them, for a CPU-only build of torch.

Tensors really have `device.type == "cuda"`, and torch's CPU kernels compute on their bytes. Mixing
devices raises, fresh memory is NaN, and a capacity gives real out-of-memory errors. A missing wait
between streams, or memory that loses its pages while it is pinned, is reported as a fault.

It runs no CUDA kernel and no driver, so it says nothing about speed, cuBLAS or fragmentation.
`device.py` is the place to start reading, and `native/` has the C++.
"""

import atexit
import ctypes
import os
import sys

from tests.simulated_cuda.build import UnavailableError, build_library

__all__ = ["UnavailableError", "is_loaded", "load", "load_for_a_program"]


def load():
    """Build it if need be, and make `device="cuda"` work in this process."""
    path = build_library()
    if "torch" in sys.modules:
        raise UnavailableError("torch was imported first, and has settled on having no CUDA")
    native = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    from tests.simulated_cuda import device, runtime

    runtime.install(device.start(native))


def load_for_a_program():
    """As `load`, and the process ends with status 1 if there was a fault."""
    load()
    atexit.register(_exit_on_problems)


def _exit_on_problems():
    from tests.simulated_cuda.device import simulator

    if problems := simulator.take_problems():
        print(*problems, sep="\n", file=sys.stderr, flush=True)
        os._exit(1)  # An exception here would not change the status.


def is_loaded():
    return f"{__name__}.runtime" in sys.modules

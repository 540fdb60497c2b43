"""Running a compiled function on all the cores that torch is given."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from layerfeed.weights.kernels.cpu.compiler import Compiled

_SOFT_PAUSE = 1


def run(function: "Compiled", job: Any, threads: int) -> None:
    """Call the function with the job on that many threads, and wait. The GIL is released."""
    if threads == 1:
        function.call(job)
    elif parallel := openmp_of_torch():
        parallel(function.address, job, threads, 0)
    else:
        _run_in_pool(function, job, threads)


@functools.cache
def openmp_of_torch() -> Callable[[int, Any, int, int], None] | None:
    """The entry to torch's own threads, which builds for Linux and macOS have.

    They spin for a while after each operation, so threads of our own would fight them for cores.
    """
    parallel = _openmp_function("GOMP_parallel")
    if parallel:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel  # type: ignore[no-any-return]


def dismiss_team() -> None:
    """End the threads that torch keeps for the calling one, before another thread computes.

    OpenMP counts idle ones too. With more than there are cores it sleeps after each operation in
    place of spinning, which makes a pass a fifth slower. They come back when they are needed.
    """
    pause = _openmp_function("omp_pause_resource_all")
    if pause:
        pause(_SOFT_PAUSE)


@functools.cache
def _openmp_function(name: str) -> Any:
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        # A name is also looked for in the libraries that this one is linked with.
        function = getattr(ctypes.CDLL(str(path)), name, None)
        if function:
            return function
    return None


def _run_in_pool(function: "Compiled", job: Any, threads: int) -> None:
    pool = _pool(threads - 1)
    others = [pool.submit(function.call, job) for _ in range(threads - 1)]
    try:
        function.call(job)
    finally:
        wait(others)  # Even after Ctrl-C, since they use the caller's memory.


@functools.lru_cache(maxsize=1)
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="layerfeed-kernel")

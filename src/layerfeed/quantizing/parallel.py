"""Running calls on all cores, each call on one.

Quantizing is many short operations. If torch shared each among its threads, they would wait for
one another every time, and for long wherever the reader or another program holds a core.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
BYTES_AT_ONCE = 96 << 20
_MOST_WORKERS = 8  # More would only wait for the GIL.
_MOST_CALLS = 256


def in_parallel(calls: Iterable[tuple[Callable[[], T], int]]) -> Generator[T, None, None]:
    """The results, in order. Each call comes with the bytes that it works on."""
    pool = _open_pool()
    begun: deque[tuple[Future[T], int]] = deque()
    held = 0
    try:
        for call, size in calls:
            while begun and (held + size > BYTES_AT_ONCE or len(begun) >= _MOST_CALLS):
                future, its_size = begun.popleft()
                held -= its_size
                yield future.result()
            begun.append((pool.submit(call), size))
            held += size
        while begun:
            yield begun.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _open_pool() -> ThreadPoolExecutor:
    """torch's number of threads is each thread's own, but the last one set is also the default."""
    threads = torch.get_num_threads()
    count = min(threads, _MOST_WORKERS)
    all_started = threading.Barrier(count)

    def keep_to_one_core() -> None:
        torch.get_num_threads()  # A thread's first call takes the default, so it must come before.
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(count, "layerfeed-quantizer")
    try:
        for future in [pool.submit(keep_to_one_core) for _ in range(count)]:
            future.result()
    finally:
        all_started.abort()
        torch.set_num_threads(threads)
    return pool

"""Calls that reach a model at the same time, and the cores that threads run on."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from layerfeed.models.running.feed import runtime_of


def at_once(model, calls):
    """The futures of the calls, all done. The model is held until each is waiting for it."""
    pipeline = runtime_of(model).pipeline
    with ThreadPoolExecutor(len(calls)) as pool, pipeline.lifecycle.turn():
        futures = []
        for call in calls:
            futures.append(pool.submit(call))
            while len(pipeline.scheduler._requests) + sum(f.done() for f in futures) <= len(
                futures
            ):
                time.sleep(0.001)
    return futures


@contextlib.contextmanager
def on_one_core():
    """On Linux, keep this thread and those that it starts on this worker's own core.

    Threads that only take turns gain nothing from a second core, and waking one there costs more
    than a tiny layer does. Under `SCHED_BATCH`, a woken thread also lets its waker finish.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            cores = sorted(os.sched_getaffinity(0))
            worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
            with contextlib.suppress(OSError):  # A sandbox may refuse, which only costs time.
                os.sched_setaffinity(0, [cores[worker % len(cores)]])
                undo.callback(os.sched_setaffinity, 0, cores)
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield

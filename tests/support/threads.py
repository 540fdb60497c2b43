"""Calls that reach a model at the same time."""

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

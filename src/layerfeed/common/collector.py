"""Holding back Python's cycle collector while many lasting objects are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Spare the collector from going through the same new objects again and again.

    Only a call that finds it on turns it off, and on again, so calls may nest or overlap.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()

"""Reading from a store with no model around it."""

import contextlib

from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop


def opened(url, **storage_options):
    """The store behind its retries, as a context that closes it."""
    return contextlib.closing(StoreLoop(Location(url, storage_options=storage_options)))


def read(loop, file, offset=0, size=None):
    """Read from a file, given by its name or as `stat` described it."""
    if isinstance(file, str):
        file = loop.run(loop.store.stat(file))
    buffer = bytearray(file.size - offset if size is None else size)
    loop.run(loop.store.read_into(file, offset, memoryview(buffer)))
    return bytes(buffer)

"""Closing a store's loop from each kind of thread, as the garbage collector may."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerfeed.storage import loop as loop_module
from layerfeed.storage import registry
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.workers import Workers

PATIENCE = 30


class SlowToClose(LocalStore):
    """A store that finishes closing only when the test lets it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.closing = threading.Event()
        self.may_close = threading.Event()
        self.closed = threading.Event()

    async def aclose(self):
        self.closing.set()
        await asyncio.to_thread(self.may_close.wait)
        await super().aclose()
        self.closed.set()


@pytest.fixture
def open_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(loop_module, "_CLOSE_SECONDS", 10 * PATIENCE)
    registry.register_store("slow-to-close", lambda url, **options: SlowToClose(tmp_path))
    loops = []

    def open_one():
        loops.append(StoreLoop(Location("slow-to-close://")))
        return loops[-1]

    yield open_one
    for loop in loops:
        loop.store.inner.may_close.set()
        loop.close()


async def on_the_loop(loop, call):
    call()


async def on_a_worker_of_the_loop(loop, call):
    await loop.workers.run(call)


async def on_a_worker_of_the_store(loop, call):
    workers = Workers("any name")
    try:
        await workers.run(call)
    finally:
        workers.close()


class Model:
    """Garbage that only the collector finds, and that closes a loop when it goes."""

    def __init__(self, loop):
        self.itself = self
        weakref.finalize(self, loop.close)


@pytest.mark.parametrize("whose", ["the same loop", "another loop"])
@pytest.mark.parametrize("run", [on_the_loop, on_a_worker_of_the_loop, on_a_worker_of_the_store])
def test_collection_on_a_thread_that_serves_reads_does_not_wait(open_loop, run, whose):
    closed = open_loop()
    collecting = closed if whose == "the same loop" else open_loop()
    models = [Model(closed)]
    collected = threading.Event()

    def collect():
        models.clear()
        gc.collect()
        collected.set()

    collecting.submit(run(collecting, collect))
    assert collected.wait(PATIENCE)
    assert closed.closed
    if collecting is not closed:
        assert collecting.run(collecting.store.list()) == []
    closed.store.inner.may_close.set()
    assert closed.store.inner.closed.wait(PATIENCE)


@pytest.mark.parametrize("name", ["layerfeed-loop", "layerfeed-batch", "other"])
def test_any_other_thread_waits_whatever_its_name(open_loop, name):
    loop = open_loop()
    store = loop.store.inner

    def close():
        assert not loop.is_own_thread()
        loop.close()
        return store.closed.is_set()

    with ThreadPoolExecutor(1, thread_name_prefix=name) as pool:
        was_closed = pool.submit(close)
        began_to_close = store.closing.wait(PATIENCE)
        store.may_close.set()
    assert was_closed.result()
    assert began_to_close


def test_closing_starts_no_thread(tmp_path, monkeypatch):
    """Python 3.12.1 refuses to start one at exit, which is when a forgotten model is closed."""
    loop, started = StoreLoop(Location(tmp_path)), []
    loop.run(asyncio.to_thread(int))  # As looking up a host does.
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))
    loop.close()
    assert started == []

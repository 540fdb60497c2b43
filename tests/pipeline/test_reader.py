"""The order and the size of the reader's requests."""

import asyncio
import os
import threading

import pytest

from layerfeed import LayerfeedError
from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.reader import Priority, Reader, fetch
from layerfeed.pipeline.units import Unit
from layerfeed.storage import FileInfo, registry
from layerfeed.storage.backends import direct_io
from layerfeed.storage.backends.direct_io import DirectFile
from layerfeed.storage.extents import Extent
from layerfeed.storage.loop import StoreLoop
from tests.support.checkpoints import assert_right, write_llama
from tests.support.stores import opened

MIB = 1 << 20
FILE = FileInfo("data", 100 * MIB, "1")


class HeldStore:
    """Ends a read only when it is let."""

    def __init__(self, _url):
        self.asked, self.permits = [], asyncio.Semaphore(0)

    async def read_into(self, _file, offset, buffer):
        self.asked.append((offset // MIB, len(buffer)))
        await self.permits.acquire()

    async def aclose(self):
        pass


class Link:
    def __init__(self, loop):
        self.loop, self.reader = loop, Reader(Source(loop))

    def start(self, number, priority, size=1, among=0):
        unit = Unit(str(number), [Extent(FILE, number * MIB, size)])
        buffer = memoryview(bytearray(unit.host_layout.size))
        return self.reader.start(unit, buffer, priority, among)

    def asked(self, ending=0):
        """Let some reads end, and return all requests once the loop has nothing left to do."""

        async def settle():
            for _ in range(ending):
                self.loop.store.inner.permits.release()
            for _ in range(50):
                await asyncio.sleep(0)

        self.loop.run(settle())
        return self.loop.store.inner.asked


@pytest.fixture
def link(monkeypatch):
    monkeypatch.setattr("layerfeed.storage.network.retry._MOST_HEDGES", 0)
    monkeypatch.setitem(registry._factories, "held", HeldStore)
    loop = StoreLoop(registry.Location("held://"))
    yield Link(loop)
    loop.close()


def test_a_guess_gets_only_an_idle_connection_until_it_is_hurried(link):
    link.loop.store.concurrency.limit = 1
    link.start(0, Priority.AHEAD)
    right, wrong, _ = (link.start(number, Priority.GUESS) for number in (1, 2, 3))
    link.start(4, Priority.AHEAD)
    assert [number for number, _ in link.asked(ending=1)] == [0, 4]
    link.reader.hurry(right, Priority.URGENT)
    link.reader.cancel(wrong)
    assert [number for number, _ in link.asked()] == [0, 4, 1]
    assert [number for number, _ in link.asked(ending=2)] == [0, 4, 1, 3]
    assert (right.bytes_begun, wrong.bytes_begun) == (1, 0)


def test_guesses_get_no_connections_that_are_only_on_trial(link):
    concurrency = link.loop.store.concurrency
    proven = concurrency.limit
    concurrency._adjust(rate=1)
    assert proven < concurrency.limit
    for number in range(2 * concurrency.limit):
        link.start(number, Priority.GUESS)
    assert len(link.asked()) == 1.25 * proven


@pytest.mark.parametrize(("among", "requests"), [(0, 1), (4, 8), (32, 2), (200, 1)])
def test_awaited_bytes_are_shared_between_the_connections(link, among, requests):
    link.start(0, Priority.URGENT, 4 * MIB, among * MIB)
    assert [size for _, size in link.asked()] == [4 * MIB // requests] * requests


@pytest.fixture
def reading_threads(monkeypatch):
    """A list that gets the thread of each read from a disk."""
    threads, fill = [], DirectFile.fill

    def noting(*arguments):
        threads.append(threading.current_thread())
        fill(*arguments)

    monkeypatch.setattr(DirectFile, "fill", noting)
    return threads


@pytest.mark.parametrize(
    ("ranges", "is_read_here"),
    [
        ([(5, MIB)], True),
        ([(5, MIB + 1)], False),
        ([(n * MIB, 10) for n in range(4)], True),
        ([(n * MIB, 10) for n in range(5)], False),
    ],
)
def test_the_caller_reads_a_few_small_ranges_of_a_disk_itself(
    tmp_path, reading_threads, ranges, is_read_here
):
    data = os.urandom(5 * MIB)
    (tmp_path / "data").write_bytes(data)
    with opened(tmp_path) as loop:
        file, source = loop.run(loop.store.stat("data")), Source(loop)
        reader, extents = Reader(source), [Extent(file, *each) for each in ranges]
        loaded = fetch(reader, extents)
    for extent in extents:
        assert loaded.bytes_of(extent).numpy().tobytes() == data[extent.offset :][: extent.size]
    assert (threading.current_thread() in reading_threads) == is_read_here
    assert (source.requests, source.bytes_read) == (len(ranges), sum(size for _, size in ranges))
    assert reader.read_seconds > 0


def test_the_caller_does_not_read_a_file_that_has_changed_or_been_closed(tmp_path):
    (tmp_path / "data").write_bytes(b"first")
    with opened(tmp_path) as loop:
        source, extent = Source(loop), Extent(loop.run(loop.store.stat("data")), 0, 5)
        (tmp_path / "data").write_bytes(b"the second")
        with pytest.raises(LayerfeedError, match="changed"):
            fetch(Reader(source), [extent])
    with pytest.raises(LayerfeedError, match="closed"):
        source.read_now(extent, memoryview(bytearray(5)))


@pytest.mark.parametrize(
    ("kind", "budget", "is_read_here"),
    [("llama", "min", True), ("mixtral", "min", True), ("llama", "500kB", False)],
)
def test_a_model_reads_itself_only_what_it_cannot_read_ahead(
    stream, ram_path, reading_threads, kind, budget, is_read_here
):
    model = stream(write_llama(ram_path, kind=kind), host_memory=budget)
    reading_threads.clear()
    assert_right(model, ram_path)
    here = reading_threads.count(threading.current_thread())
    assert (here > len(reading_threads) / 2) == is_read_here


def test_closing_leaves_a_file_to_the_read_that_is_going_on(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(b"first")
    files, fill, buffer = [], DirectFile.fill, memoryview(bytearray(5))

    def close_and_fill(file, *arguments):
        files.append(file)
        loop.close()
        fill(file, *arguments)

    monkeypatch.setattr(DirectFile, "fill", close_and_fill)
    with opened(tmp_path) as loop:
        Source(loop).read_now(Extent(loop.run(loop.store.stat("data")), 0, 5), buffer)
    assert (buffer, files[0].raw.closed) == (b"first", True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_share_the_callers_bounce_buffer(tmp_path):
    (tmp_path / "data").write_bytes(b"first")
    with opened(tmp_path) as loop:
        fetch(Reader(Source(loop)), [Extent(loop.run(loop.store.stat("data")), 0, 5)])
    bounce = direct_io._per_thread.bounce
    bounce[0] = 1
    if (child := os.fork()) == 0:
        bounce[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert bounce[0] == 1

"""How concurrent requests take turns, on a real pipeline without a model."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerfeed import LayerfeedError
from layerfeed.checkpoint.source import Source
from layerfeed.pipeline import budget
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Unit
from layerfeed.storage.extents import Extent
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop

SIZE = 4096


@pytest.fixture
def pipeline(tmp_path):
    """Four units, each filled with its number, and room for one. Nothing is read ahead."""
    (tmp_path / "data").write_bytes(b"".join(bytes([number]) * SIZE for number in range(4)))
    loop = StoreLoop(Location(tmp_path))
    file = loop.run(loop.store.stat("data"))
    units = [Unit(str(number), [Extent(file, number * SIZE, SIZE)]) for number in range(4)]
    allocation = budget.least(units, on_device=False)
    pipeline = Pipeline(Source(loop), units, allocation, None, read_ahead=False)
    yield pipeline
    pipeline.close()


def start(pool, pipeline, work):
    """Run `work` in a pass on another thread, and return once that waits for its turn."""
    thread = []

    def request():
        thread.append(threading.get_ident())
        with pipeline.lifecycle.turn(), pipeline.lifecycle.one_pass("model", whole=True):
            return work()

    future = pool.submit(request)
    while not (future.done() or (thread and pipeline.scheduler.knows(thread[0]))):
        time.sleep(0.001)
    return future


def together(pipeline, *works):
    with ThreadPoolExecutor(len(works)) as pool, pipeline.lifecycle.turn():
        return [start(pool, pipeline, work) for work in works]


def reading(pipeline, log, name, numbers=range(4)):
    def work():
        for number in numbers:
            loaded = pipeline.lender.lend(pipeline.units[number])
            log.append(f"{name}{int(loaded.memory[0])}")

    return work


def test_all_requests_use_a_unit_before_the_next_is_read(pipeline):
    log = []
    together(pipeline, reading(pipeline, log, "a"), reading(pipeline, log, "b", [0, 2, 3]))
    assert sorted(log) == ["a0", "a1", "a2", "a3", "b0", "b2", "b3"]
    assert [entry[1] for entry in log] == list("0012233")
    stats = pipeline.metrics.stats()
    assert (stats.passes, stats.bytes_read) == (1, 4 * SIZE)


def test_a_request_that_comes_late_waits_for_the_next_pass(pipeline):
    log = []
    with ThreadPoolExecutor(1) as pool, pipeline.lifecycle.turn():
        with pipeline.lifecycle.one_pass("model", whole=True):
            reading(pipeline, log, "a", [0, 1])()
            late = start(pool, pipeline, reading(pipeline, log, "b"))
            reading(pipeline, log, "a", [2, 3])()
        assert not late.done()
    assert log == ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"]
    assert pipeline.metrics.passes == 2


def test_one_request_serves_all_at_a_rendezvous(pipeline):
    served = []

    def serve(questions):
        served.append(sorted(questions))
        return [-question for question in questions]

    def asking(question):
        return lambda: pipeline.scheduler.rendezvous(served, question, serve)

    futures = together(pipeline, *map(asking, (1, 2, 3)))
    assert [future.result() for future in futures] == [-1, -2, -3]
    assert served == [[1, 2, 3]]


def test_a_request_that_is_cancelled_ends_alone(pipeline):
    log = []

    def cancelled():
        reading(pipeline, log, "a", [0])()
        pipeline.scheduler.running().cancelled.set()
        reading(pipeline, log, "a", [1, 2, 3])()

    ended, other = together(pipeline, cancelled, reading(pipeline, log, "b"))
    with pytest.raises(LayerfeedError, match="cancelled"):
        ended.result()
    other.result()
    assert [entry for entry in log if entry[0] == "b"] == ["b0", "b1", "b2", "b3"]
    assert "a3" not in log

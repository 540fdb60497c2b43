"""What is in memory for good, on a real pipeline without a model."""

import pytest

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
    """Six units that all fit, each filled with its number. The odd ones are cast to float32."""
    (tmp_path / "data").write_bytes(b"".join(bytes([number]) * SIZE for number in range(6)))
    loop = StoreLoop(Location(tmp_path))
    file = loop.run(loop.store.stat("data"))
    units = [
        Unit(str(n), [Extent(file, n * SIZE, SIZE)], converted_size=n % 2 * 4 * SIZE)
        for n in range(6)
    ]
    allocation = budget.keep_all(units, budget.Budget(1 << 20))
    pipeline = Pipeline(
        Source(loop), units, allocation, None, convert=lambda unit, got: {unit: got.memory.float()}
    )
    yield pipeline
    pipeline.close()


def test_the_pipeline_loads_and_converts_what_is_due_by_itself(pipeline):
    units, residency = pipeline.units, pipeline.residency
    assert all(map(residency.keeps, units))
    assert residency.bytes_to_convert() == 3 * 4 * SIZE
    with pipeline.lifecycle.turn(), pipeline.lifecycle.one_pass("model", whole=True):
        pipeline.lender.lend(units[4])
        assert [unit in residency for unit in units] == [True] * 5 + [False]
        assert residency.bytes_to_convert() == 4 * SIZE
        pipeline.lender.make_resident(units[5])
        pipeline.lender.make_resident(units[1])
    for number in (0, 2, 4):
        assert residency.bytes_of(units[number]).memory.unique().tolist() == [number]
    for number in (1, 3, 5):
        assert residency.bytes_of(units[number]) is None
        assert residency.tensor_of(units[number]).unique().tolist() == [number]
    assert pipeline.metrics.stats().bytes_read == 6 * SIZE


def test_closing_lets_go_of_all_of_it(pipeline):
    with pipeline.lifecycle.turn():
        pipeline.lender.make_resident(unit := pipeline.units[1])
    assert pipeline.residency.tensor_of(unit) is not None
    pipeline.close()
    assert pipeline.residency.is_empty
    assert pipeline.residency.tensor_of(unit) is None

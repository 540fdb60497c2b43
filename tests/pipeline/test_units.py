"""Which of a unit's extents are read together."""

import pytest

from layerfeed.pipeline.units import Unit
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import FileInfo


@pytest.mark.parametrize(
    ("size", "gap", "reads"),
    [(64, 0, 1), (64, 1, 2), (2 << 20, 170, 1), (2 << 20, 4096, 2), (4, 4, 1), (4, 12, 2)],
)
def test_only_a_tiny_gap_is_read_along(size, gap, reads):
    file = FileInfo("model.safetensors", 1 << 30, "1")
    first, second = Extent(file, 8, size), Extent(file, 8 + size + gap, size)
    unit = Unit("block", [first, second])
    assert len(unit.reads) == reads
    starts = unit.host_layout.starts
    assert reads == 2 or starts[second] - starts[first] == size + gap

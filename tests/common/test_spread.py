"""Which part of a cyclic scan is kept."""

from layerfeed.common.spread import spread


def test_kept_units_are_evenly_spaced():
    assert spread(range(12), 40, lambda _: 10) == [1, 4, 7, 10]

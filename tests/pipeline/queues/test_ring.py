"""The ring's bookkeeping, without any memory."""

import random
from itertools import pairwise

from layerfeed.pipeline.queues.ring import Ring
from layerfeed.pipeline.units import Layout, Unit


def ring_of(capacity, alignment=1, **sizes):
    units = {name: Unit(name, []) for name in sizes}
    vacated = []
    ring = Ring(
        capacity,
        lambda unit: Layout(sizes[unit.name], alignment, {}),
        lambda unit, span: vacated.append((unit.name, span)),
    )
    return ring, vacated, *units.values()


def test_units_follow_one_another_and_wrap_round():
    ring, vacated, a, b, c = ring_of(100, a=40, b=40, c=40)
    assert [ring.place(unit) for unit in (a, b, c)] == [True, True, False]
    ring.evict(a)
    assert ring.place(c)
    assert ring.placed == {b: range(40, 80), c: range(40)}
    assert vacated == [("a", range(40))]


def test_forcing_evicts_what_is_wanted_last():
    ring, vacated, a, b, c, d = ring_of(90, a=30, b=30, c=30, d=30)
    assert all(map(ring.place, (a, b, c)))
    ring.force(d, wanted=[c, a, b])
    assert vacated == [("b", range(30, 60))]


def test_an_unwanted_unit_stays_for_two_steps_unless_it_was_used():
    ring, _, used, skipped = ring_of(100, used=10, skipped=10)
    assert all(map(ring.place, (used, skipped)))
    left = []
    for _ in range(3):
        ring.evict_unwanted(wanted=[], used=[used])
        left.append(list(ring.placed))
    assert left == [[skipped], [skipped], []]


def test_resident_units_count_against_the_reach_and_not_the_ring():
    ring, _, a, resident, b, c = ring_of(100, a=50, resident=500, b=50, c=1)
    units, is_resident = [a, resident, a, b, c], {resident}.__contains__
    assert ring.window(units, is_resident, reach=500) == [a, resident, b]
    assert ring.window(units, is_resident, reach=499) == [a]


def test_placed_units_are_aligned_and_never_overlap():
    chance = random.Random(0)
    ring, vacated, *units = ring_of(1000, 16, **{str(n): chance.randint(1, 400) for n in range(20)})
    for unit in chance.choices(units, k=500):
        if unit not in ring.placed:
            ring.force(unit, chance.sample(units, 5))
        spans = sorted(ring.placed.values(), key=lambda span: span.start)
        assert all(span.start % 16 == 0 and span.stop <= 1000 for span in spans)
        assert all(one.stop <= other.start for one, other in pairwise(spans))
    assert len(vacated) > 100

"""Which experts keep a slot."""

import pytest

from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.queues.expert_cache import ExpertCache
from layerfeed.pipeline.units import Unit

A, B, C, D = (Unit(name, []) for name in "abcd")


@pytest.fixture
def pick():
    """Offers picks to a cache of two slots, and returns the slots in use."""
    spans = {}

    def offer(*picked, likely=(), busy=()):
        cache.offer(picked, likely, busy)
        return dict(spans)

    offer.vacated = []
    tier = Tier(slots=2, slot_size=10)
    cache = ExpertCache(tier, spans, lambda *left: offer.vacated.append(left), start=100)
    return offer


def test_a_cycle_longer_than_the_cache_evicts_nothing(pick):
    for unit in [A, B, C, D] * 100:
        cached = pick(unit)
    assert cached == {A: range(100, 110), B: range(110, 120)}
    assert pick.vacated == []


def test_an_expert_needs_a_lead_of_two_over_the_least_used(pick):
    pick(A, B)
    pick(A)
    assert [C in pick(C) for _ in range(3)] == [False, False, True]
    assert pick.vacated == [(B, range(110, 120))]


def test_an_expert_that_is_about_to_be_used_keeps_its_slot(pick):
    pick(A, B)
    for _ in range(10):
        cached = pick(C, likely=[A, B])
    assert cached.keys() == {A, B}


def test_an_expert_in_the_ring_is_not_given_a_second_place(pick):
    assert pick(A, B, busy=[A]).keys() == {B}


def test_old_habits_fade(pick):
    for _ in range(1000):
        pick(A, B)
    for _ in range(64):
        cached = pick(C, D)
    assert cached.keys() == {C, D}

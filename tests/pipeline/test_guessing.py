"""When guessing starts and stops."""

import pytest

from layerfeed.pipeline.guessing import MEASURING, NO_WAITING, OFTEN_WRONG, ON, Guessing, Kind

NEAR, FAR = Kind(1, 0), Kind(2, 0)


def run_pass(guessing, *, right=10, seconds=0.1, reading=0.05):
    """Ten layers, of whose guesses so many are `right`. Returns whether the routers ran."""
    ran = guessing.runs_routers
    for layer in range(10):
        guessing.count_layer(seconds, reading)
        for kind in (NEAR, FAR) if ran else ():
            guessing.judge(kind, is_right=layer < right)
    guessing.end_pass()
    return ran


def test_a_guess_is_trusted_only_once_it_has_been_right():
    guessing = Guessing()
    assert not run_pass(guessing)
    assert (guessing.state, guessing.trusts(NEAR)) == (MEASURING, False)
    assert run_pass(guessing, right=7)
    assert (guessing.state, guessing.trusts(NEAR), guessing.trusts(FAR)) == (ON, True, False)


@pytest.mark.parametrize(
    ("hits", "trials", "trusted"),
    [(40, 100, []), (50, 100, [NEAR]), (85, 100, [NEAR, FAR]), (3, 6, []), (5, 6, [NEAR])],
)
def test_a_far_guess_or_a_short_record_must_be_surer(hits, trials, trusted):
    guessing = Guessing()
    for kind in (NEAR, FAR):
        for trial in range(trials):
            guessing.judge(kind, is_right=trial < hits)
    assert list(filter(guessing.trusts, (NEAR, FAR))) == trusted


def test_it_stops_with_the_waiting_and_starts_with_it_again():
    guessing = Guessing()
    for brief in ({"seconds": 0.001, "reading": 0.001}, {"seconds": 1, "reading": 0.05}):
        run_pass(guessing)
        run_pass(guessing)
        assert guessing.state == ON
        run_pass(guessing, **brief)
        assert (guessing.state, guessing.runs_routers) == (NO_WAITING, False)


def test_poor_guesses_are_tried_ever_more_seldom_until_they_are_good():
    guessing = Guessing()
    tried = [number for number in range(110) if run_pass(guessing, right=2)]
    assert tried == [1, 3, 6, 11, 20, 37, 70, 103]
    assert guessing.state == OFTEN_WRONG
    for _ in range(33):
        run_pass(guessing)
    assert guessing.state == ON


def test_a_long_good_record_fades():
    guessing = Guessing()
    for _ in range(500):
        run_pass(guessing)
    for _ in range(10):
        run_pass(guessing, right=0)
    assert not guessing.trusts(NEAR)

"""The time that remains, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from layerfeed.batch.jobs.flight import Flight
from layerfeed.batch.jobs.meter import Meter
from layerfeed.batch.rows import Progress, Row


def estimates(lines, at_once, limit, length):
    """The estimated and the true time left after each pass. A prefill takes 10 s, a token 1 s."""
    meter = Meter(lines, began=0)
    now = 0
    found = []
    for _ in range(lines // at_once):
        rows = [Row(None, [5] * 1000, limit) for _ in range(at_once)]
        flights = [Flight(SimpleNamespace(rows=[row])) for row in rows]
        for flight in flights:
            meter.note_start(flight)
        for count in range(1, length + 1):
            now += 10 if count == 1 else 1
            for row in rows:
                row.progress = Progress((7,) * count)
            meter.look(flights, now)
            found.append((meter.seconds_left, now))
        for flight in flights:
            meter.note_end(flight)
    assert (meter.done.prompt, meter.done.new) == (lines * 1000, lines * length)
    return [(estimate, now - then) for estimate, then in found]


@pytest.mark.parametrize("lines", [4, 40])
def test_the_estimate_is_right_from_the_second_pass_on_before_any_row_ends(lines):
    first, *others = estimates(lines, at_once=4, limit=50, length=50)
    assert first[0] > 0
    for estimate, truth in others:
        assert estimate == pytest.approx(truth, rel=0.01, abs=0.01)


def test_replies_that_end_long_before_their_limit():
    estimate, truth = estimates(80, at_once=4, limit=10**400, length=20)[200]
    assert estimate == pytest.approx(truth, rel=0.1)

"""Which units are expected next."""

from layerfeed.pipeline.forecast import Forecast
from layerfeed.pipeline.units import Unit

UNITS = {name: Unit(name, []) for name in "abcdef"}


def forecast_after(*passes):
    order = Forecast(list(UNITS.values()))
    for number, names in enumerate(passes):
        if number:
            order.finish_pass()
        for name in names:
            order.advance(UNITS[name])
    return "".join(unit.name for unit in order.upcoming())


def test_the_guess_runs_on_into_the_next_pass():
    assert forecast_after("ab") == "cdef" + "abcdef"


def test_the_next_pass_follows_what_ran():
    assert forecast_after("acbbf", "") == "acbbf" * 2


def test_a_unit_that_is_declared_late_and_used_early_does_not_lose_the_rest():
    assert forecast_after("ea").startswith("bcdf")


def test_a_stack_that_returns_is_read_ahead_again():
    assert forecast_after("abcdef", "def", "a").startswith("bcdef")

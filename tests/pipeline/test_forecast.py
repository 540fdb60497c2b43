from layerfeed.common.spread import spread
from layerfeed.pipeline.devices.free_memory import container_headroom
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


def test_kept_units_are_evenly_spaced():
    assert spread(range(12), 40, lambda _: 10) == [1, 4, 7, 10]


def test_container_limits(tmp_path):
    files = {
        "membership": "0::/pod/job\n4:memory:/docker/elsewhere\n2:cpu:/\n",
        "pod/job/memory.max": "max\n",
        "pod/memory.max": "1000\n",
        "pod/memory.current": "700\n",
        "pod/memory.stat": "anon 500\ninactive_file 200\n",
        "memory/memory.limit_in_bytes": "900\n",
        "memory/memory.usage_in_bytes": "100\n",
        "memory/memory.stat": "total_inactive_file 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_headroom(tmp_path, tmp_path / "membership")) == [500, 800]

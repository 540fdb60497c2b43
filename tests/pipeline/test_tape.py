"""The units that are noted for a backward pass."""

from layerfeed.pipeline import tape
from layerfeed.pipeline.backward import Tapes
from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.pipeline.units import Unit


def test_a_full_tape_gives_way_to_a_new_one_and_can_still_be_rewound(monkeypatch):
    monkeypatch.setattr(tape, "_MOST_UNITS", 3)
    tapes = Tapes(Scheduler())
    units = [Unit(name, []) for name in "abcd"]
    notes = [tapes.note([unit]) for unit in units]
    assert list(tapes.current.upcoming()) == units[3:]
    with tapes.rewinding(notes[2]):
        assert list(tapes.current.upcoming()) == units[2::-1]

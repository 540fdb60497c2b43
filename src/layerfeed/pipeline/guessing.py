"""Whether guessing the picks of later layers pays, and which guesses are worth a read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.stats import NO_EXPERTS
from layerfeed.pipeline.units import Unit

# How often a kind of guess must be right, by how many layers ahead it looks. A far one can wait
# for a nearer look, so it must be surer.
LEAST_HIT_RATES = {1: 0.45, 2: 0.8}
_FEWEST_TRIALS = 6
_LUCKY_HITS = 1  # Not counted, so that a short record must be better than a long one.
_HALVED_AT = 128  # Trials, so that old ones fade.
# Shorter reads leave too little to hide: running the routers takes time as well.
_LEAST_SECONDS_A_LAYER = 0.002
_LEAST_SHARE_OF_TIME = 0.1
_LONGEST_REST = 32  # Passes.

ON = "on"
MEASURING = "off: still measuring whether it would pay"
NO_WAITING = "off: there is too little waiting to hide"
OFTEN_WRONG = "off: the guesses are too often wrong"
NO_ROUTER = "off: no router was found that can be run early"
NO_ROOM = "off: the memory budget has no room for it"
NO_READING_AHEAD = "off: reading ahead is off"


class Kind(NamedTuple):
    """Guesses that are about equally good: so many layers ahead, and the router's nth choice."""

    distance: int
    rank: int


@dataclass
class _Record:
    trials: float = 0
    hits: float = 0


def obstacle_to_guessing(
    experts: Sequence[Unit], allocation: Allocation, *, read_ahead: bool
) -> str | None:
    """Why a model will never guess, if that is known when it opens."""
    if not allocation.expert_misses(experts):
        return NO_EXPERTS
    if not read_ahead:
        return NO_READING_AHEAD
    if not any(unit.router_size for unit in experts):
        return NO_ROUTER
    return None if allocation.routers else NO_ROOM


class Guessing:
    """Decides after each pass whether the routers run early in the next, and says why in `state`.

    Every guess is judged, whether or not it was read. So a kind of guess costs no bytes until it
    has earned trust, and can earn it again. While none has, the routers rest for ever longer.
    """

    def __init__(self, obstacle: str | None = None) -> None:
        self.state = obstacle or MEASURING
        self.is_possible = obstacle is None
        self.runs_routers = False
        self.has_begun = False
        self._records: defaultdict[Kind, _Record] = defaultdict(_Record)
        self._rest = 0
        self._next_rest = 1
        self._begin_pass()

    def give_up(self, obstacle: str) -> None:
        self.state = obstacle
        self.is_possible = self.runs_routers = False

    def trusts(self, kind: Kind) -> bool:
        record = self._records[kind]
        least_hits = LEAST_HIT_RATES[kind.distance] * record.trials
        return record.trials >= _FEWEST_TRIALS and record.hits - _LUCKY_HITS >= least_hits

    def judge(self, kind: Kind, *, is_right: bool) -> None:
        """Count a guess of an expert that was not in the cache. The others cost nothing anyway."""
        record = self._records[kind]
        if record.trials >= _HALVED_AT:
            record.trials /= 2
            record.hits /= 2
        record.trials += 1
        record.hits += is_right

    def count_layer(self, seconds: float, reading_seconds: float) -> None:
        """Note how long a layer took, and how long the slowest read of one of its picks did."""
        self._layers += 1
        self._seconds += seconds
        self._reading_seconds += reading_seconds

    def end_pass(self) -> None:
        if self.is_possible and self._layers:
            self.state = self._decide()
            self.runs_routers = self.state in (ON, MEASURING)
        self._begin_pass()

    def _decide(self) -> str:
        least = max(_LEAST_SECONDS_A_LAYER * self._layers, _LEAST_SHARE_OF_TIME * self._seconds)
        if self._reading_seconds < least:
            return NO_WAITING
        if self._rest:
            self._rest -= 1
            return OFTEN_WRONG if self._rest else MEASURING
        if any(map(self.trusts, list(self._records))):
            self._next_rest = 1
            return ON
        if all(record.trials < _FEWEST_TRIALS for record in self._records.values()):
            return MEASURING
        self._rest = self._next_rest
        self._next_rest = min(2 * self._rest, _LONGEST_REST)
        self._records.clear()  # The next trial is judged by itself.
        return OFTEN_WRONG

    def _begin_pass(self) -> None:
        self._layers = 0
        self._seconds = 0.0
        self._reading_seconds = 0.0

"""The bytes that a pass moves. In a mixture, more tokens pick more experts."""

import math
from collections.abc import Sequence
from enum import Enum
from itertools import product
from typing import NamedTuple, Self

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.traffic import PassTraffic
from layerfeed.pipeline.units import Unit, split_experts, used_share

_MEMORY = 0.95
_WEIGHT_OF_USUAL = 0.01  # It settles what the passes so far leave open, and little else.


class Link(Enum):
    """What weights cross in a pass, with its usual bytes a second."""

    NETWORK = 3e8
    DISK = 4e9
    DEVICE = 12e9


class Overlap(NamedTuple):
    """A pass of n tokens reads as much as `scale * n ** exponent` that pick experts at random.

    The scale is below 1 where memory holds the favourite experts, and the exponent where the
    tokens of a tree pick alike.
    """

    scale: float
    exponent: float

    def random_tokens(self, tokens: int) -> float:
        return self.scale * math.pow(tokens, self.exponent)


USUAL_OVERLAP = Overlap(1, 0.6)  # As measured on granite-3.1-1b-a400m.
_OVERLAPS = [
    Overlap(2 ** (quarters / 4), twentieths / 20)
    for quarters, twentieths in product(range(-16, 5), range(2, 21))
]


class PassBytes:
    """Predicts the bytes that cross a pass's slowest link, and learns from those that did.

    Every pass moves the `dense` bytes. It moves all those of `experts` if its tokens pick them
    all, and one token picks `picked_share` of them.
    """

    def __init__(self, link: Link, dense: float, experts: float = 0, picked_share: float = 0):
        self.link = link
        self._dense = dense
        self._experts = experts
        self._picked_share = picked_share
        self._overlap = USUAL_OVERLAP
        self._errors = dict.fromkeys(_OVERLAPS, 0.0)

    @classmethod
    def of(cls, traffic: PassTraffic, units: Sequence[Unit], allocation: Allocation) -> Self:
        """For the link that takes longest over one token, at the usual speeds."""
        sure, routed, missed, picked = traffic
        dense, experts = split_experts(units)
        copied = allocation.transferred_bytes([], experts) / picked if picked else 0
        links = [
            cls(Link.DISK, sure.total, missed * routed.total, picked),
            cls(Link.NETWORK, sure.network_bytes, missed * routed.network_bytes, picked),
            cls(Link.DEVICE, allocation.transferred_bytes(dense, []), copied, picked),
        ]
        return max(links, key=lambda each: each.usual_seconds)

    @property
    def usual_seconds(self) -> float:
        """The time that the link takes for a pass over one token."""
        return self.predict(1) / self.link.value

    def predict(self, tokens: int) -> float:
        return self._with(self._overlap, tokens)

    def growth(self, tokens: int, compared_to: int = 1) -> float:
        """The bytes of a pass over so many tokens, for each byte of one over `compared_to`."""
        return self.predict(tokens) / self.predict(compared_to) if self._experts else 1

    def learn(self, tokens: int, moved: float) -> None:
        """Take the overlap that best explains this pass and the recent ones."""
        if not self._experts:
            return
        least = self._experts * self._picked_share / 10  # A pass may find all its picks in memory.
        for overlap, errors in self._errors.items():
            error = math.log((self._with(overlap, tokens) + least) / (moved + least))
            self._errors[overlap] = _MEMORY * errors + error**2
        self._overlap = min(_OVERLAPS, key=lambda each: self._errors[each] + _unusualness(each))

    def _with(self, overlap: Overlap, tokens: int) -> float:
        share = used_share(self._picked_share, overlap.random_tokens(tokens))
        return self._dense + share * self._experts


def _unusualness(overlap: Overlap) -> float:
    scale = math.log(overlap.scale / USUAL_OVERLAP.scale)
    exponent = 3 * (overlap.exponent - USUAL_OVERLAP.exponent)  # Its effect on twenty tokens.
    return _WEIGHT_OF_USUAL * (scale**2 + exponent**2)

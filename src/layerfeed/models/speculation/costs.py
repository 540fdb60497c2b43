"""What a pass costs for some number of tokens, and so how many guesses are worth checking."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from layerfeed.models.speculation.pass_bytes import Link, PassBytes

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# The most tokens to risk until a pass has been timed.
_DISK_TOKENS = 8
_NETWORK_TOKENS = 96
_MOST_GROWTH = 4
# Below 1, so that sizes which have not been timed look worth a try.
_COMPUTE_EXPONENT = 0.7
# Computing hides behind reading, except for this share of it.
_EXPOSED = 0.1
_TOKENS_PER_DOUBLING = 0.85


class Timing(NamedTuple):
    """The seconds of a pass over so many tokens. Its computing and its reading overlap.

    `moved` has the bytes that crossed its slowest link, if they were counted.
    """

    tokens: int
    seconds: float
    computing: float
    reading: float
    moved: int | None = None

    def scaled(self, computing: float, growth: float) -> float:
        """The seconds of a pass that computes for so long, and reads `growth` times as much."""
        stalled = max(0, self.seconds - self.computing)
        seconds = self.seconds + stalled * (growth - 1)
        reading = min(self.reading, self.seconds) * growth
        change = computing - self.computing
        if change > 0:
            return max(seconds + _EXPOSED * change, computing, reading)
        return max(seconds + change, reading + _EXPOSED * change)


class CostModel:
    """Predicts the time of a pass from the passes so far.

    `most_tokens` limits the next pass. It grows as larger passes are timed.
    """

    def __init__(
        self, guessed_seconds: float, most_tokens: int, pass_bytes: PassBytes | None = None
    ) -> None:
        self.pass_bytes = pass_bytes or PassBytes(Link.DISK, 0)
        self.most_tokens = most_tokens
        self._guessed_seconds = guessed_seconds
        self._timings: dict[int, Timing] = {}

    @classmethod
    def guess(cls, pass_bytes: PassBytes) -> "CostModel":
        """Start from a usual disk or network, and the bytes that each pass moves."""
        most_tokens = _NETWORK_TOKENS if pass_bytes.link is Link.NETWORK else _DISK_TOKENS
        return cls(pass_bytes.usual_seconds, most_tokens, pass_bytes)

    def record(self, timing: Timing) -> None:
        """Average a pass with the earlier ones of about its size."""
        if timing.moved is not None:
            self.pass_bytes.learn(timing.tokens, timing.moved)
        half_octave = round(2 * math.log2(timing.tokens))
        old = self._timings.get(half_octave, timing)
        self._timings[half_octave] = Timing(
            timing.tokens,
            (old.seconds + timing.seconds) / 2,
            (old.computing + timing.computing) / 2,
            (old.reading + timing.reading) / 2,
        )
        tried = min(timing.tokens, self.most_tokens)  # A long prompt earns no larger tree.
        self.most_tokens = max(self.most_tokens, _MOST_GROWTH * tried)

    def seconds(self, tokens: int) -> float:
        """The expected time of a pass, scaled from the timing that is nearest in size."""
        if not self._timings:
            reading = self._guessed_seconds * self.pass_bytes.growth(tokens)
            return reading * (1 + tokens / 2000) + 1e-6 * tokens
        known = min(self._timings.values(), key=lambda each: abs(math.log(each.tokens / tokens)))
        computing = known.computing * math.pow(tokens / known.tokens, _COMPUTE_EXPONENT)
        return known.scaled(computing, self.pass_bytes.growth(tokens, known.tokens))

    def best_size(
        self, probabilities: Sequence[float], drafting_seconds: float, pending: int
    ) -> tuple[int, float]:
        """How many of a tree's nodes to check, and the tokens a second that this should give.

        The probabilities are in falling order. The pass also takes `pending` tokens of context.
        """
        expected_tokens = list(accumulate(probabilities))
        most = min(len(probabilities), self.most_tokens, SIZES[-1])

        def rate(size: int) -> float:
            return expected_tokens[size - 1] / (drafting_seconds + self.seconds(size + pending))

        sizes = [size for size in SIZES if size < most]
        best = max([*sizes, most], key=rate)
        return best, rate(best)


class Gain(NamedTuple):
    """A pass that checks a tree of this `size`: the tokens that it gives, and its seconds."""

    size: int
    tokens: float
    seconds: float


def usual_gain(plain: Timing, pass_bytes: PassBytes, step: float, per_token: float) -> Gain:
    """The best pass, if the draft is as good as SmolLM2-135M is for 1.7B.

    `plain` is a pass without a draft. The other arguments are seconds: of one step of the draft,
    and of computing each further token.
    """

    def with_tree(size: int) -> Gain:
        if size == 1:
            return Gain(1, 1, plain.seconds)
        tokens = 1 + _TOKENS_PER_DOUBLING * math.log2(size)
        drafting = step * (tokens + size / 16)
        computing = plain.computing + per_token * (size - 1)
        return Gain(size, tokens, drafting + plain.scaled(computing, pass_bytes.growth(size)))

    return max(map(with_tree, SIZES), key=lambda gain: gain.tokens / gain.seconds)

"""What a pass costs for some number of tokens, and so how many guesses are worth checking."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Until a pass has been timed: bytes a second, and the most tokens to risk.
_DISK_SPEED, _DISK_TOKENS = 4e9, 8
_NETWORK_SPEED, _NETWORK_TOKENS = 3e8, 96
_PCIE_SPEED = 12e9
_MOST_GROWTH = 4
# Below 1, so that sizes which have not been timed look worth a try.
_COMPUTE_EXPONENT = 0.7
# Computing hides behind reading, except for this share of it.
_EXPOSED = 0.1
_TOKENS_PER_DOUBLING = 0.85


class Timing(NamedTuple):
    """The seconds of a pass over so many tokens. Its computing and its reading overlap."""

    tokens: int
    seconds: float
    computing: float
    reading: float


class CostModel:
    """Predicts the time of a pass from the passes so far.

    `most_tokens` limits the next pass. It grows as larger passes are timed.
    """

    def __init__(self, guessed_seconds: float, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self._guessed_seconds = guessed_seconds
        self._timings: dict[int, Timing] = {}

    @classmethod
    def guess(cls, read_bytes: int, transferred_bytes: int, *, is_remote: bool) -> "CostModel":
        """Start from a usual disk or network, and the bytes that each pass moves."""
        speed = _NETWORK_SPEED if is_remote else _DISK_SPEED
        seconds = max(read_bytes / speed, transferred_bytes / _PCIE_SPEED)
        return cls(seconds, _NETWORK_TOKENS if is_remote else _DISK_TOKENS)

    def record(self, timing: Timing) -> None:
        """Average a pass with the earlier ones of about its size."""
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
            return self._guessed_seconds * (1 + tokens / 2000) + 1e-6 * tokens
        known = min(self._timings.values(), key=lambda each: abs(math.log(each.tokens / tokens)))
        computing = known.computing * math.pow(tokens / known.tokens, _COMPUTE_EXPONENT)
        change = computing - known.computing
        if change > 0:
            return max(known.seconds + _EXPOSED * change, computing)
        reading = min(known.reading, known.seconds)
        return max(known.seconds + change, reading + _EXPOSED * change)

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


def usual_gain(
    plain: float, computing: float, step: float, per_token: float
) -> tuple[float, float]:
    """The tokens and seconds of a pass, if the draft is as good as SmolLM2-135M is for 1.7B.

    The arguments are seconds: of a pass without a draft, of its computing, of one step of the
    draft, and of computing each further token.
    """

    def with_tree(size: int) -> tuple[float, float]:
        if size == 1:
            return 1, plain
        tokens = 1 + _TOKENS_PER_DOUBLING * math.log2(size)
        drafting = step * (tokens + size / 16)
        more = per_token * (size - 1)
        return tokens, drafting + max(plain + _EXPOSED * more, computing + more)

    return max(map(with_tree, SIZES), key=lambda cost: cost[0] / cost[1])

"""transformers' assisted decoding, with the length of each chain chosen from measured costs."""

import contextlib
import time

from layerfeed.models.compat import Candidates
from layerfeed.models.speculation.backoff import DraftBackoff
from layerfeed.models.speculation.timer import PassTimer

LONGEST = 24
_MEMORY = 0.95


class Chain:
    """Sets the length of each chain, from how often guesses have been accepted so far."""

    def __init__(self, timer: PassTimer, backoff: DraftBackoff) -> None:
        self._timer = timer
        self._backoff = backoff
        self._accepted = 3.0
        self._checked = 4.0

    def steer(self, candidates: Candidates) -> None:
        """Choose the length of every chain that these candidates will form, and time them."""
        candidates.set_length(LONGEST)  # Caches keep this many past states.
        timing = contextlib.ExitStack()
        began = 0.0
        offered = 0

        def before_guessing() -> None:
            nonlocal began
            candidates.set_length(self._best_length())
            began = time.perf_counter()

        def after_guessing(count: int) -> None:
            nonlocal offered
            offered = count
            if offered:
                self._backoff.time_step((time.perf_counter() - began) / offered)
            timing.enter_context(self._timer.timing(offered + 1))

        def after_checking(accepted: int) -> None:
            timing.close()
            # The small terms bring a draft that has been given up back for another try.
            self._accepted = _MEMORY * self._accepted + accepted + 0.01
            self._checked = _MEMORY * self._checked + min(accepted + 1, offered) + 0.02

        candidates.watch(before_guessing, after_guessing, after_checking)

    def _best_length(self) -> int:
        costs = self._timer.costs
        probability = self._accepted / self._checked

        def rate(length: int) -> float:
            tokens = sum(probability**step for step in range(length + 1))
            return tokens / (length * self._backoff.step_seconds + costs.seconds(length + 1))

        best = max(range(min(LONGEST + 1, costs.most_tokens)), key=rate)
        if not best and self._backoff.on_cooldown:
            self._backoff.on_cooldown()
        return best

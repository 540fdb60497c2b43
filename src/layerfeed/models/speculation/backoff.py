"""What drafting costs, and the pauses of a draft that does not pay."""

from collections.abc import Callable

_TRIAL_PASSES = 4
_LEAST_GAIN = 1.03
_FIRST_COOLDOWN = 8
_LONGEST_COOLDOWN = 128


class DraftBackoff:
    """Stops drafting for some passes when that is slower than plain decoding.

    Each cooldown is twice as long as the last. `on_cooldown` is told of it. Without that there
    are none, which suits a drafter that costs nothing.
    """

    def __init__(self, on_cooldown: Callable[[], None] | None) -> None:
        self.on_cooldown = on_cooldown
        self.step_seconds = 0.0
        self._passes_to_skip = 0
        self._next_cooldown = _FIRST_COOLDOWN
        self._trial: list[tuple[int, float]] = []

    def time_step(self, seconds: float) -> None:
        """Add one step of the draft to the moving average, `step_seconds`."""
        self.step_seconds = 0.7 * (self.step_seconds or seconds) + 0.3 * seconds

    def skips_this_pass(self) -> bool:
        """Whether a cooldown is on. Asking uses up one of its passes."""
        if not self._passes_to_skip:
            return False
        self._passes_to_skip -= 1
        return True

    def judge(self, tokens: int, seconds: float, plain_seconds: float) -> None:
        """Note what a drafted pass gave, and start a cooldown if the latest have gained nothing."""
        self._trial.append((tokens, seconds))
        if self.on_cooldown is None or len(self._trial) < _TRIAL_PASSES:
            return
        all_tokens, all_seconds = map(sum, zip(*self._trial, strict=True))
        del self._trial[: -2 * _TRIAL_PASSES]
        if all_tokens * plain_seconds < _LEAST_GAIN * all_seconds:
            self._trial = []
            self._passes_to_skip = self._next_cooldown
            self._next_cooldown = min(2 * self._next_cooldown, _LONGEST_COOLDOWN)
            self.on_cooldown()

"""The rows, the learning rate and the seed of each step. They follow from its number alone."""

import math

import numpy as np

from layerfeed.training.options import Hyperparameters

_WARM_UP_SHARE = 0.03


class Schedule:
    """Steps count from 0. The last one of an epoch takes the rows that are left."""

    def __init__(self, rows: int, options: Hyperparameters) -> None:
        self._rows = rows
        self._options = options
        self.steps_per_epoch = math.ceil(rows / options.rows_per_step)
        self.steps = self.steps_per_epoch * options.epochs
        self._shuffled: tuple[int, np.ndarray] | None = None

    def rows_of(self, step: int) -> list[int]:
        epoch, within = divmod(step, self.steps_per_epoch)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, self._generator(0, epoch).permutation(self._rows)
        start = within * self._options.rows_per_step
        rows: list[int] = self._shuffled[1][start : start + self._options.rows_per_step].tolist()
        return rows

    def learning_rate_of(self, step: int) -> float:
        """It rises in a line and falls in one. No step has a rate of 0, which would waste it."""
        warm_up = math.ceil(self.steps * _WARM_UP_SHARE)
        rising = (step + 1) / warm_up
        falling = (self.steps - step) / (self.steps - warm_up + 1)
        return self._options.learning_rate * min(rising, falling)

    def seed_of(self, step: int) -> int:
        return int(self._generator(1, step).randint(2**31 - 1))

    def _generator(self, purpose: int, number: int) -> np.random.RandomState:
        """NumPy's legacy generator, whose numbers are the same in every release."""
        return np.random.RandomState([self._options.seed, purpose, number])

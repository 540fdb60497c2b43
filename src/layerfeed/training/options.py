"""The options that decide what a job learns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

from layerfeed.common.errors import OptionError

_DEFAULT_RANK = 16
_MOST_SEED = 2**32 - 1
_MOST_RANK = 2**14  # As wide as the largest models, so a higher one adds nothing.
_MOST_FACTOR = 1e30  # AdamW multiplies the learning rate, and the product must fit in float32.


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """They are saved with a job, which resumes only with the same ones.

    `rank` and `alpha` are None for a job that goes on from an adapter, which has its own.
    """

    rank: int | None
    alpha: float | None
    target_modules: list[str] | None
    dropout: float
    learning_rate: float
    epochs: int
    rows_per_step: int
    seed: int

    @classmethod
    def checked(
        cls,
        *,
        rank: object,
        alpha: object,
        target_modules: object,
        dropout: object,
        learning_rate: object,
        epochs: object,
        rows_per_step: object,
        seed: object,
    ) -> Self:
        """Make them from a caller's values. `for_new_adapter` fills in the defaults."""
        return cls(
            rank=None if rank is None else _rank(rank),
            alpha=None if alpha is None else _factor("alpha", alpha),
            target_modules=_names(target_modules),
            dropout=_share("dropout", dropout),
            learning_rate=_factor("learning_rate", learning_rate),
            epochs=whole_number("epochs", epochs),
            rows_per_step=whole_number("rows_per_step", rows_per_step),
            seed=_seed(seed),
        )

    def for_new_adapter(self) -> Self:
        rank = self.rank or _DEFAULT_RANK
        return replace(self, rank=rank, alpha=self.alpha or 2.0 * rank)

    def check_for_given_adapter(self) -> None:
        for name in ("rank", "alpha", "target_modules"):
            if getattr(self, name) is not None:
                raise OptionError(f"An adapter that is trained further keeps its {name}. Drop it.")


def whole_number(name: str, value: Any) -> int:
    if not _is(value, Integral) or value < 1:
        raise OptionError(f"{name}={value!r} must be a whole number above 0.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    if not (_is(value, Real) and value >= 0):
        raise OptionError(f"{name}={value!r} must be a number of seconds, 0 or more.")
    return float(value)


def _rank(value: Any) -> int:
    if whole_number("rank", value) > _MOST_RANK:
        raise OptionError(f"rank={value!r} must be at most {_MOST_RANK}. 8 to 256 is usual.")
    return int(value)


def _factor(name: str, value: Any) -> float:
    if not (_is(value, Real) and 0 < value <= _MOST_FACTOR):
        raise OptionError(f"{name}={value!r} must be a number above 0, and at most {_MOST_FACTOR}.")
    return float(value)


def _share(name: str, value: Any) -> float:
    if not (_is(value, Real) and 0 <= value < 1):
        raise OptionError(f"{name}={value!r} must be at least 0, and below 1.")
    return float(value)


def _seed(value: Any) -> int:
    if not (_is(value, Integral) and 0 <= value <= _MOST_SEED):
        raise OptionError(f"seed={value!r} must be a whole number from 0 to {_MOST_SEED}.")
    return int(value)


def _names(value: Any) -> list[str] | None:
    if value is None:
        return None
    names = [value] if isinstance(value, str) else value
    is_list = isinstance(names, Sequence | set | frozenset) and len(names) > 0
    if not (is_list and all(isinstance(name, str) for name in names)):
        raise OptionError(f'target_modules={value!r} must be a list of names, such as ["q_proj"].')
    return None if set(names) == {"all-linear"} else sorted(set(names))  # PEFT's name for all.


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)

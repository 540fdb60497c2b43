"""A row of training data, as tokens."""

from typing import NamedTuple

from torch import Tensor


class Example(NamedTuple):
    """Two vectors of one length, on the CPU.

    The loss covers the prediction of each of the `ids` that `is_target`. The first one never is,
    and at least one other is.
    """

    ids: Tensor
    is_target: Tensor

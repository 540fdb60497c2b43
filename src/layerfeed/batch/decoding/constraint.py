"""What the engine needs of a grammar that a reply must follow."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One reply's place in its grammar. Each method raises `OptionError` at a dead end."""

    def advance(self, token_ids: Sequence[int]) -> None:
        """Take these tokens as the next ones of the reply."""

    def forced(self) -> list[int]:
        """The tokens that must come next. At the grammar's end, that is one that ends a reply."""

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, lowest first, that is set if the token may come next.

        Tokens beyond its end may not.
        """


class Grammar(Protocol):
    """The replies that a row may have. Many rows may share one."""

    def start(self) -> Constraint:
        """The state before the first token of a reply."""

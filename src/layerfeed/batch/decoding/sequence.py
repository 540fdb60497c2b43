"""A row as it runs: its tokens so far, and which logits it still needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic

from layerfeed.batch.rows import Result, Row, TokenScore


class Sequence(ABC, Generic[Result]):
    """Scores its tokens from `first_scored` on, if that is given, with `top_k` alternatives.

    The logits at a position tell of the token after it.
    """

    def __init__(self, row: Row, first_scored: int | None, top_k: int) -> None:
        self.row = row
        self.tokens = list(row.ids)
        self.scores: list[TokenScore] = []
        self.top_k = top_k
        self.wants_token = False
        self._first_scored = first_scored

    @abstractmethod
    def result(self) -> Result:
        """What the row's owner gets, once it `is_done`."""

    @property
    def is_scored(self) -> bool:
        return self._first_scored is not None

    @property
    def is_done(self) -> bool:
        return not (self.wants_token or self.unscored)

    @property
    def unscored(self) -> range:
        """The positions whose logits are yet to score the next token."""
        last = len(self.tokens) - 1
        if self._first_scored is None:
            return range(last, last)
        return range(self._first_scored - 1 + len(self.scores), last)

    @property
    def first_with_logits(self) -> int:
        """The first position whose logits are needed."""
        return self.unscored.start

    @property
    def length(self) -> int:
        """How many of its tokens the model must take in."""
        return len(self.tokens) - (not self.wants_token)

    def add_scores(self, scores: Iterable[TokenScore]) -> None:
        """Take the next scores, which may have more alternatives than this row wants."""
        top = slice(self.top_k)
        self.scores += (TokenScore(one, ids[top], others[top]) for one, ids, others in scores)

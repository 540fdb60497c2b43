"""Rows, the micro-batches that they run in, and the work that is done on one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from layerfeed.batch.memory.footprint import Cost, Shape

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class TokenScore(NamedTuple):
    """The log-probability of one token, and the likeliest tokens in its place, best first."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Progress(NamedTuple):
    """The new tokens that a row has so far, and the scores that were asked for.

    The scores are in the order of the tokens, and may lag behind them. With `echo` they begin at
    the prompt's second token.
    """

    token_ids: tuple[int, ...] = ()
    scores: tuple[TokenScore, ...] = ()


@dataclass(eq=False)
class Row:
    """One prompt of a batch. `key` is for its owner to know it by, and `options` for the work.

    The engine replaces `progress` after each pass, so any thread may read it. A row that is given
    some before it starts goes on from there. The engine also counts the `reused_tokens` of its
    prompt, which were in the cache, and the `computed_tokens` that went through the model for it.
    """

    key: Any
    ids: list[int]
    max_new_tokens: int = 0
    options: Any = None
    is_chat: bool = False
    progress: Progress = field(default_factory=Progress)
    reused_tokens: int = 0
    computed_tokens: int = 0

    @property
    def length(self) -> int:
        """The tokens of its prompt and of its reply so far."""
        return len(self.ids) + len(self.progress.token_ids)

    @property
    def tokens_left(self) -> int:
        return self.max_new_tokens - len(self.progress.token_ids)


# A row with its result, or with the exception that it caused.
Finished = tuple[Row, Result | Exception]


@dataclass(eq=False)
class MicroBatch:
    """Rows that go through the model together, as one request to the pipeline's scheduler."""

    rows: list[Row]
    shape: Shape
    cost: Cost
    most_logits: int  # How many a step of scoring may hold.
    share: float = 1.0  # The part of the room that could be used when it started.
    peak: int = 0  # The most bytes that all micro-batches took while it ran.
    has_prefilled: bool = False  # Work that generates sets it at the first new token.
    is_second_try: bool = False
    unfinished: set[Row] = field(default_factory=set)
    error: BaseException | None = None

    def rows_left(self) -> list[Row]:
        """The rows that have no result yet, in their order."""
        return [row for row in self.rows if row in self.unfinished]


class Work(Protocol[Result_co]):
    """What is done with each micro-batch, such as generating or scoring."""

    def __call__(
        self, batch: MicroBatch, finish: Callable[[Row, Result_co | Exception], None]
    ) -> None:
        """Run the rows together, and `finish` each as soon as it is done."""


def shape_of(rows: list[Row]) -> Shape:
    """The shape of a micro-batch of these rows, with each padded to the longest."""
    lengths = {row.length for row in rows}
    new = max(row.tokens_left for row in rows)
    return Shape(len(rows), max(lengths), new, is_padded=len(lengths) > 1)


def shared_length(one: list[int] | np.ndarray, other: list[int] | np.ndarray) -> int:
    """How many numbers at the start of both are the same."""
    length = min(len(one), len(other))
    differs = np.not_equal(one[:length], other[:length])
    return int(differs.argmax()) if differs.any() else length

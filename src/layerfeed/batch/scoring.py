"""The log-probabilities of many texts: `layerfeed.score`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.threaded.scoring import score_micro_batch
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import MicroBatch, Row, shape_of, shared_length
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.tokens.pairs import encode_for_scoring
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.common.errors import OptionError
from layerfeed.models import traits
from layerfeed.models.running.streamed_model import StreamedModel

# Sharing needs a cache, so that a pass holds fewer tokens. It must save this much to be worth it.
_LEAST_SHARED = 0.2


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely the model finds one text, whose tokens are `token_ids`.

    `logprobs` has the natural logarithm of the probability of each token after the first, or of
    each token of a pair's continuation. So they belong to the last of `token_ids`. With `top_k`,
    `top_ids` has the likeliest tokens in each of those places, best first, and `top_logprobs`
    has theirs.
    """

    token_ids: list[int]
    logprobs: list[float]
    top_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None


class _Wanted(NamedTuple):
    """The `options` of a row."""

    first_scored: int = 1
    top_k: int = 0


def score(model: StreamedModel, texts: Iterable[Any], *, top_k: int = 0) -> list[Score]:
    """The log-probability of each token of each text, with shared passes over the weights.

    Args:
        model: From `AutoModel.from_pretrained`.
        texts: Strings, lists of chat messages, lists of token ids, or `(context, continuation)`
            tuples of those. The results are in the same order.
        top_k: How many of the likeliest tokens to give for each place.
    """
    return score_within(model, texts, memory=None, top_k=top_k)


def score_within(
    model: StreamedModel, texts: Iterable[Any], memory: MemoryEstimate | None, top_k: int = 0
) -> list[Score]:
    """Do as `score` does, within the given memory. With None, the memory is measured."""
    check_model(model)
    if model.config.is_encoder_decoder:
        raise OptionError("score is for decoder-only models. Call this one with labels= instead.")
    if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 0:
        raise OptionError(f"top_k is {top_k!r}, and must be a whole number, 0 or more.")
    encoder = PromptEncoder(model, for_scoring=True)
    rows = [
        Row(index, ids, options=_Wanted(first_scored, int(top_k)))
        for index, (ids, first_scored) in enumerate(encode_for_scoring(model, encoder, texts))
    ]
    encoder.warn_past_context(rows)
    memory = memory or MemoryEstimate.of(model)
    return run_in_order(model, Scoring(model, needs_cache=_needs_cache(rows, memory)), rows, memory)


class Scoring:
    """The work of scoring rows. Unless it `needs_cache`, it runs in micro-batches without one."""

    def __init__(self, model: StreamedModel, *, needs_cache: bool = False) -> None:
        self._model = model
        self.obstacle = traits.obstacle_to_own_cache(model) if needs_cache else "it needs no cache"

    def start(self, row: Row) -> Sequence[Score]:
        return _Text(row, *(row.options or _Wanted()))

    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Score], None]) -> None:
        texts = [self.start(row) for row in batch.rows]
        score_micro_batch(self._model, batch, texts)
        for text in texts:
            finish(text.row, text.result())


class _Text(Sequence[Score]):
    def result(self) -> Score:
        scores = self.scores
        return Score(
            token_ids=self.tokens,
            logprobs=[each.logprob for each in scores],
            top_ids=[each.top_ids for each in scores] if self.top_k else None,
            top_logprobs=[each.top_logprobs for each in scores] if self.top_k else None,
        )


def _needs_cache(rows: list[Row], memory: MemoryEstimate) -> bool:
    """Whether some text must go in chunks, or many share their contexts."""
    if not rows:
        return False
    if memory.choose_chunk(shape_of([max(rows, key=lambda row: len(row.ids))])):
        return True
    contexts = sorted(row.ids[: row.options.first_scored - 1] for row in rows)
    shared = sum(shared_length(*pair) for pair in pairwise(contexts))
    return shared > _LEAST_SHARED * sum(len(row.ids) for row in rows)

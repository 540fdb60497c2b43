"""The log-probabilities of many texts: `layerfeed.score`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import MicroBatch, Row
from layerfeed.batch.runner import run_in_order
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import compat
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.logits import deferred_head, log_probabilities
from layerfeed.models.running.streamed_model import StreamedModel


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely the model finds one text.

    `logprobs` has the natural logarithm of the probability of each token after the first.
    """

    token_ids: list[int]
    logprobs: list[float]


def score(model: StreamedModel, texts: Iterable[Any]) -> list[Score]:
    """The log-probability of each token of each text, with shared passes over the weights.

    `texts` are strings, lists of chat messages or lists of token ids. The results are in the same
    order.
    """
    return score_within(model, texts, memory=None)


def score_within(
    model: StreamedModel, texts: Iterable[Any], memory: MemoryEstimate | None
) -> list[Score]:
    """Do as `score` does, within the given memory. With None, the memory is measured."""
    check_model(model)
    if model.config.is_encoder_decoder:
        raise OptionError("score is for decoder-only models. Call this one with labels= instead.")
    encoder = PromptEncoder(model, for_scoring=True)
    encoded = encoder.encode_each(texts, "texts")
    rows = [Row(index, prompt.ids) for index, prompt in enumerate(encoded)]
    encoder.warn_past_context(rows)
    return run_in_order(model, Scoring(model), rows, memory)


class Scoring:
    """The work of scoring a micro-batch, in one pass or in one for each chunk."""

    counts_positions = False

    def __init__(self, model: StreamedModel) -> None:
        self._model = model

    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Score], None]) -> None:
        padded_logprobs = self._logprobs(batch)
        for row, padded in zip(batch.rows, padded_logprobs, strict=True):
            logprobs = padded[: len(row.ids) - 1]
            if logprobs.isnan().any():
                raise NonFiniteError.of(self._model.dtype)
            finish(row, Score(token_ids=row.ids, logprobs=logprobs.tolist()))

    def _logprobs(self, batch: MicroBatch) -> torch.Tensor:
        """For each position of each row, the log-probability of the token that follows."""
        model = self._model
        shape = batch.shape
        # No token attends to what follows it, so padding on the right needs no mask.
        padded = [row.ids + row.ids[:1] * (shape.prompt - len(row.ids)) for row in batch.rows]
        ids = torch.tensor(padded, device=model.device)
        next_ids = ids.roll(-1, dims=1)
        caching: dict[str, Any] = {"use_cache": bool(shape.chunk)}
        if shape.chunk:
            caching[compat.cache_argument()] = DynamicCache(config=model.config)

        parts = []
        for start in range(0, shape.prompt, shape.width):
            columns = slice(start, start + shape.width)
            inputs = {"input_ids": ids[:, columns], **caching}
            parts.append(self._one_pass(inputs, next_ids[:, columns], batch.most_logits))
        return torch.cat(parts, dim=1)

    def _one_pass(
        self, inputs: dict[str, Any], targets: torch.Tensor, most_logits: int
    ) -> torch.Tensor:
        """Run the model, and then its head a tile at a time, in the same pass."""
        runtime = runtime_of(self._model)
        with runtime.turn(), runtime.one_pass(self._model, inputs):
            with deferred_head():
                logits = self._model(**inputs).logits
            logprobs = log_probabilities(logits, targets, most_logits).cpu()
            del logits  # Another request has the turn before this function returns.
        return logprobs

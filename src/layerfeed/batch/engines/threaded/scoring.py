"""Scoring the tokens of a micro-batch, in one pass or in one for each chunk."""

import math
from collections.abc import Sequence as List
from typing import Any

import torch
from torch.nn import functional
from transformers import DynamicCache

from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.decoding.token_scores import score_tokens
from layerfeed.batch.rows import MicroBatch, TokenScore
from layerfeed.common.errors import NonFiniteError
from layerfeed.models import compat
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.logits import deferred_head
from layerfeed.models.running.streamed_model import StreamedModel


def score_micro_batch(
    model: StreamedModel, batch: MicroBatch, sequences: List[Sequence[Any]]
) -> None:
    """Give each sequence all the scores that it lacks."""
    length = max(len(sequence.tokens) for sequence in sequences)
    top_k = max(sequence.top_k for sequence in sequences)
    # No token attends to what follows it, so padding on the right needs no mask.
    padded = [each.tokens + each.tokens[:1] * (length - len(each.tokens)) for each in sequences]
    ids = torch.tensor(padded)
    next_ids = ids.roll(-1, dims=1)
    caching: dict[str, Any] = {"use_cache": bool(batch.shape.chunk)}
    if batch.shape.chunk:
        caching[compat.cache_argument()] = DynamicCache(config=model.config)

    by_row: list[list[TokenScore]] = [[] for _ in sequences]
    chunk = batch.shape.chunk or length
    for start in range(0, length, chunk):
        columns = slice(start, start + chunk)
        inputs = {"input_ids": ids[:, columns].to(model.device), **caching}
        targets = next_ids[:, columns]
        scores = _one_pass(model, inputs, targets, top_k, batch.most_logits)
        for row_scores, more in zip(by_row, scores, strict=True):
            row_scores += more

    wanted = [
        scores[sequence.unscored.start : sequence.unscored.stop]
        for sequence, scores in zip(sequences, by_row, strict=True)
    ]
    if any(math.isnan(score.logprob) for scores in wanted for score in scores):
        raise NonFiniteError.of(model.dtype)
    for sequence, lacking in zip(sequences, wanted, strict=True):
        sequence.add_scores(lacking)


def _one_pass(
    model: StreamedModel,
    inputs: dict[str, Any],
    targets: torch.Tensor,
    top_k: int,
    most_logits: int,
) -> list[list[TokenScore]]:
    """Run the model, and then its head a tile at a time, in the same pass."""
    runtime = runtime_of(model)
    with runtime.turn(), runtime.one_pass(model, inputs):
        with deferred_head():
            logits = model(**inputs).logits
        width = logits.shape[1]
        virtual = width - targets.shape[1]  # Prompt tuning puts tokens of its own first.
        padded = functional.pad(targets, (virtual, 0)).flatten().tolist()
        scores, _ = score_tokens(logits, padded, top_k, most_logits)
        del logits  # Another request has the turn before this function returns.
    return [scores[start + virtual : start + width] for start in range(0, len(scores), width)]

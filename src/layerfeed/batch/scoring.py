"""`layerfeed.score`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from layerfeed.batch.admission import MicroBatch, Row
from layerfeed.batch.prompts import check_model, encode_each
from layerfeed.batch.runner import in_order
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import compat
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.logits import deferred_head, log_probabilities


@dataclass(frozen=True, kw_only=True)
class Score:
    """`logprobs` has the natural logarithm of the probability of each token after the first."""

    token_ids: list[int]
    logprobs: list[float]


def score(model: Any, texts: Iterable[Any]) -> list[Score]:
    """The log-probability of each token of each text, with shared passes over the weights.

    `texts` are strings or lists of token ids. The results are in the same order.
    """
    check_model(model)
    if model.config.is_encoder_decoder:
        raise OptionError("score is for decoder-only models. Call this one with labels= instead.")
    rows = [Row(*item) for item in enumerate(encode_each(model, texts, "texts"))]
    return in_order(model, partial(_score_rows, model), rows)


def _score_rows(model: Any, batch: MicroBatch, finish: Callable[[Row, Any], None]) -> None:
    rows, width, chunk = batch.rows, batch.shape.prompt, batch.shape.chunk
    # No token attends to what follows it, so padding on the right needs no mask.
    padded = [row.ids + row.ids[:1] * (width - len(row.ids)) for row in rows]
    ids = torch.tensor(padded, device=model.device)
    caching: dict[str, Any] = {"use_cache": bool(chunk)}
    if chunk:
        caching[compat.cache_argument()] = DynamicCache(config=model.config)
    runtime = runtime_of(model)
    parts = []
    chunks = (each.split(chunk or width, 1) for each in (ids, ids.roll(-1, 1)))
    for some, targets in zip(*chunks, strict=True):
        inputs = caching | {"input_ids": some}
        with runtime.turn(), runtime.one_pass(model, inputs):
            with deferred_head():
                logits = model(**inputs).logits
            parts.append(log_probabilities(logits, targets, batch.most_logits).cpu())
            del logits
    values = torch.cat(parts, 1)
    for row, logprobs in zip(rows, values, strict=True):
        if (logprobs := logprobs[: len(row.ids) - 1]).isnan().any():
            raise NonFiniteError.of(model.dtype)
        finish(row, Score(token_ids=row.ids, logprobs=logprobs.tolist()))

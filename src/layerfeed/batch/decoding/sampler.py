"""Choosing the next token of many replies at once, on the device that has the logits."""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.batch.decoding.reply import Reply
from layerfeed.batch.decoding.token_scores import score_tokens
from layerfeed.batch.rows import TokenScore
from layerfeed.common.errors import NonFiniteError, OptionError

Choice = tuple[int, TokenScore | None] | Exception
_BLOCK = 256
_LOGITS_ON_CPU = 1 << 21  # More would leave the caches, and take fresh pages each time.
_USUAL_NUCLEUS = 256  # Only a row whose `top_p` reaches further has all its tokens sorted.
_LEAST_TEMPERATURE = 1e-30  # Less would be 0 in float32.
_NO_TOKEN_LEFT = (
    "The grammar, min_new_tokens and the banned tokens together leave no token to choose. "
    "Relax one of them."
)


def choose_tokens(
    logits: Tensor, replies: list[Reply], dtype: torch.dtype, rows_at_once: int
) -> list[Choice]:
    """A token for each reply, with its score if that is wanted, or the error of that reply.

    `dtype` is the one in which the model computes.
    """
    if logits.is_cpu:
        rows_at_once = min(rows_at_once, max(1, _LOGITS_ON_CPU // logits.shape[-1]))
    choices: list[Choice] = []
    for start in range(0, len(replies), rows_at_once):
        rows = slice(start, start + rows_at_once)
        choices += _choose(logits[rows], replies[rows], dtype)
    return choices


def _choose(logits: Tensor, replies: list[Reply], dtype: torch.dtype) -> list[Choice]:
    errors: dict[int, Exception] = {}
    scores = logits.to(torch.float32, copy=True)
    _apply_rules(scores, replies, errors)
    _penalise(scores, replies)
    _apply_grammars(scores, replies, errors)

    best, tokens = scores.max(dim=-1)
    sampled = [number for number, reply in enumerate(replies) if reply.sampling.temperature]
    if sampled:
        shifted = scores[sampled] - best[sampled, None]
        tokens[sampled] = _draw(shifted, [replies[number] for number in sampled])
    token_ids = tokens.clamp(max=logits.shape[-1] - 1).tolist()
    for number, value in enumerate(best.tolist()):
        if not math.isfinite(value):
            is_broken = not logits[number].max().isfinite()
            error = NonFiniteError.of(dtype) if is_broken else OptionError(_NO_TOKEN_LEFT)
            errors.setdefault(number, error)

    found = _scores_of(logits, token_ids, replies)
    return [errors.get(n) or (token, found.get(n)) for n, token in enumerate(token_ids)]


def _apply_rules(scores: Tensor, replies: list[Reply], errors: dict[int, Exception]) -> None:
    for number, reply in enumerate(replies):
        if reply.rules:
            ids = torch.tensor([reply.history + reply.new], device=scores.device)
            try:
                scores[number] = reply.rules(ids, scores[number : number + 1])[0]
            except (IndexError, ValueError) as error:
                errors[number] = OptionError(f"transformers refuses a rule of generation: {error}")


def _penalise(scores: Tensor, replies: list[Reply]) -> None:
    """Apply the repetition penalty, and then the penalties and biases that are added."""
    repeated = _Cells(scores)
    added = _Cells(scores)
    for number, reply in enumerate(replies):
        sampling = reply.sampling
        if reply.repetition_penalty != 1:
            repeated.add(number, reply.seen, np.full(len(reply.seen), reply.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.fromiter(reply.counts.values(), float)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            added.add(number, reply.counts, -penalties)
        if sampling.logit_bias:
            added.add(number, sampling.logit_bias, np.fromiter(sampling.logit_bias.values(), float))
    repeated.change(lambda old, by: torch.where(old < 0, old * by, old / by))
    added.change(torch.add)


class _Cells:
    """A few scores of each row, with a number for each. Those of one score are added up."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._places: list[np.ndarray] = []
        self._numbers: list[np.ndarray] = []

    def add(self, row: int, tokens: Collection[int], numbers: np.ndarray) -> None:
        width = self._scores.shape[1]
        ids = np.fromiter(tokens, np.int64, len(tokens))
        has_logit = ids < width  # A prompt may have tokens that the model never writes.
        self._places.append(row * width + ids[has_logit])
        self._numbers.append(numbers[has_logit])

    def change(self, rule: Callable[[Tensor, Tensor], Tensor]) -> None:
        if not self._places:
            return
        places, inverse = np.unique(np.concatenate(self._places), return_inverse=True)
        sums = np.bincount(inverse, np.concatenate(self._numbers)).astype(np.float32)
        flat = self._scores.view(-1)
        where = torch.from_numpy(places).to(flat.device)
        flat[where] = rule(flat[where], torch.from_numpy(sums).to(flat.device))


def _apply_grammars(scores: Tensor, replies: list[Reply], errors: dict[int, Exception]) -> None:
    if not any(reply.constraint for reply in replies):
        return
    width = scores.shape[1]
    allowed = np.full((len(replies), math.ceil(width / 8)), 0xFF, dtype=np.uint8)
    for number, reply in enumerate(replies):
        try:
            bits = reply.constraint.allowed()[: allowed.shape[1]] if reply.constraint else None
        except OptionError as error:
            errors[number] = error
            continue
        if bits is not None:
            allowed[number, : len(bits)] = bits
            allowed[number, len(bits) :] = 0
    # What each byte adds to its eight scores.
    is_set = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    by_byte = torch.where(is_set.bool(), 0, -math.inf).to(scores.device)
    index = torch.from_numpy(allowed).to(scores.device).int()
    scores += functional.embedding(index, by_byte).flatten(1)[:, :width]


def _draw(shifted: Tensor, replies: list[Reply]) -> Tensor:
    """Draw from rows of scores whose greatest is 0.

    Tokens race, each with the time of an exponential draw over its probability. Unlike a search of
    the cumulative sum, that seldom changes its winner when rounding changes the scores. To need
    few random numbers, blocks of tokens race first, and then the tokens of the winning block.
    """

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, device=shifted.device)[:, None]

    samplings = [reply.sampling for reply in replies]
    temperatures = column([max(each.temperature, _LEAST_TEMPERATURE) for each in samplings])
    weights = shifted.div_(temperatures).exp_().nan_to_num_(0)
    _keep_top_k(weights, [each.top_k for each in samplings])
    _keep_top_p(weights, [each.top_p for each in samplings])
    if any(each.min_p for each in samplings):
        weights *= weights >= column([each.min_p for each in samplings])

    blocks = functional.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    draws = np.stack([_exponentials(reply, _BLOCK + blocks.shape[1]) for reply in replies])
    times = torch.from_numpy(draws).to(weights.device)
    block = (blocks.sum(-1) / times[:, _BLOCK:]).argmax(-1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return torch.add(block * _BLOCK, (within / times[:, :_BLOCK]).argmax(-1))


def _exponentials(reply: Reply, count: int) -> np.ndarray:
    """They follow from the seed and the token's number, so a resumed reply draws the same."""
    generator = np.random.default_rng([reply.sampling.seed % (1 << 64), len(reply.new)])
    return np.maximum(generator.standard_exponential(count), 1e-20).astype(np.float32)


def _keep_top_k(weights: Tensor, top_k: list[int]) -> None:
    rows = [row for row, k in enumerate(top_k) if 0 < k < weights.shape[1]]
    if rows:
        last = torch.tensor([[top_k[row] - 1] for row in rows], device=weights.device)
        least = weights.new_zeros((len(weights), 1))
        least[rows] = weights[rows].topk(max(top_k[row] for row in rows)).values.gather(1, last)
        weights *= weights >= least


def _keep_top_p(weights: Tensor, top_p: list[float]) -> None:
    """Keep the likeliest tokens until they reach that share, and any that tie with the last."""
    rows = [row for row, p in enumerate(top_p) if p < 1]
    if not rows:
        return
    needed = weights.sum(-1, keepdim=True) * torch.tensor(top_p, device=weights.device)[:, None]
    least = torch.zeros_like(needed)
    for count in (min(_USUAL_NUCLEUS, weights.shape[1]), weights.shape[1]):
        likeliest = weights[rows].topk(count).values
        too_few = (likeliest.cumsum(-1) < needed[rows]).sum(-1, keepdim=True)
        least[rows] = likeliest.gather(1, too_few.clamp(max=count - 1))
        rows = [row for row, n in zip(rows, too_few.flatten().tolist(), strict=True) if n == count]
        if not rows:
            break
    weights *= weights >= least


def _scores_of(logits: Tensor, tokens: list[int], replies: list[Reply]) -> dict[int, TokenScore]:
    """By row, for those that want one. They are the model's own, before any penalty or grammar."""
    rows = [number for number, reply in enumerate(replies) if reply.is_scored]
    if not rows:
        return {}
    top_k = max(replies[row].top_k for row in rows)
    scores, _ = score_tokens(logits[rows], [tokens[row] for row in rows], top_k, logits.numel())
    return dict(zip(rows, scores, strict=True))

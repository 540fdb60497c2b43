"""The log-probabilities of given tokens, and of the likeliest ones, from tiles of logits."""

import torch
from torch import Tensor

from layerfeed.batch.rows import TokenScore
from layerfeed.models.running.logits import logit_tiles


def score_tokens(
    logits: Tensor, targets: list[int], top_k: int, most_at_once: int
) -> tuple[list[TokenScore], Tensor]:
    """A score for each target, by the logits in the same place. `logits` may be a stand-in.

    It also returns the logits beyond the last target whole, since the head is read only once.
    """
    count = len(targets)
    vocabulary = logits.shape[-1]
    device = logits.device
    top_k = min(top_k, vocabulary)
    wanted = torch.tensor(targets, dtype=torch.long, device=device)
    totals = torch.full((count,), -torch.inf, device=device)
    chosen = torch.zeros_like(totals)
    best = torch.full((count, top_k), -torch.inf, device=device)
    best_ids = torch.zeros_like(best, dtype=torch.long)
    others = torch.empty(
        (logits.shape[:-1].numel() - count, vocabulary), dtype=logits.dtype, device=device
    )

    for places, some, tile in logit_tiles(logits, most_at_once):
        scored = slice(min(places.start, count), min(places.start + len(tile), count))
        length = scored.stop - scored.start
        first_other = max(0, places.start - count)
        others[first_other : first_other + len(tile) - length, some] = tile[length:]
        tile = tile[:length].float()
        totals[scored] = torch.logaddexp(totals[scored], tile.logsumexp(-1))
        within = wanted[scored] - some.start
        found = tile.gather(1, within.clamp(0, tile.shape[1] - 1)[:, None])[:, 0]
        chosen[scored] = found.where((within >= 0) & (within < tile.shape[1]), chosen[scored])
        if top_k:
            values, ids = tile.topk(min(top_k, tile.shape[1]))
            best[scored], order = torch.cat([values, best[scored]], dim=1).topk(top_k)
            best_ids[scored] = torch.cat([ids + some.start, best_ids[scored]], dim=1).gather(
                1, order
            )
        del tile  # Or each call would hold one while it waits for the head's next slice.

    columns = ((chosen - totals).tolist(), best_ids.tolist(), (best - totals[:, None]).tolist())
    return list(map(TokenScore, *columns)), others

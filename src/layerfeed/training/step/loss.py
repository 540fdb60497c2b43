"""The cross-entropy of logits that never exist whole, and its gradient, from one read of the head.

The softmax is not known until the last slice of the head has passed. So each token keeps sums that
are relative to its greatest logit so far, and they shrink when a greater one comes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.models.running.logits import HeadSlice, LinearHead, token_ranges
from layerfeed.weights.streamed import Streamed

_TILE_ON_CPU = 1 << 22  # Each tile makes two products, and small ones are slow.


class CrossEntropy:
    """The loss of each of the head's tokens. `most` is how many logits may exist at once."""

    def __init__(self, head: LinearHead, targets: Tensor, most: int, *, gradient: bool) -> None:
        self._head = head
        self._hidden = hidden = head.hidden.detach()
        self._targets = targets
        self._wants_gradient = gradient
        self._peak = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        self._peak.fill_(torch.finfo(torch.float32).min)
        self._target_logit = torch.zeros_like(self._peak)
        # The target is left out of the sums, or a sure token's gradient would be lost to rounding.
        self._others = torch.zeros_like(self._peak)
        if gradient:
            self._of_others = torch.zeros_like(hidden, dtype=torch.float32)
            self._of_target = torch.zeros_like(hidden)
        with torch.no_grad():
            for part in head.slices():
                for tokens in token_ranges(hidden, part.some, most, _TILE_ON_CPU):
                    self._add_tile(part, tokens)
        self._total = self._others + (self._target_logit - self._peak).exp()

    def loss(self) -> Tensor:
        """The sum over the tokens."""
        return (self._total.log() + self._peak - self._target_logit).sum()

    def gradient(self, scale: float) -> Tensor:
        """That of `scale` times the loss, with respect to the head's input. Ask only once."""
        gradient = self._of_others.addcmul_(self._of_target, self._others, value=-1)
        return gradient.mul_(scale / self._total).to(self._hidden.dtype)

    def _add_tile(self, part: HeadSlice, tokens: slice) -> None:
        products = functional.linear(self._hidden[tokens], part.weight, part.bias)
        logits, slopes = self._finish(products, part)
        logits = logits.float()
        wanted = self._targets[tokens, None] - part.some.start
        places = wanted.clamp(0, logits.shape[1] - 1)
        is_here = places == wanted
        self._target_logit[tokens] += logits.gather(1, places).where(is_here, 0)

        peak = torch.maximum(self._peak[tokens], logits.amax(1, keepdim=True))
        shrinking = (self._peak[tokens] - peak).exp()
        self._peak[tokens] = peak
        shares = logits.sub_(peak).exp_()
        shares.scatter_(1, places, shares.gather(1, places).where(~is_here, 0))
        self._others[tokens].mul_(shrinking).add_(shares.sum(1, keepdim=True))
        if not self._wants_gradient:
            return

        target_rows = _rows_of(part.weight, places[:, 0])
        if slopes is not None:
            shares.mul_(slopes)
            target_rows = target_rows * slopes.gather(1, places)
        self._of_target[tokens] += target_rows.where(is_here, 0)
        self._of_others[tokens].mul_(shrinking).add_(shares.to(products.dtype) @ part.weight)

    def _finish(self, products: Tensor, part: HeadSlice) -> tuple[Tensor, Tensor | None]:
        """The logits, and the derivative of each by its product if the model changes them."""
        if not (self._head.has_steps and self._wants_gradient):
            return self._head.finish(products, part.some), None
        with torch.enable_grad():
            leaf = products.detach().requires_grad_()
            logits = self._head.finish(leaf.clone(), part.some)
        (slopes,) = torch.autograd.grad(logits, leaf, torch.ones_like(logits))
        return logits.detach(), slopes


def _rows_of(weight: Tensor, numbers: Tensor) -> Tensor:
    if isinstance(weight, Streamed) and weight.state.pieces[0].blocks:
        # It stays packed only in a product.
        picks = torch.zeros(len(numbers), len(weight), dtype=weight.dtype, device=numbers.device)
        return picks.scatter_(1, numbers[:, None], 1) @ weight
    return weight.index_select(0, numbers)

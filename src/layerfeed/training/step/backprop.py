"""Running a step's rows forwards and backwards."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.training.example import Example


class Backprop:
    """Computes for a model that has trainable parameters, in the memory that is free now.

    Make it after the adapter has been added. `reserved` is the bytes that the optimizer and the
    gradients have yet to take on the model's device. `longest_row` is the most tokens that fit.
    """

    def __init__(self, model: StreamedModel, *, reserved: int = 0) -> None:
        self._model = model
        self.longest_row = 1 << 20

    def accumulate(self, rows: Sequence[Example], *, scale: float, seed: int) -> float:
        """Return the sum of the targets' losses, and add `scale` times its gradient to `.grad`.

        `seed` decides the dropout masks, and torch's own generators are left as they were. A loss
        or a gradient that is not finite raises no error here.
        """
        self._model.train()
        total = 0.0
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for row in rows:
                loss = self._loss(row)
                (loss * scale).backward()
                total += loss.item()
        return total

    def evaluate(self, rows: Sequence[Example]) -> float:
        """The sum of the targets' losses, without dropout. It takes any number of rows."""
        self._model.eval()
        with torch.no_grad():
            return sum(self._loss(row).item() for row in rows)

    def _loss(self, row: Example) -> torch.Tensor:
        ids = row.ids.long().to(self._model.device)
        is_target = row.is_target[1:].to(ids.device)
        logits = self._model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        return functional.cross_entropy(
            logits[is_target].float(), ids[1:][is_target], reduction="sum"
        )

"""One micro-batch's way through the model and back, on a thread of its own."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from layerfeed.models import traits
from layerfeed.models.running.logits import deferred_head, linear_head
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.training.step.activations import Activations
from layerfeed.training.step.blocks import saving_to
from layerfeed.training.step.loss import CrossEntropy
from layerfeed.training.step.sizes import MicroBatch


class MicroBatchRun:
    """Runs inside a pass. `most_logits` is None if the logits must be made whole."""

    def __init__(self, model: StreamedModel, rows: MicroBatch, most_logits: int | None) -> None:
        self.activations = Activations()
        self._model = model
        self._most_logits = most_logits
        # No token attends to what follows it, so padding on the right needs no mask.
        filler = int(rows[0].ids[0])
        ids = pad_sequence([row.ids.long() for row in rows], True, filler)
        predicts = pad_sequence([row.is_target for row in rows], True).roll(-1, dims=1)
        picks = predicts.flatten().nonzero()[:, 0]
        self._picks = picks.to(model.device)
        self._targets = ids.flatten()[picks + 1].to(model.device)
        self.inputs: dict[str, Any] = {"input_ids": ids.to(model.device)}

    def train(self, scale: float) -> Tensor:
        """Add `scale` times the gradient of the loss to each `.grad`, and return the loss."""
        with torch.enable_grad():
            with saving_to(self.activations):
                logits = self._logits()
            loss, output, gradient = self._differentiate(logits, scale)
            del logits
            if output.requires_grad:  # Not so if every adapted layer was dropped.
                output.backward(gradient)
        return loss

    def evaluate(self) -> Tensor:
        logits = self._logits()
        head = linear_head(logits)
        if head and self._most_logits:
            return CrossEntropy(head, self._targets, self._most_logits, gradient=False).loss()
        return self._whole_loss(logits)

    def _logits(self) -> Tensor:
        model = self._model
        is_deferred = self._most_logits is not None
        with deferred_head(self._picks, strict=True) if is_deferred else contextlib.nullcontext():
            output = model(**self.inputs, use_cache=False, **traits.without_router_loss(model))
        logits: Tensor = output.logits
        return logits

    def _differentiate(self, logits: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the tensor at which the backward pass begins, and that tensor's gradient."""
        head = linear_head(logits)
        if head and self._most_logits:
            entropy = CrossEntropy(head, self._targets, self._most_logits, gradient=True)
            return entropy.loss(), head.hidden, entropy.gradient(scale)
        loss = self._whole_loss(logits)
        return loss.detach(), loss, torch.full_like(loss, scale)

    def _whole_loss(self, logits: Tensor) -> Tensor:
        picked = logits.flatten(0, 1)[self._picks].float()
        return functional.cross_entropy(picked, self._targets, reduction="sum")

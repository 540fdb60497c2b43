"""A block that is run again in the backward pass, as gradient checkpointing does."""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerfeed.common.context import set_to
from layerfeed.common.nested import leaves
from layerfeed.models import compat
from layerfeed.models.compat import Method
from layerfeed.models.running.attention import as_attention_is_now
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.tape import Note
from layerfeed.pipeline.units import Unit
from layerfeed.weights.copying import UnlessCopied

Keep = Callable[[Tensor], Callable[[], Tensor]]
_running: contextvars.ContextVar["Recomputed | None"] = contextvars.ContextVar(
    "running", default=None
)


def _keep_a_copy(tensor: Tensor) -> Callable[[], Tensor]:
    return tensor.clone().clone


class Recomputed:
    """Wraps a block for one forward call. Any later call recomputes it.

    It has the block's units read ahead for that. The outputs of its layers of experts are kept, so
    that the experts are read only once more, for their gradients. `keep` puts such a tensor away,
    and returns a function that makes a copy of it.
    """

    def __init__(self, pipeline: Pipeline, function: Method, keep: Keep = _keep_a_copy) -> None:
        self._pipeline = pipeline
        self._function = function
        self._keep = keep
        self._attention = as_attention_is_now()
        self._has_run = False
        self._note: Note | None = None
        self._first_unit: Unit | None = None
        self._kept: list[Callable[[], Tensor] | None] = []
        self._to_recall: Iterator[Callable[[], Tensor] | None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._run_again if self._has_run else self._run_first
        self._has_run = True
        with self._pipeline.lifecycle.turn(), set_to(_running, self):
            try:
                return run(*args, **kwargs)
            except Exception as error:
                # Checkpoints stop early by an exception, for which the turn would stop the reads.
                caught = error
        try:
            raise caught
        finally:
            del caught

    def wait_for_weights(self) -> None:
        """Let a micro-batch wait for the others before it recomputes, when it holds the least."""
        if self._first_unit:
            with self._pipeline.tapes.rewinding(self._note):
                self._pipeline.lender.lend(self._first_unit)

    def remember(self, compute: Callable[[], Tensor | None]) -> Tensor | None:
        """The result of a part of the block. Only the first call computes it, unless it is None."""
        if self._to_recall is not None:
            recall = next(self._to_recall)
            return recall() if recall else compute()
        result = compute()
        self._kept.append(None if result is None else self._keep(result))
        return result

    def _run_first(self, *args: Any, **kwargs: Any) -> Any:
        tapes = self._pipeline.tapes
        with tapes.watching() as lent:
            output = self._function(*args, **kwargs)
        units = list(lent)
        self._first_unit = units[0] if units else None
        if not torch.is_grad_enabled():  # A reentrant checkpoint, whose products noted nothing.
            tapes.note(units[::-1])
            self._note = tapes.note(units)
        elif any(each.requires_grad for each in leaves(output, Tensor)):
            self._note = tapes.note(units)
        return output

    def _run_again(self, *args: Any, **kwargs: Any) -> Any:
        self._to_recall = iter(self._kept)
        with self._pipeline.tapes.rewinding(self._note), self._attention():
            return self._function(*args, **kwargs)


def running_block() -> Recomputed | None:
    """The block that this thread is in, if it is one that is recomputed."""
    return _running.get()


def read_ahead_for_checkpoints(model: torch.nn.Module, pipeline: Pipeline) -> None:
    """Wrap the function with which transformers checkpoints each block, where that is turned on."""
    for module, checkpoint in compat.checkpoint_functions(model):
        if not isinstance(checkpoint, UnlessCopied):
            wrapped = functools.partial(_checkpoint, pipeline, checkpoint)
            compat.set_checkpoint_function(module, UnlessCopied(wrapped, checkpoint))


def _checkpoint(
    pipeline: Pipeline, checkpoint: Method, block: Method, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.is_grad_enabled():
        block = Recomputed(pipeline, block)
    return checkpoint(block, *args, **kwargs)

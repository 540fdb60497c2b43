"""Recomputing each block in the backward pass, so that only its inputs are kept.

`torch.utils.checkpoint` keeps what it has recomputed out of reach. Here a micro-batch may wait for
the others in the middle of a block, and those tensors must then leave the device.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from layerfeed.common.errors import UnsupportedError
from layerfeed.common.nested import map_leaves
from layerfeed.models.compat import Method
from layerfeed.models.running.recompute import Recomputed, running_block
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.training.step.activations import Activations, Saved, put_away
from layerfeed.training.step.randomness import RandomState, leaving_no_trace

_activations: contextvars.ContextVar[Activations] = contextvars.ContextVar("activations")


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The layers that transformers would checkpoint, or else the members of the outermost lists."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    is_marked = any(isinstance(each, GradientCheckpointingLayer) for each in module.modules())
    if isinstance(module, nn.ModuleList) and not is_marked:
        return [each for each in module.children() if not isinstance(each, nn.Embedding)]
    return [block for child in module.children() for block in find_blocks(child)]


@contextlib.contextmanager
def recomputing(
    blocks: list[nn.Module], pipeline: Pipeline, device: torch.device
) -> Iterator[None]:
    """Have these blocks recomputed, for threads that are inside `saving_to`."""
    own_forwards = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in own_forwards:
            vars(block)["forward"] = partial(_run_block, pipeline, device, block.forward)
        yield
    finally:
        for block, forward in own_forwards.items():
            vars(block).pop("forward", None)
            if forward:
                vars(block)["forward"] = forward


@contextlib.contextmanager
def saving_to(activations: Activations) -> Iterator[None]:
    """Around the forward pass of a micro-batch."""
    before = _activations.set(activations)
    try:
        with saved_tensors_hooks(activations.save, Saved.get):
            yield
    finally:
        _activations.reset(before)


def _run_block(
    pipeline: Pipeline, device: torch.device, forward: Method, /, *args: Any, **kwargs: Any
) -> Any:
    activations = _activations.get(None)
    if activations is None or running_block():
        return forward(*args, **kwargs)
    # XLM has a cache whatever it is told, to which the second call would add again.
    kwargs = {name: None if isinstance(each, Cache) else each for name, each in kwargs.items()}
    block = Recomputed(pipeline, forward, keep=put_away)
    return _Checkpoint(block, activations, device).run(args, kwargs)


class _Input:
    """A copy of a block's input, which the block may go on to change."""

    def __init__(self, tensor: Tensor) -> None:
        self._fetch = put_away(tensor)
        self._requires_grad = tensor.requires_grad

    def get(self) -> Tensor:
        if not self._requires_grad:
            return self._fetch()
        # A sum with a tracked zero, since a leaf could not be changed in place.
        tensor = self._fetch()
        return tensor.add_(tensor.new_zeros((), requires_grad=True))


class _Checkpoint:
    """One call of a block. The graph holds it, until the block has been differentiated."""

    def __init__(self, block: Recomputed, activations: Activations, device: torch.device) -> None:
        self._block: Recomputed | None = block
        self._activations = activations
        self._device = device
        self._random = RandomState(device)
        self._inputs: Any = None
        self._saved: list[weakref.ref[Saved]] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def keep(tensor: Tensor) -> Tensor | _Input:
            is_own = tensor.requires_grad or any(tensor is first for first in args[:1])
            return _Input(tensor) if is_own else tensor

        assert self._block
        self._inputs = map_leaves((args, kwargs), Tensor, keep)
        with saved_tensors_hooks(self._drop, self._get):
            return self._block(*args, **kwargs)

    def _drop(self, _: Tensor) -> Saved:
        saved = Saved()
        self._saved.append(weakref.ref(saved))
        return saved

    def _get(self, saved: Saved) -> Tensor:
        if self._block:
            self._recompute(self._block)
            self._block = None
        return saved.get()

    def _recompute(self, block: Recomputed) -> None:
        count = 0

        def fill(tensor: Tensor) -> None:
            nonlocal count
            if count < len(self._saved) and (saved := self._saved[count]()):
                self._activations.save(tensor, saved)
            count += 1

        block.wait_for_weights()
        with torch.enable_grad(), leaving_no_trace(self._device):
            args, kwargs = map_leaves(self._inputs, _Input, _Input.get)
            self._inputs = None
            self._random.restore()
            with saved_tensors_hooks(fill, lambda _: torch.empty(0)):
                block(*args, **kwargs)
        if count != len(self._saved):
            raise UnsupportedError(
                "A block of this model did something else when it was run again, so it cannot be "
                "recomputed. Train it with PEFT and transformers' Trainer, on a model from "
                "layerfeed.AutoModel, without gradient checkpointing."
            )

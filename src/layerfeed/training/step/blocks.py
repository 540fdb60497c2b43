"""Finding a model's blocks, and having each recomputed in the backward pass."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from layerfeed.common.context import set_to
from layerfeed.models import compat
from layerfeed.models.autograd.recompute import Recomputed, running_block
from layerfeed.models.compat import Method
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.training.step.activations import Activations, Saved, put_away
from layerfeed.training.step.checkpoints import AsOneNode, WithItsGraph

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
    blocks: list[nn.Module], pipeline: Pipeline, device: torch.device, tidy: Callable[[], None]
) -> Iterator[None]:
    """Have these blocks recomputed, for threads that are inside `saving_to`.

    `tidy` is called each time before a block computes.
    """
    own_forwards = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in own_forwards:
            forward = partial(_after, tidy, block.forward)
            vars(block)["forward"] = partial(_run_block, block, forward, pipeline, device)
        yield
    finally:
        for block, own in own_forwards.items():
            vars(block).pop("forward", None)
            if own:
                vars(block)["forward"] = own


@contextlib.contextmanager
def saving_to(activations: Activations) -> Iterator[None]:
    """Around the forward pass of a micro-batch."""
    with set_to(_activations, activations), saved_tensors_hooks(activations.save, Saved.get):
        yield


def _after(tidy: Callable[[], None], forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    tidy()
    return forward(*args, **kwargs)


def _run_block(
    module: nn.Module,
    forward: Method,
    pipeline: Pipeline,
    device: torch.device,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    activations = _activations.get(None)
    if activations is None or running_block():
        return forward(*args, **kwargs)
    # XLM has a cache whatever it is told, to which the second call would add again.
    kwargs = {name: None if isinstance(each, Cache) else each for name, each in kwargs.items()}
    block = Recomputed(pipeline, forward, keep=put_away)
    kind = AsOneNode if _is_pure(module, (*args, *kwargs.values())) else WithItsGraph
    return kind(block, activations, device).run(args, kwargs)


def _is_pure(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """Whether tensors pass to other blocks through its output alone, and not through a dict."""

    def is_plain(value: object) -> bool:
        if type(value) is tuple:
            return all(map(is_plain, value))
        return isinstance(value, Tensor | int | float | str | None)

    is_known = compat.is_native(type(module))
    return is_known and isinstance(module, GradientCheckpointingLayer) and is_plain(arguments)

"""Keeping torch's data-parallel wrappers from copying streamed weights between GPUs.

transformers' Trainer puts one around its model by itself, and either would read and hold it all.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from layerfeed.common.hooks import warn_once
from layerfeed.models import compat
from layerfeed.models.autograd.trainers import refuse_empty_training
from layerfeed.weights.streamed import Streamed


@functools.cache
def watch_for_wrappers() -> None:
    """Adapt each wrapper that is put around streamed weights from now on, and no other.

    The hook is global, since a module is not told that it is being wrapped.
    """
    register_module_module_registration_hook(_adapt_wrapper)


def _adapt_wrapper(wrapper: Module, _: str, model: Module | None) -> None:
    if model is None or not isinstance(wrapper, DataParallel | DistributedDataParallel):
        return
    tensors = chain(model.named_parameters(), model.named_buffers())
    streamed = {name for name, tensor in tensors if isinstance(tensor, Streamed)}
    if not streamed:
        return
    if isinstance(wrapper, DistributedDataParallel):
        compat.keep_from_broadcast(wrapper, streamed)  # Each process reads them for itself.
    elif not isinstance(wrapper, _OnOneGpu):
        wrapper.__class__ = _on_one_gpu(type(wrapper))  # type: ignore[arg-type]


@functools.cache
def _on_one_gpu(base: Any) -> Any:
    return type(base.__name__, (_OnOneGpu, base), {})


class _OnOneGpu(DataParallel[Module]):
    """Runs each GPU's share of a batch on the first GPU, so that Trainer's sums stay right."""

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
        return super().scatter(inputs, kwargs, [device_ids[0]] * len(device_ids))

    def replicate(self, module: Module, device_ids: Sequence[Any]) -> list[Module]:
        warn_once(
            "A streamed model computes on one GPU, so DataParallel's shares of a batch run there "
            "one after another, and each reads the model. To read less, make one GPU visible "
            "with CUDA_VISIBLE_DEVICES, and raise the batch size."
        )
        return [module] * len(device_ids)

    def parallel_apply(self, replicas: Sequence[Module], inputs: Any, kwargs: Any) -> list[Any]:
        shares = zip(replicas, inputs, kwargs, strict=True)
        return [model(*args, **options) for model, args, options in shares]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.training:
            refuse_empty_training(self)
        super().zero_grad(set_to_none)

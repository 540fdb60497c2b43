"""The autograd modes in which weights are made and used."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from layerfeed.common.errors import LayerfeedError
from layerfeed.weights import compat


class untracked:
    """Make ordinary tensors that have no history, whatever mode the caller is in.

    A weight may outlast the call that made it, and one made in inference mode could then be
    neither changed nor viewed as a parameter. This is entered for every operation on a weight, and
    a class costs less than a generator.
    """

    def __enter__(self) -> None:
        self._ordinary = torch.inference_mode(False)
        self._ordinary.__enter__()
        torch.set_grad_enabled(False)  # Leaving the inference mode restores this too.

    def __exit__(self, *_: object) -> None:
        self._ordinary.__exit__(None, None, None)


def is_tracked(*operands: object) -> bool:
    """Whether autograd would record an operation on these."""
    if not torch.is_grad_enabled():
        return False
    with compat.subclasses_off():
        return any(isinstance(each, Tensor) and each.requires_grad for each in operands)


def as_autocast_is_now(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """A context in which another thread, or a backward step, casts as this thread does now."""
    kind = device.type
    if not torch.amp.is_autocast_available(kind):
        return nullcontext
    dtype, is_enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return lambda: torch.autocast(kind, dtype if is_enabled else None, enabled=is_enabled)


def refuse_tangent(x: Tensor) -> None:
    """Raise for the input of a kernel that is not torch's, which would drop its tangent."""
    if forward_ad.unpack_dual(x).tangent is not None:
        raise LayerfeedError(
            "Forward-mode derivatives do not pass through quantized or 16-bit streamed weights. "
            "Use backward() or torch.autograd.grad."
        )

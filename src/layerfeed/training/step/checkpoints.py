"""One call of a block, of which only the inputs are kept for the backward pass.

`torch.utils.checkpoint` keeps what it has recomputed out of reach. Here a micro-batch may wait for
the others in the middle of a block, and those tensors must then leave the device.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from layerfeed.common.errors import UnsupportedError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.models.autograd.recompute import Recomputed
from layerfeed.training.step.activations import Activations, Saved, put_away
from layerfeed.training.step.randomness import RandomState, leaving_no_trace

Pack = Callable[[Tensor], Any]


class _Input:
    """A copy of a block's input, which the block may go on to change."""

    def __init__(self, tensor: Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self.gradient: Tensor | None = None
        self.fetch = put_away(tensor)

    def get(self) -> Tensor:
        if not self.requires_grad:
            return self.fetch()
        tensor: Tensor = _Restored.apply(_anchor(), self)  # type: ignore[no-untyped-call]
        return tensor


class _Restored(torch.autograd.Function):
    """An input that takes its gradient as a leaf would, but may be changed in place."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, kept: _Input) -> Tensor:
        ctx.kept = kept
        return kept.fetch()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        (ctx.kept.gradient,) = gradients
        return None, None


def _anchor() -> Tensor:
    """As an input, it puts a node in the graph even if no other input requires a gradient."""
    return torch.empty(0, requires_grad=True)


class _Checkpoint:
    def __init__(self, block: Recomputed, activations: Activations, device: torch.device) -> None:
        self._block: Recomputed | None = block
        self._activations = activations
        self._device = device
        self._random = RandomState(device)
        self._inputs: Any = None

    def _run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any], pack: Pack) -> Any:
        def keep(tensor: Tensor) -> Tensor | _Input:
            is_own = tensor.requires_grad or any(tensor is first for first in args[:1])
            return _Input(tensor) if is_own else tensor

        assert self._block
        self._inputs = map_leaves((args, kwargs), Tensor, keep)
        with saved_tensors_hooks(pack, self._unpack):
            return self._block(*args, **kwargs)

    def _run_again(self, pack: Pack) -> Any:
        block, inputs = self._block, self._inputs
        assert block
        self._block = self._inputs = None
        block.wait_for_weights()
        with torch.enable_grad(), leaving_no_trace(self._device):
            args, kwargs = map_leaves(inputs, _Input, _Input.get)
            self._random.restore()
            with saved_tensors_hooks(pack, Saved.get):
                return block(*args, **kwargs)

    def _unpack(self, saved: Saved) -> Tensor:
        return saved.get()


class AsOneNode(_Checkpoint):
    """Drops the block's graph, and differentiates the one that recomputing makes.

    On a CPU, the many small nodes of the graphs would cut the heap into gaps that no tensor fits,
    and the process would grow by the activations of every block.
    """

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = _tracked((args, kwargs))
        output = self._run_first(args, kwargs, lambda _: None)
        values = [each.detach() for each in _tracked(output)]
        if not values:
            return output
        joined = iter(_Node.apply(self.differentiate, values, _anchor(), *inputs))  # type: ignore[no-untyped-call]
        return map_leaves(output, Tensor, lambda each: next(joined) if each.requires_grad else each)

    def differentiate(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """The gradients of the tracked inputs, from those of the tracked outputs."""
        inputs = [each for each in leaves(self._inputs, _Input) if each.requires_grad]
        pairs = zip(_tracked(self._run_again(self._activations.save)), gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None]
        if used:
            outputs, given = zip(*used, strict=True)
            torch.autograd.backward(outputs, given)
        return [each.gradient for each in inputs]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, differentiate: Callable[..., Any], outputs: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.differentiate = differentiate
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.differentiate(gradients)


def _tracked(value: Any) -> list[Tensor]:
    return [each for each in leaves(value, Tensor) if each.requires_grad]


class WithItsGraph(_Checkpoint):
    """Keeps the block's graph, and fills in its saved tensors when the first is needed.

    It serves a block whose tensors reach others by any way, as shared keys and values do.
    """

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._saved: list[weakref.ref[Saved]] = []
        return self._run_first(args, kwargs, self._leave_empty)

    def _leave_empty(self, _: Tensor) -> Saved:
        saved = Saved()
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: Saved) -> Tensor:
        if self._block:
            self._fill_in()
        return saved.get()

    def _fill_in(self) -> None:
        count = 0

        def fill(tensor: Tensor) -> None:
            nonlocal count
            if count < len(self._saved) and (saved := self._saved[count]()):
                self._activations.save(tensor, saved)
            count += 1

        self._run_again(fill)
        if count != len(self._saved):
            raise UnsupportedError(
                "A block of this model did something else when it was run again, so it cannot be "
                "recomputed. Train it with PEFT and transformers' Trainer, on a model from "
                "layerfeed.AutoModel, without gradient checkpointing."
            )

"""Log-probabilities from logits that never exist whole.

The output head returns a stand-in that notes what the model does to it, such as capping or scaling.
The head and those steps are then run on one tile at a time.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from layerfeed.common.context import set_to
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.models import traits
from layerfeed.weights import compat
from layerfeed.weights.recipes.graph import COPIES, aten, meta_like
from layerfeed.weights.streamed import Streamed

_TILE_ON_CPU = 1 << 20
_TILE_ON_DEVICE = 1 << 26
_deferring = contextvars.ContextVar("deferring", default=False)
_picks: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("picks", default=None)
_is_strict = contextvars.ContextVar("is_strict", default=False)
_ITSELF = object()


class WholeLogitsError(Exception):
    """The model does something to its logits that needs all of them at once."""


@dataclass
class _Pending:
    """Logits that are yet to be computed: the head's input, and the `steps` after the head.

    Each step is an elementwise (op, args, kwargs). Any other operation needs the whole `value`.
    """

    head: Any
    project: Callable[[Tensor], Tensor]
    hidden: Tensor
    steps: list[tuple[Any, Any, Any]] = field(default_factory=list)
    value: Tensor | None = None

    def finish(self, tile: Tensor, some: slice) -> Tensor:
        """Run the steps on the head's output for `some` of the vocabulary."""

        def operand(value: Any) -> Any:
            if value is _ITSELF:
                return tile
            if isinstance(value, Tensor) and value.ndim:
                return value.flatten()[some] if value.numel() > 1 else value.flatten()
            return value

        for op, args, kwargs in self.steps:
            tile = op(*map(operand, args), **kwargs)
        return tile

    def whole(self) -> Tensor:
        if self.value is None:
            self.value = self.finish(self.project(self.hidden), slice(None))
        return self.value


class _Deferred(Tensor):
    """The stand-in for the logits."""

    pending: _Pending

    @staticmethod
    def __new__(cls: Any, pending: _Pending, shape: Any, dtype: torch.dtype) -> Any:
        like = torch.empty(shape, dtype=dtype, device="meta")
        tensor = compat.tensor_without_data(cls, like, pending.hidden.device)
        tensor.pending = pending
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        logits: _Deferred = leaves((args, kwargs), cls)[0]
        pending = logits.pending
        if op in (aten.alias.default, aten.detach.default):
            return cls(pending, logits.shape, logits.dtype)
        if not logits._can_note(op, args, kwargs):
            if _is_strict.get():
                raise WholeLogitsError
            args, kwargs = map_leaves((args, kwargs), cls, lambda each: each.pending.whole())
            return op(*args, **kwargs)
        noted = [
            _ITSELF if arg is logits else map_leaves(arg, Tensor, Tensor.clone) for arg in args
        ]
        steps = [*pending.steps, (op, noted, kwargs)]
        if compat.writes_in_place(op):
            pending.steps = steps
            return logits
        others = {key: value for key, value in kwargs.items() if key != "device"}
        dtype = op(*map_leaves(args, Tensor, meta_like), **others).dtype
        changed = _Pending(pending.head, pending.project, pending.hidden, steps)
        return cls(changed, logits.shape, dtype)

    def _can_note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether each logit depends on itself alone, and perhaps on its token."""
        others = [tensor for tensor in leaves((args, kwargs), Tensor) if tensor is not self]
        return (
            self.pending.value is None
            and (op in COPIES or torch.Tag.pointwise in op.tags)
            and (args[0] is self or not compat.writes_in_place(op))
            and not leaves(kwargs, Tensor)
            and all(
                not isinstance(t, _Deferred) and t.shape[-1:].numel() == t.numel() for t in others
            )
        )


def make_head_deferrable(model: PreTrainedModel) -> None:
    """Make the output head return a stand-in inside `deferred_head`."""
    if traits.has_linear_head(model):
        head = model.get_output_embeddings()
        vars(head)["forward"] = partial(_project, head, head.forward)
        vars(model)[traits.HEAD_AT_OPEN] = head


def _project(head: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    picks = _picks.get()
    if picks is not None:
        args = (args[0].flatten(0, -2)[picks][None], *args[1:])
    is_plain_call = len(args) == 1 and not kwargs
    if not (_deferring.get() and is_plain_call) or torch.is_autocast_enabled(args[0].device.type):
        return forward(*args, **kwargs)
    shape = (*args[0].shape[:-1], head.out_features)
    deferred: Tensor = _Deferred(_Pending(head, forward, args[0]), shape, args[0].dtype)
    return deferred


@contextlib.contextmanager
def deferred_head(picks: Tensor | None = None, *, strict: bool = False) -> Iterator[None]:
    """Have the head return a stand-in, for all tokens or for one row of those at `picks`.

    `picks` count the tokens through all rows of the call. If the model needs the whole logits, they
    are computed without a graph, or with `strict` a `WholeLogitsError` is raised.
    """
    with set_to(_deferring, True), set_to(_picks, picks), set_to(_is_strict, strict):
        yield


def whole_logits(logits: Tensor) -> Tensor:
    """Compute all that a stand-in stands for."""
    return logits.pending.whole() if isinstance(logits, _Deferred) else logits


def logit_tiles(logits: Tensor, most: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some tokens, some of the vocabulary, and their logits, of which there are up to `most`."""
    every = slice(0, logits.shape[-1])
    pending = logits.pending if isinstance(logits, _Deferred) else None
    if pending is None or pending.value is not None:
        rows = (pending.whole() if pending else logits).flatten(0, -2)
        yield from ((tokens, every, rows[tokens]) for tokens in token_ranges(rows, every, most))
        return
    hidden = pending.hidden.flatten(0, -2)
    for some, project in _head_slices(pending, every):
        for tokens in token_ranges(hidden, some, most):
            yield tokens, some, pending.finish(project(hidden[tokens]), some)


def _head_slices(pending: _Pending, every: slice) -> Iterator[tuple[slice, Callable[..., Tensor]]]:
    """The head in slices. All tokens meet a slice while it is loaded, so it is read once."""
    if type(pending.head) is not torch.nn.Linear or not _is_sliced(pending.head.weight):
        yield every, pending.project
        return
    for some, weight, bias in LinearHead(pending).slices():
        yield some, partial(_linear, weight, bias)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return functional.linear(x, weight, bias)


class HeadSlice(NamedTuple):
    """The rows of the head for `some` of the vocabulary."""

    some: slice
    weight: Tensor
    bias: Tensor | None


class LinearHead:
    """The parts from which a stand-in's logits are made, where the head is a plain linear layer.

    `hidden` has a row for each token. If the model `has_steps` after the head, `finish` runs them.
    """

    def __init__(self, pending: _Pending) -> None:
        self.hidden = pending.hidden.flatten(0, -2)
        self.has_steps = bool(pending.steps)
        self.finish = pending.finish
        self._head = pending.head

    def slices(self) -> Iterator[HeadSlice]:
        weight = self._head.weight
        bias = None if self._head.bias is None else self._head.bias.clone()
        parts = weight.in_pieces() if _is_sliced(weight) else [(slice(0, len(weight)), weight)]
        for some, part in parts:
            yield HeadSlice(some, part, None if bias is None else bias[some])


def has_plain_head(model: PreTrainedModel) -> bool:
    """Whether its head is a plain and frozen linear layer, which can return a stand-in."""
    head: Any = model.get_output_embeddings()
    is_plain = type(head) is torch.nn.Linear and vars(model).get(traits.HEAD_AT_OPEN) is head
    return is_plain and not any(each.requires_grad for each in head.parameters())


def linear_head(logits: Tensor) -> LinearHead | None:
    """What a stand-in from such a head stands for. None for real logits."""
    return LinearHead(logits.pending) if isinstance(logits, _Deferred) else None


def _is_sliced(weight: Tensor) -> bool:
    return isinstance(weight, Streamed) and len(weight.state.pieces) > 1 and not weight.views


def token_ranges(
    rows: Tensor, some: slice, most: int, on_cpu: int | None = None
) -> Iterator[slice]:
    """The rows of each tile for `some` of the vocabulary. `on_cpu` is another size for a CPU."""
    size = (on_cpu or _TILE_ON_CPU) if rows.is_cpu else _TILE_ON_DEVICE
    width = some.stop - some.start
    step = max(64, size // width)  # The head is gone through for each step.
    step = max(1, min(step, most // width))
    return (slice(start, start + step) for start in range(0, len(rows), step))

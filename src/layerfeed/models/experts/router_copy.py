"""A copy of a router, which can run at any time without a trace in the model."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from layerfeed.common.nested import leaves
from layerfeed.models.experts.layers import Router
from layerfeed.pipeline.reader import Reader
from layerfeed.weights.autograd import untracked
from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.streamed import Streamed

_MOST_BYTES_AT_ONCE = 8 << 20  # They are read into memory that no budget covers.
_DRAWS = re.compile(
    r"rand\w*|gumbel_softmax|rrelu_?|"
    r"(bernoulli|multinomial|(log_)?normal|uniform|exponential|poisson|geometric|cauchy)_?"
)


class RouterCall(NamedTuple):
    """The arguments of a real router. The block's own vectors are known by their `names`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: Mapping[int, str]


class RouterCopy:
    """Runs the router's own code, on a module and weights that the model knows nothing of.

    It is made when the model opens, so it has none of the hooks that are added later.
    """

    def __init__(self, router: Router) -> None:
        self.originals = router.tensors()
        shapes = {name: tensor.shape for name, tensor in self.originals.items()}
        self.build = (type(router.module), shapes)  # Routers of one build take the same arguments.
        self.size = router.size
        shared: dict[int, Any] = {id(each): _emptied(each) for each in self.originals.values()}
        for module in router.module.modules():
            configs = leaves(list(vars(module).values()), PreTrainedConfig)
            shared |= {id(config): config for config in configs}
        self._holder = torch.nn.Module()
        self._holder.router = copy.deepcopy(router.module, shared).eval()
        self._gives_scores = router.gives_scores
        self._is_checked = False

    def fill(self, values: Mapping[str, Tensor]) -> None:
        for path, value in values.items():
            owner, _, name = path.rpartition(".")
            parameter = torch.nn.Parameter(value, requires_grad=False)
            setattr(self._holder.get_submodule(owner), name, parameter)

    def empty(self) -> None:
        self.fill({name: _emptied(tensor) for name, tensor in self.originals.items()})

    def picks(self, call: RouterCall, like: Tensor) -> Tensor:
        """What it would pick for the input of an earlier router, the likeliest first in each row.

        It raises if it cannot tell. The earlier router's own picks are `like` the result.
        """
        args = [self._own(value, call) for value in call.args]
        kwargs = {name: self._own(value, call) for name, value in call.kwargs.items()}
        forward = self._holder.get_submodule("router").forward
        if self._is_checked:
            output = forward(*args, **kwargs)
        else:
            with _RefusingChance():
                output = forward(*args, **kwargs)
            self._is_checked = True
        if self._gives_scores:
            scores: Tensor = leaves(output, Tensor)[0]
            return scores.topk(like.shape[1]).indices.view_as(like)
        alike = [each for each in leaves(output, Tensor) if each.numel() == like.numel()]
        (picks,) = [each.reshape(like.shape) for each in alike if not each.is_floating_point()]
        weights = [each.reshape(like.shape) for each in alike if each.is_floating_point()]
        ranked: Tensor = picks.gather(1, weights[0].argsort(descending=True)) if weights else picks
        return ranked

    def _own(self, value: Any, call: RouterCall) -> Any:
        if name := call.names.get(id(value)):
            return getattr(self._holder, name)
        if isinstance(value, Streamed):
            raise TypeError("Using a streamed weight now would read it out of order.")
        return value.clone() if isinstance(value, Tensor) else value  # It may be changed in place.


def fill_copies(copies: Sequence[RouterCopy], reader: Reader, device: torch.device) -> None:
    """Read the routers' weights past the queues, so that no unit is needed out of its order."""
    step = max(1, _MOST_BYTES_AT_ONCE // max(each.size for each in copies))
    with untracked():
        for start in range(0, len(copies), step):
            group = copies[start : start + step]
            tensors = [tensor for each in group for tensor in each.originals.values()]
            streamed = [tensor for tensor in tensors if isinstance(tensor, Streamed)]
            values = read_now(reader, [weight.state.recipe for weight in streamed])
            value_of = {}
            for weight, value in zip(streamed, values, strict=True):
                for view in weight.views:
                    value = view(value)
                value_of[id(weight)] = value
            for each in group:
                found = {name: value_of.get(id(t), t) for name, t in each.originals.items()}
                each.fill({name: value.to(device, copy=True) for name, value in found.items()})


def _emptied(tensor: Tensor) -> Tensor:
    return torch.nn.Parameter(torch.empty(0, dtype=tensor.dtype), requires_grad=False)


class _RefusingChance(TorchFunctionMode):
    """Stops a router before it draws a random number, which would change what is sampled."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        drops = "dropout" in name and kwargs.get("training", True)
        if drops or _DRAWS.fullmatch(name):
            raise RuntimeError(f"The router calls {name}.")
        return func(*args, **kwargs)

"""What a quantizer must know of a model's layers: which are heads, routers and experts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import Conv1D, PreTrainedModel

from layerfeed.models import compat
from layerfeed.models.loading.adapter import HEADS
from layerfeed.weights.recipes.graph import Recipe
from layerfeed.weights.recipes.recording import Placeholder

_ROUTER = re.compile(r"router|(^|\.)(gate|gating|shared_expert_gate)(\.|$)")
_BIAS = "_proj_bias"
PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Linear:
    """A linear layer. Its `recipe` is None if its weight is shared, or is not in the checkpoint.

    `is_head` is transformers' judgement. One that `is_small_and_decisive` is a router or a
    classifier, which transformers would quantize, for no gain.
    """

    path: str
    recipe: Recipe | None
    is_conv1d: bool
    is_subclass: bool
    is_head: bool
    is_small_and_decisive: bool
    stays_in_float32: bool


@dataclass(frozen=True, kw_only=True)
class Stack:
    """The parameter `name` of the module at `path`, with a matrix or a bias for each expert.

    `form` is None if the module does not say how those are arranged.
    """

    path: str
    name: str
    module: torch.nn.Module
    recipe: Recipe
    form: compat.FusedForm | None

    @property
    def is_bias(self) -> bool:
        return self.name.endswith(_BIAS)


def linear_layers(model: PreTrainedModel) -> Iterator[Linear]:
    heads = compat.heads_of(model)
    in_float32 = compat.kept_in_float32(model)
    tied = compat.tied_weights(model)
    shared = {*tied, *tied.values()}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, torch.nn.Linear | Conv1D):
            continue
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        is_own = f"{path}.weight" not in shared
        yield Linear(
            path=path,
            recipe=weight.recipe if is_own and isinstance(weight, Placeholder) else None,
            is_conv1d=isinstance(module, Conv1D),
            is_subclass=type(module) not in (torch.nn.Linear, Conv1D),
            is_head=is_skipped(path, heads),
            is_small_and_decisive=bool(_ROUTER.search(path)) or path.partition(".")[0] in HEADS,
            stays_in_float32=is_skipped(path, in_float32),
        )


def expert_stacks(model: PreTrainedModel) -> Iterator[Stack]:
    """The fused weights of every layer of experts, also those of an unusual name."""
    for path, module in model.named_modules():
        is_experts = "expert" in type(module).__name__.lower()
        for name, weight in module.named_parameters(recurse=False):
            is_stack = weight.ndim == 3 and (is_experts or name in PROJECTIONS)
            is_bias = is_experts and name.endswith(_BIAS)
            if (is_stack or is_bias) and isinstance(weight, Placeholder):
                form = compat.fused_form(module)
                yield Stack(path=path, name=name, module=module, recipe=weight.recipe, form=form)


def is_skipped(path: str, patterns: Sequence[str]) -> bool:
    """Whether a list of modules not to convert names this one, as transformers reads the list."""
    return not compat.should_convert(path, patterns)

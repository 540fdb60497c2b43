"""Fusing experts that are stored one by one, for a class whose loader expects them fused.

Quantizers work on linear layers, so they give each expert layers of its own. Their names say which
is the gate, and the model's class says how its fused weights are arranged.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch

from layerfeed.common.errors import CheckpointError
from layerfeed.models import compat
from layerfeed.models.compat import FusedForm
from layerfeed.models.loading.series import Series, Template, name_in
from layerfeed.weights.compat import CAST
from layerfeed.weights.recipes.graph import COPIES, Op, Recipe, Step, aten, walk
from layerfeed.weights.recipes.rows import op_on

_LIST_OF_LAYERS = re.compile(r"\w+_projs\.$")
_NUMBER = re.compile(r"\d+")
_STACK = Step(aten.stack.default, (), {})
_CAT = Step(aten.cat.default, (), {})
_TRANSPOSE = Step(aten.t.default, (), {})


class _UnfusableError(Exception):
    """Why one layer's experts cannot be fused. It matters only if the model has that layer."""


@dataclass
class Fused:
    """A checkpoint's `recipes`, in which `stacks` have taken the place of single experts.

    `faults` says, for the path of each layer that was left as it is, why.
    """

    recipes: dict[str, Recipe]
    stacks: dict[str, Recipe] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def check(self, used: Iterable[Recipe], missing: Collection[str]) -> None:
        """Raise if a model that has loaded these lacks a layer, or has rearranged a stack."""
        # Loading may rename a layer, but it keeps the numbers in its path.
        lacking = [_NUMBER.findall(name) for name in missing if "expert" in name]
        for path, fault in self.faults.items():
            if _NUMBER.findall(path) in lacking:
                raise CheckpointError(fault)
        names = {stack: name for name, stack in self.stacks.items()}
        for recipe in used:
            while isinstance(recipe, Op) and recipe.step.op in COPIES:
                recipe = recipe.first
            if recipe not in names and (changed := names.keys() & walk(recipe)):
                raise CheckpointError(
                    f"The checkpoint has the experts of {names[changed.pop()]} one by one, and "
                    "this model's loader rearranges them in a way that is meant for fused ones. "
                    "Use a checkpoint whose experts are fused."
                )


def fuse_experts(
    recipes: dict[str, Recipe],
    series: Series,
    model: torch.nn.Module,
    missing: Collection[str],
    used: Iterable[Recipe],
    cure: str,
) -> Fused | None:
    """Fuse the experts that `model` has passed over, if it is `missing` fused ones.

    `used` are the recipes of its weights, and `cure` is the one for a tensor that is not there.
    """
    forms = {
        (compat.fused_form(module), weight.dtype)
        for path, module in compat.expert_modules(model).items()
        for name, weight in module.named_parameters(prefix=path, recurse=False)
        if name in missing and weight.ndim == 3
    }
    if len(forms) != 1:
        return None
    ((form, dtype),) = forms
    if form is None:
        return None

    taken = {node for recipe in used for node in walk(recipe)}
    layers: dict[str, Series] = defaultdict(dict)
    for template, members in series.items():
        layers[_LIST_OF_LAYERS.sub("", template[0])][template] = members
    fused = Fused(dict(recipes))
    for path, own in layers.items():
        if not all(taken.isdisjoint(members.values()) for members in own.values()):
            continue
        layer = _Layer(path, own, form, dtype, cure)
        try:
            stacks = layer.fuse()
        except _UnfusableError as fault:
            fused.faults[path] = str(fault)
            continue
        for name in layer.taken:
            del fused.recipes[name]
        fused.stacks |= stacks
        _unwrap_router(fused.recipes, path, missing)
    fused.recipes |= fused.stacks
    return fused if fused.stacks or fused.faults else None


class _Layer:
    """One layer's experts. `taken` collects the names of the tensors that have been fused."""

    def __init__(
        self, path: str, series: Series, form: FusedForm, dtype: torch.dtype, cure: str
    ) -> None:
        self.taken: list[str] = []
        self._path = path
        self._series = series
        self._form = form
        self._dtype = dtype
        self._cure = cure
        self._count = 1 + max(max(members) for members in series.values())

    def fuse(self) -> dict[str, Recipe]:
        """The fused tensors, by the names that a checkpoint would give them."""
        form = self._form
        stacks: dict[str, Recipe] = {}
        for name in ("gate_up_proj" if form.has_gate else "up_proj", "down_proj"):
            matrices = self._projection(name, "weight")
            if form.is_transposed:
                matrices = [op_on(matrix, _TRANSPOSE) for matrix in matrices]
            stacks[self._path + name] = op_on(list(matrices), _STACK)
            if form.has_bias:
                stacks[f"{self._path}{name}_bias"] = op_on(self._projection(name, "bias"), _STACK)
        return stacks

    def _projection(self, name: str, kind: str) -> list[Recipe]:
        """Each expert's weight or bias as a linear layer holds it, with a row for each output."""
        if name != "gate_up_proj" or self._template(name, kind):
            return self._members(name, kind)
        gates, ups = self._members("gate_proj", kind), self._members("up_proj", kind)
        if gates[0].meta.shape != ups[0].meta.shape:
            raise _UnfusableError(
                f"The experts of {self._path[:-1]} have a gate_proj and an up_proj of different "
                f"shapes. {self._cure}"
            )
        join: Callable[[list[Recipe]], Recipe] = _joined
        if not self._form.is_concatenated:
            join = _interleaved
        return [join([gate, up]) for gate, up in zip(gates, ups, strict=True)]

    def _template(self, name: str, kind: str) -> Template | None:
        """As transformers and llm-compressor name such a tensor, or else as unsloth does."""
        templates = (self._path, f".{name}.{kind}"), (f"{self._path}{name}s.", f".{kind}")
        return next((each for each in templates if each in self._series), None)

    def _members(self, name: str, kind: str) -> list[Recipe]:
        template = self._template(name, kind)
        if template is None:
            example, members = next(iter(self._series.items()))
            raise _UnfusableError(
                f"The checkpoint stores its experts one by one, as in "
                f"{name_in(example, min(members))}, but none has a {name}.{kind}. No other name "
                "says which matrix is which. Download it again, or use one with fused experts."
            )
        members = self._series[template]
        found = []
        for number in range(self._count):
            full_name = name_in(template, number)
            if number not in members:
                raise _UnfusableError(f"The checkpoint lacks {full_name}. {self._cure}")
            recipe = members[number]
            shape = recipe.meta.shape
            if shape != members[0].meta.shape or len(shape) != (2 if kind == "weight" else 1):
                raise _UnfusableError(
                    f"{full_name} has the shape {list(shape)}, so the experts cannot be stacked. "
                    f"{self._cure}"
                )
            if recipe.meta.dtype != self._dtype:
                recipe = op_on(recipe, Step(CAST, (), {"dtype": self._dtype}))
            found.append(recipe)
            self.taken.append(full_name)
        return found


def _joined(pair: list[Recipe]) -> Recipe:
    return op_on(pair, _CAT)


def _interleaved(pair: list[Recipe]) -> Recipe:
    """The rows of the two in turn."""
    rows, *rest = pair[0].meta.shape
    side_by_side = op_on(pair, Step(aten.stack.default, (1,), {}))
    return op_on(side_by_side, Step(aten.view.default, ([2 * rows, *rest],), {}))


def _unwrap_router(recipes: dict[str, Recipe], path: str, missing: Collection[str]) -> None:
    """unsloth, which splits gpt-oss's experts, also moves its router's weights into a layer."""
    router = f"{path.removesuffix('experts.')}router"
    for kind in ("weight", "bias"):
        is_missed = any(name.endswith(f".router.{kind}") for name in missing)
        wrapped = f"{router}.linear.{kind}"
        if is_missed and wrapped in recipes:
            recipes.setdefault(f"{router}.{kind}", recipes.pop(wrapped))

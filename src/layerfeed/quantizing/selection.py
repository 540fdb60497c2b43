"""Deciding what becomes of each tensor of the source."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

from transformers import PreTrainedModel

from layerfeed.common.errors import UnsupportedError
from layerfeed.models import compat
from layerfeed.models.loading.quantizable import Linear, Stack, expert_stacks, linear_layers
from layerfeed.models.loading.skeleton import weights_of
from layerfeed.quantizing.formats.interface import Format
from layerfeed.quantizing.fused_experts import split_stack
from layerfeed.quantizing.tasks import Task
from layerfeed.weights.recipes.graph import (
    COPIES,
    Op,
    Recipe,
    Stored,
    extents_of,
    is_quantized,
    walk,
)

_WEIGHT = ".weight"
_MISFIT = "their width is not a multiple of the group size"
_NOT_FOR_EXPERTS = "bitsandbytes has no fused experts, which int4 would shrink"


@dataclass
class Selection:
    """The tasks in the order of the source's bytes, and what to tell the config and the user.

    `taken` and `kept` are the linear layers that are quantized and those that are not. `left` has
    the weights, by the reason, that a user would expect to shrink and that do not. If it
    `has_unjoined_experts`, transformers has no rule that puts them together again. `dropped` has
    the source's tensors that the copy goes without.
    """

    format: Format
    tasks: list[Task] = field(default_factory=list)
    taken: list[Linear] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    left: dict[str, list[str]] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    has_unjoined_experts: bool = False

    def leave(self, name: str, reason: str) -> None:
        self.left.setdefault(reason, []).append(name)


def select(
    model: PreTrainedModel, recipes: dict[str, Recipe], chosen: Format, *, keep_experts: bool
) -> Selection:
    """`recipes` has the source's tensors by their stored names, which the copy keeps."""
    layers = list(linear_layers(model))
    stacks = list(expert_stacks(model))
    fitted = chosen.fitted_to(_weights_of_width(layers, stacks, chosen))
    selector = _Selector(recipes, fitted, compat.names_when_separate(model) if stacks else {})
    for layer in layers:
        selector.add_layer(layer)
    for _, of_one_layer in groupby(stacks, lambda stack: stack.path):
        selector.add_experts(list(of_one_layer), is_kept=keep_experts)
    weights = weights_of(model).values()
    if chosen.has_fused_experts:
        for weight in weights:
            if not weight.is_transposed:
                selector.add_joined(weight.name, weight.recipe)
    selector.drop_unused([weight.recipe for weight in weights])
    return selector.finish()


class _Selector:
    """`joined_names` has the matrices that transformers joins into each fused parameter."""

    def __init__(
        self, recipes: dict[str, Recipe], chosen: Format, joined_names: dict[str, list[str]]
    ) -> None:
        self._joined_names = joined_names
        self._recipes = recipes
        self._format = chosen
        self._selection = Selection(chosen)
        self._undecided = dict(recipes)
        self._name_of = {recipe: name for name, recipe in recipes.items()}
        self._name_at = {e: name for name, each in recipes.items() for e in extents_of(each)}

    def add_layer(self, layer: Linear) -> None:
        task = self._task_for(layer)
        if task:
            self._replace([task.name], [task])
            self._selection.taken.append(layer)
        else:
            self._selection.kept.append(layer.path)

    def add_experts(self, stacks: list[Stack], *, is_kept: bool) -> None:
        """Take all the weights of one layer of experts or none, as every loader expects."""
        sources = [self._sources_of(stack.recipe) for stack in stacks]
        is_joined = all(stack.name in self._joined_names for stack in stacks)
        is_separated = compat.separates_experts(stacks[0].module, self._format.method)
        tasks = None if is_kept else self._quantized_experts(stacks, sources, is_separated)
        if is_separated and not tasks:
            raise UnsupportedError(
                f"transformers would expect the experts of {stacks[0].path} to be quantized too. "
                "Remove keep_experts, or give a group_size that divides their widths."
            )
        if tasks:
            self._replace([name for names in sources for name in names], tasks)
            self._selection.has_unjoined_experts |= not (is_joined or is_separated)

    def add_joined(self, name: str, recipe: Recipe) -> None:
        """Store whole a weight that is not quantized, and that transformers joins from several.

        In a checkpoint of compressed-tensors, it would take those for quantized ones and fail.
        """
        sources = self._sources_of(recipe)
        if len(sources) > 1 and all(source in self._undecided for source in sources):
            self._replace(sources, [Task(name, recipe)])

    def drop_unused(self, used: list[Recipe]) -> None:
        """Leave out what the source has quantized and the model does not use. It would grow."""
        quantized = [name for name, recipe in self._undecided.items() if is_quantized(recipe)]
        extents = {extent for recipe in used for extent in extents_of(recipe)} if quantized else ()
        for name in quantized:
            if not any(extent in extents for extent in extents_of(self._undecided[name])):
                del self._undecided[name]
                self._selection.dropped.append(name)

    def finish(self) -> Selection:
        selection = self._selection
        selection.tasks += [Task(name, recipe) for name, recipe in self._undecided.items()]
        selection.tasks.sort(key=lambda task: task.position)
        # Other programs know a module by its stored name, and may use those that this class lacks.
        matrices = [name for name, recipe in self._undecided.items() if recipe.meta.ndim == 2]
        stored = [name.removesuffix(_WEIGHT) for name in matrices if name.endswith(_WEIGHT)]
        selection.kept = sorted({*selection.kept, *stored})
        return selection

    def _replace(self, sources: list[str], tasks: list[Task]) -> None:
        for name in set(sources):
            del self._undecided[name]
        self._selection.tasks += tasks

    def _task_for(self, layer: Linear) -> Task | None:
        if layer.recipe is None or not self._format.takes(layer):
            return None
        name = next(iter(self._sources_of(layer.recipe)), "")
        recipe = self._undecided.get(name)
        if not (recipe and name.endswith(_WEIGHT) and _is_unchanged(layer.recipe, recipe)):
            self._selection.leave(layer.path, "transformers rearranges them as it loads them")
            return None
        task = Task.of_matrix(name, recipe, is_transposed=self._format.transposes(layer))
        if not all(self._format.fits(shape) for _, shape in task.matrices()):
            self._selection.leave(layer.path, _MISFIT)
            return None
        return task

    def _quantized_experts(
        self, stacks: list[Stack], sources: list[list[str]], is_separated: bool
    ) -> list[Task] | None:
        path = stacks[0].path
        if not (is_separated or self._format.has_fused_experts):
            self._selection.leave(path, _NOT_FOR_EXPERTS)
            return None
        tasks: list[Task] = []
        for stack, names in zip(stacks, sources, strict=True):
            found = self._tasks_for(stack, names)
            if not found:
                self._selection.leave(path, "their layout is not known")
                return None
            tasks += found
        if not all(self._format.fits(shape) for task in tasks for _, shape in task.matrices()):
            self._selection.leave(path, _MISFIT)
            return None
        return tasks

    def _tasks_for(self, stack: Stack, names: list[str]) -> list[Task] | None:
        if not names or any(name not in self._undecided for name in names):
            return None
        if all(name.endswith(".bias") for name in names):
            return [Task(name, self._recipes[name]) for name in names]
        if all(self._recipes[name].meta.ndim == 2 and name.endswith(_WEIGHT) for name in names):
            return [Task.of_matrix(name, self._recipes[name]) for name in names]
        return split_stack(stack, names[0], self._joined_names.get(stack.name))

    def _sources_of(self, recipe: Recipe) -> list[str]:
        """The tensors that a weight is made of. It is empty if it takes only a part of one."""
        leaves = [node for node in walk(recipe) if isinstance(node, Stored)]
        # In a pickle, several tensors may have the same bytes. A view is known by those alone.
        names = dict.fromkeys(
            self._name_of.get(leaf) or self._name_at.get(leaf.extent, "") for leaf in leaves
        )
        return [] if "" in names else list(names)


def _weights_of_width(layers: list[Linear], stacks: list[Stack], chosen: Format) -> Counter[int]:
    counts: Counter[int] = Counter()
    for layer in layers:
        if layer.recipe and chosen.takes(layer):
            counts[layer.recipe.meta.shape[-1]] += layer.recipe.meta.numel()
    for stack in (stack for stack in stacks if not stack.is_bias):
        meta = stack.recipe.meta
        is_transposed = stack.form and stack.form.is_transposed
        counts[meta.shape[-2 if is_transposed else -1]] += meta.numel()
    return counts


def _is_unchanged(loaded: Recipe, stored: Recipe) -> bool:
    """Whether loading does nothing to a tensor but copy or cast it."""

    def outline(recipe: Recipe) -> list[object]:
        nodes = [n for n in walk(recipe) if not (isinstance(n, Op) and n.step.op in COPIES)]
        return [(type(node), node.meta.shape, node.meta.stride()) for node in nodes]

    return outline(loaded) == outline(stored)

"""Showing transformers only the first and the last of the experts that are stored one by one.

It takes long over each tensor, and a large mixture has 100,000. If it stacks just those two, in
that order, it would have stacked the others between them, so they are put in. It is still its own
conversion that names, casts and joins them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from layerfeed.weights.recipes.graph import COPIES, Op, Recipe, Step, aten, layout_of, walk
from layerfeed.weights.recipes.recording import Placeholder, ReadNow
from layerfeed.weights.recipes.rows import op_on

_NUMBERED = re.compile(r"(.*experts\.(?:\w+_projs\.)?)(0|[1-9][0-9]{0,8})(\..+)")
_SHOWN = 2

# The name of a tensor of each expert: what comes before the expert's number, and what after it.
Template = tuple[str, str]
Series = dict[Template, dict[int, Recipe]]


def find_series(recipes: dict[str, Recipe]) -> Series:
    """The tensors whose names differ only in the number of an expert."""
    series: Series = defaultdict(dict)
    for name, recipe in recipes.items():
        match = _NUMBERED.fullmatch(name)
        if match:
            before, number, after = match.groups()
            series[before, after][int(number)] = recipe
    return dict(series)


def name_in(template: Template, number: int) -> str:
    return f"{template[0]}{number}{template[1]}"


class ShortenedSeries(TorchFunctionMode):
    """Has the recipes to be `shown` to one load, and puts the others back into its stacks.

    A series with a gap or an odd member is shown whole, so that transformers finds the fault.
    """

    def __init__(self, recipes: dict[str, Recipe], series: Series, read_now: ReadNow) -> None:
        super().__init__()
        self._read_now = read_now
        self._unstacked: dict[Recipe, list[Recipe]] = {}  # By their first member.
        hidden: set[Recipe] = set()
        for by_number in series.values():
            if _is_regular(by_number):
                members = [by_number[number] for number in range(len(by_number))]
                self._unstacked[members[0]] = members
                hidden.update(members[1:-1])
        self.shown = {name: recipe for name, recipe in recipes.items() if recipe not in hidden}

    @property
    def is_complete(self) -> bool:
        """Whether all that was hidden has been put back."""
        return not self._unstacked

    def leaves_out_some_of(self, used: Iterable[Recipe]) -> bool:
        """Whether these recipes take from a series that was not put back."""
        if self.is_complete:
            return False
        ends = {end for members in self._unstacked.values() for end in (members[0], members[-1])}
        return any(not ends.isdisjoint(walk(recipe)) for recipe in used)

    def with_hidden(self, unused: Iterable[str]) -> set[str]:
        """The names that transformers has no use for, and those that were hidden between them."""
        names = set(unused)
        lasts = {len(members) - 1 for members in self._unstacked.values()}
        for match in map(_NUMBERED.fullmatch, list(names)):
            if match and int(match[2]) in lasts:
                names.update(name_in((match[1], match[3]), each) for each in range(int(match[2])))
        return names

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack and args and kwargs.keys() <= {"dim"}:
            members = self._all_between(args[0])
            if members:
                dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
                stack = op_on(members, Step(aten.stack.default, (dim,), {}))
                return Placeholder.of(stack, self._read_now)
        return func(*args, **kwargs)

    def _all_between(self, tensors: Any) -> list[Recipe] | None:
        """A series of which these are the ends, with each member cast as they are."""
        if len(tensors) != _SHOWN or not all(isinstance(each, Placeholder) for each in tensors):
            return None
        first, last = (each.recipe for each in tensors)
        cast = None
        if first not in self._unstacked and _are_cast_alike(first, last):
            cast = first
            first, last = first.first, last.first
        members = self._unstacked.get(first)
        if members is None or members[-1] is not last:
            return None
        del self._unstacked[first]
        return members if cast is None else [Op(each, cast.step, cast.meta) for each in members]


def _is_regular(by_number: dict[int, Recipe]) -> bool:
    count = len(by_number)
    if count <= _SHOWN or max(by_number) != count - 1:
        return False
    return len({layout_of(recipe.meta) for recipe in by_number.values()}) == 1


def _are_cast_alike(one: Recipe, other: Recipe) -> bool:
    if not (isinstance(one, Op) and isinstance(other, Op)):
        return False
    return one.step.op in COPIES and one.step == other.step

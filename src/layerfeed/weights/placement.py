"""Choosing the units and their places, for a budget."""

from dataclasses import dataclass, replace
from typing import Literal

from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models.settings import Settings
from layerfeed.pipeline import budget as budgets
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.weights.kernels.upcast import HALF, LARGEST_TILE
from layerfeed.weights.partition import ModuleTree, Partition

# Finer slices than these would cost many requests and save little.
_SLICES_OF_LARGEST, _SMALLEST_CAP, _LARGEST_LEAST_CAP = 8, 16 << 10, 8 << 20


def least_cap(tree: ModuleTree, *, exact: bool) -> int:
    """There is no use in units smaller than the largest weight that cannot be sliced."""
    largest = max(weight.size for weight in tree.dense)
    whole = [
        weight.size
        for weight in tree.dense
        if not (weight.only_looked_up if exact else weight.has_rows)
    ]
    return max([min(max(largest // _SLICES_OF_LARGEST, _SMALLEST_CAP), _LARGEST_LEAST_CAP), *whole])


def least_budget(tree: ModuleTree, settings: Settings) -> Budget:
    return _finest(tree, settings)[1].total


def _finest(tree: ModuleTree, settings: Settings) -> tuple[Partition, Allocation]:
    cap = least_cap(tree, exact=settings.exact)
    partition = Partition(tree, cap, whole_matrices=settings.exact)
    allocation = budgets.least(partition.units, on_device=settings.device_memory is not None)
    is_half = any(weight.recipe.meta.dtype in HALF for weight in tree.weights)
    upcasts = is_half and settings.device_memory is None and not settings.exact
    return partition, replace(allocation, tile=min(cap, LARGEST_TILE) if upcasts else 0)


def fit(tree: ModuleTree, settings: Settings) -> tuple[Partition, Allocation]:
    finest, floor = _finest(tree, settings)
    device, exact = settings.device_memory, settings.exact
    budget = Budget(
        _resolve("host_memory", settings.host_memory, floor.total.host, exact),
        _resolve("device_memory", device, floor.total.device or 0, exact) if device else None,
    )
    if budget == floor.total:
        return finest, floor
    budget = replace(budget, host=budget.host - floor.tile)
    partition, allocation = _spend(tree, finest, budget, exact=exact)
    return partition, replace(allocation, tile=floor.tile)


def _spend(
    tree: ModuleTree, finest: Partition, budget: Budget, *, exact: bool
) -> tuple[Partition, Allocation]:
    floor_cap = least_cap(tree, exact=exact)
    size = sum(weight.stored_size for weight in tree.weights)
    # A cast may halve the size. Quantized weights take room to expand, so they are cut up anyway.
    is_plain = not any(weight.is_quantized for weight in tree.weights)
    if is_plain and (budget.device or budget.host) >= size // 2:
        whole = Partition(tree, max(floor_cap, size // 6), whole_matrices=True, routing=False)
        if allocation := budgets.keep_all(whole.units, budget):
            return whole, allocation

    size = sum(weight.stored_size for weight in tree.dense)
    ring = budgets.ring_size(min(budget.host, budget.device or budget.host), size)
    cap = ring // budgets.UNITS_IN_A_RING
    while True:
        coarse = cap > floor_cap
        partition = Partition(tree, cap, whole_matrices=exact) if coarse else finest
        units = partition.units
        if allocation := (
            is_plain and not tree.routed and budgets.keep_all(units, budget)
        ) or budgets.keep_some(units, budget):
            return partition, allocation
        cap //= 2


def _resolve(option: str, limit: Limit, least: int, exact: bool) -> int:
    if limit.size == "min" or (limit.size < least and not limit.explicit):
        return least
    if limit.size < least:
        why = " exact=True needs whole matrices: without it, less may do." if exact else ""
        raise OptionError(
            f"{option} is too small for this model: the least that works is {least} bytes "
            f'({format_size(least)}). Pass {option}={least} or more, or "min".{why}'
        )
    return limit.size


@dataclass(frozen=True)
class Limit:
    """What the user allows. One that was not `explicit` by them gives way to the least that works."""

    size: int | Literal["min"]
    explicit: bool = True

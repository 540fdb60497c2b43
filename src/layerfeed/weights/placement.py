"""Choosing the units and their places, for a budget."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.pipeline import budget as budgets
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.weights.kernels.matrix import HALF
from layerfeed.weights.kernels.table import largest_tile
from layerfeed.weights.module_tree import ModuleTree
from layerfeed.weights.partition import Partition

# Finer slices than these would cost many requests and save little.
_SLICES_OF_LARGEST = 8
_SMALLEST_CAP = 16 << 10
_LARGEST_LEAST_CAP = 8 << 20
_TILES_IN_A_DEVICE = 16


@dataclass(frozen=True)
class Limit:
    """The memory that weights may take in one place.

    A limit that the user did not make `explicit` gives way to the least that works.
    """

    size: int | Literal["min"]
    explicit: bool = True

    def leaving(self, taken: int) -> Self:
        """An automatic limit shrinks by what something else has taken since it was worked out."""
        if self.explicit or self.size == "min":
            return self
        return replace(self, size=max(0, self.size - taken))


@dataclass(frozen=True)
class Limits:
    """What a placement must respect. `device` is None when the CPU computes.

    With `exact`, matrices stay whole. `least_cap` is the size of a unit at the least memory, and
    by default it follows from the model. With `whole_blocks`, each block is one unit if two fit.
    """

    host: Limit
    device: Limit | None = None
    exact: bool = False
    least_cap: int | None = None
    whole_blocks: bool = False

    def leaving(self, taken: int) -> Self:
        """Leave room for `taken` bytes where the computing is."""
        if self.device:
            return replace(self, device=self.device.leaving(taken))
        return replace(self, host=self.host.leaving(taken))


def least_budget(tree: ModuleTree, limits: Limits) -> Budget:
    """The least memory in which the model runs."""
    _, allocation = _finest(tree, limits)
    return allocation.total


def fit(tree: ModuleTree, limits: Limits) -> tuple[Partition, Allocation]:
    """Cut the model into units, and keep as many of them as the limits allow."""
    finest, floor = _finest(tree, limits)
    host = _bytes_allowed("host_memory", limits.host, floor.total.host, exact=limits.exact)
    device = None
    if limits.device:
        least = floor.total.device or 0
        device = _bytes_allowed("device_memory", limits.device, least, exact=limits.exact)
    if Budget(host, device) == floor.total:
        return finest, floor
    if device is None:
        tile = floor.tile
        budget = Budget(host - tile)
    else:
        # Each tile costs a device several launches, so it gets large ones if there is room.
        spare = device - (floor.total.device or 0)
        room = min(device // _TILES_IN_A_DEVICE, floor.tile + spare)
        tile = max(floor.tile, min(room, _useful_tile(finest, limits)))
        budget = Budget(host, device - tile)
    partition, allocation = _spend(tree, finest, budget, limits)
    return partition, replace(allocation, tile=tile)


def _least_cap(tree: ModuleTree, limits: Limits) -> int:
    """The size of a unit at the least memory."""
    if limits.least_cap:
        return limits.least_cap
    largest = max(weight.size for weight in tree.dense)
    cap = min(max(largest // _SLICES_OF_LARGEST, _SMALLEST_CAP), _LARGEST_LEAST_CAP)
    # A tile for packed weights must not raise the least budget. For 16 bits a CPU has one anyway.
    dtypes = {weight.recipe.meta.dtype for weight in tree.dense if weight.stays_packed}
    if dtypes and (limits.device or not dtypes <= HALF.keys()):
        cap //= 4
    # There is no use in units smaller than the largest weight that cannot be sliced.
    for weight in tree.dense:
        can_be_sliced = weight.only_looked_up if limits.exact else weight.has_rows
        if not can_be_sliced:
            cap = max(cap, weight.size)
    return cap


def _finest(tree: ModuleTree, limits: Limits) -> tuple[Partition, Allocation]:
    """The smallest units, one at a time."""
    cap = _least_cap(tree, limits)
    partition = Partition(tree, cap, whole_matrices=limits.exact)
    allocation = budgets.least(partition.units, on_device=limits.device is not None)
    return partition, replace(allocation, tile=min(cap, _useful_tile(partition, limits)))


def _useful_tile(partition: Partition, limits: Limits) -> int:
    """The largest tile for which the kernels of this model have a use."""
    on_device = limits.device is not None
    packed = [weight for weight, pieces in partition.pieces.items() if pieces[0].blocks]
    if on_device:
        metas = [weight.recipe.meta for weight in packed]
        sizes = [meta.shape[-2:].numel() * meta.itemsize for meta in metas]
        return min(max(sizes, default=0), largest_tile(on_device=True))
    is_half = any(weight.recipe.meta.dtype in HALF for weight in partition.pieces)
    return largest_tile(on_device=False) if packed or (is_half and not limits.exact) else 0


def _spend(
    tree: ModuleTree, finest: Partition, budget: Budget, limits: Limits
) -> tuple[Partition, Allocation]:
    """Keep the whole model if it fits, and else take the largest units that work."""
    least_cap = _least_cap(tree, limits)
    model_size = sum(weight.stored_size for weight in tree.weights)
    # Weights that take room to expand are cut up even if they fit. So are quantized experts.
    is_plain = not any(weight.is_quantized and not weight.stays_packed for weight in tree.weights)
    may_fit = (budget.device or budget.host) >= model_size // 2  # A cast may halve the size.
    if is_plain and may_fit:
        cap = max(least_cap, model_size // 6)
        whole = Partition(tree, cap, whole_matrices=True, routing=False)
        if allocation := _keep_all(whole, budget):
            return whole, allocation

    dense_size = sum(weight.stored_size for weight in tree.dense)
    ring = budgets.ring_size(min(budget.host, budget.device or budget.host), dense_size)
    cap = ring // budgets.UNITS_IN_A_RING
    if limits.whole_blocks and (placed := _in_whole_blocks(tree, budget, cap, limits)):
        return placed
    while True:
        partition = finest
        if cap > least_cap:
            partition = Partition(tree, cap, whole_matrices=limits.exact)
        allocation = None
        if is_plain and not tree.routed:
            allocation = _keep_all(partition, budget)
        allocation = allocation or budgets.keep_some(partition.units, budget)
        if allocation:
            return partition, allocation
        cap //= 2


def _in_whole_blocks(
    tree: ModuleTree, budget: Budget, cap: int, limits: Limits
) -> tuple[Partition, Allocation] | None:
    """Units as large as a block, if that is over the cap and one can be read while one computes.

    A block is then recomputed and differentiated in one loan.
    """
    lists = (node for node in tree.dense_root.descendants() if node.is_list)
    blocks = (block for node in lists for block in node.children)
    sizes = (sum(w.size for w in block.weights() if not w.is_embedding) for block in blocks)
    largest = max(sizes, default=0)
    if largest <= max(cap, _least_cap(tree, limits)):
        return None
    partition = Partition(tree, largest, whole_matrices=limits.exact)
    allocation = budgets.keep_some(partition.units, budget)
    if allocation is None:
        return None
    tier = allocation.device or allocation.host
    has_room = tier.ring >= 2 * largest or len(tier.resident) == len(partition.units)
    return (partition, allocation) if has_room else None


def _keep_all(partition: Partition, budget: Budget) -> Allocation | None:
    # A unit that has packed weights is never converted, so its other weights are cast in each pass.
    casts_again = any(unit.scratch and not unit.converted_size for unit in partition.units)
    return None if casts_again else budgets.keep_all(partition.units, budget)


def _bytes_allowed(option: str, limit: Limit, least: int, *, exact: bool) -> int:
    if limit.size == "min" or (limit.size < least and not limit.explicit):
        return least
    if limit.size < least:
        why = " exact=True needs whole matrices: without it, less may do." if exact else ""
        raise OptionError(
            f"{option} is too small for this model: the least that works is {least} bytes "
            f'({format_size(least)}). Pass {option}={least} or more, or "min".{why}'
        )
    return limit.size

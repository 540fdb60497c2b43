"""Dividing the memory budgets between rings, work buffers and resident units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from layerfeed.common.sizes import round_up
from layerfeed.common.spread import spread
from layerfeed.pipeline.units import (
    DEVICE_ALIGNMENT,
    Unit,
    Use,
    picked_share,
    split_experts,
    stored_size,
)

UNITS_IN_A_RING = 4
_USUAL_RING = 256 << 20
_LARGEST_RING = 2 << 30
_USUAL_EXPERT_RING = 64 << 20
# To guess, the experts' ring holds the picks of this many layers: the present one and the next.
_FEWEST_LAYERS_IN_RING = 2
_MOST_LAYERS_IN_RING = 3
_SHARE_FOR_GUESSING = 0.25  # The most that this ring and the copies of the routers may take.

SizeOf = Callable[[Unit], int]


@dataclass(frozen=True)
class Budget:
    """Bytes for weights. `device` is None when the CPU computes."""

    host: int
    device: int | None = None

    def covers(self, other: "Budget") -> bool:
        return self.host >= other.host and (self.device or 0) >= (other.device or 0)


@dataclass(frozen=True)
class Tier:
    """The memory of one queue, on the host or on the device.

    Units pass through its `ring`, or are `resident` beside it. Experts are instead cached, in
    `slots` of `slot_size` bytes, as their use decides.
    """

    ring: int = 0
    resident: list[Unit] = field(default_factory=list)
    slots: int = 0
    slot_size: int = 0

    def size(self, size_of: SizeOf) -> int:
        return self.ring + sum(map(size_of, self.resident)) + self.slots * self.slot_size


@dataclass(frozen=True)
class Allocation:
    """How the budgets are spent.

    The work buffers (`scratch`, `companion`, `tile`) and the `converted` units lie where the
    computing is. A converted unit is read once, and only the weights made from its bytes stay.
    Experts have tiers of their own, so that reading them never waits for room or evicts a forecast.
    Copies of their `routers` lie where the computing is. Without any, no picks are guessed.
    """

    host: Tier
    device: Tier | None
    scratch: int = 0
    companion: int = 0
    converted: list[Unit] = field(default_factory=list)
    host_experts: Tier = Tier()
    device_experts: Tier = Tier()
    tile: int = 0
    routers: int = 0

    @property
    def resident(self) -> list[Unit]:
        """The units that need no more reading or copying after their first use."""
        return [*(self.device or self.host).resident, *self.converted]

    @property
    def total(self) -> Budget:
        working = self.scratch + self.companion + self.tile
        working += self.routers
        working += sum(unit.converted_size for unit in self.converted)
        host = self.host.size(_host_size) + self.host_experts.size(_host_size)
        if self.device is None:
            return Budget(host + working)
        device = self.device.size(_device_size) + self.device_experts.size(_device_size)
        return Budget(host, device + working)

    def streamed(self, units: Sequence[Unit]) -> list[Unit]:
        """Those of the units that are read again in every pass."""
        read_once = {*self.resident, *self.host.resident}
        streamed = [unit for unit in units if unit.recurs and unit not in read_once]
        # If the ring holds them all at once, they never leave it.
        return streamed if sum(map(_host_size, streamed)) > self.host.ring else []

    def expert_misses(self, experts: Sequence[Unit]) -> float:
        """The share of the picked experts that must be read, if all are equally likely."""
        return _missed_share(experts, self.host_experts.slots + self.device_experts.slots)

    def streamed_bytes(self, dense: Sequence[Unit], experts: Sequence[Unit]) -> int:
        """The bytes that are read again for every token."""
        sure = stored_size(self.streamed(dense))
        return sure + _picked_bytes(experts, self.expert_misses(experts))

    def transferred_bytes(self, dense: Sequence[Unit], experts: Sequence[Unit]) -> int:
        """The bytes that are copied to the device again for every token."""
        if self.device is None:
            return 0
        resident = set(self.resident)
        sure = stored_size(unit for unit in dense if unit.recurs and unit not in resident)
        return sure + _picked_bytes(experts, _missed_share(experts, self.device_experts.slots))


def ring_size(budget: int, model_size: int) -> int:
    """Enough to keep a fast link busy, and no more, since the rest can hold resident units."""
    wanted = max(_USUAL_RING, min(budget // 8, _LARGEST_RING))
    return min(wanted, model_size // 6, budget)


def least(units: Sequence[Unit], *, on_device: bool) -> Allocation:
    """The least that works: one unit at a time, and nothing resident."""
    dense, experts = split_experts(units)
    companions = [unit for unit in units if unit.is_companion]
    return Allocation(
        host=Tier(_largest(dense, _host_size)),
        device=Tier(_largest(dense, _device_size)) if on_device else None,
        host_experts=Tier(_largest(experts, _host_size)),
        device_experts=Tier(_largest(experts, _device_size) if on_device else 0),
        scratch=max((unit.scratch for unit in units), default=0),
        companion=_largest(companions, _device_size if on_device else _host_size),
    )


def keep_all(units: Sequence[Unit], budget: Budget) -> Allocation | None:
    """Make every weight resident and ready for use. None if the budget is too small."""
    converted = [unit for unit in units if unit.converted_size]
    plain = [unit for unit in units if not unit.converted_size]
    # The finished weights are counted already. Only what comes before them is extra.
    scratch = max((max(0, unit.scratch - unit.converted_size) for unit in converted), default=0)
    for depth in (UNITS_IN_A_RING, 2, 1):
        if budget.device is None:
            host = Tier(depth * _largest(converted, _host_size), plain)
            device = None
        else:
            host = Tier(depth * _largest(units, _host_size))
            device = Tier(min(depth, 2) * _largest(converted, _device_size), plain)
        allocation = Allocation(host, device, scratch=scratch, converted=converted)
        if budget.covers(allocation.total):
            return allocation
    return None


def keep_some(units: Sequence[Unit], budget: Budget) -> Allocation | None:
    """Stream, with as many units resident as there is room for. None if even one will not fit."""
    floor = least(units, on_device=budget.device is not None)
    if not budget.covers(floor.total):
        return None
    plain = _stream(units, budget, floor)
    _, experts = split_experts(units)
    if not plain.expert_misses(experts):
        return plain
    return _stream_and_guess(units, budget, floor) or plain


def _stream_and_guess(
    units: Sequence[Unit], budget: Budget, floor: Allocation
) -> Allocation | None:
    """Leave room for guessing the picks of later layers. None if that would cost too much."""
    _, experts = split_experts(units)
    routers = round(sum(unit.router_size / unit.choices for unit in experts))
    floor = replace(floor, routers=routers)
    if not (routers and budget.covers(floor.total)):
        return None
    room = int(budget.host * _SHARE_FOR_GUESSING)
    if budget.device is None:
        room -= routers
    elif routers > budget.device * _SHARE_FOR_GUESSING:
        return None
    one_layer = max(unit.picks for unit in experts) * _slot_size(experts, _host_size)
    expert_ring = min(room, _MOST_LAYERS_IN_RING * one_layer)
    allocation = _stream(units, budget, floor, expert_ring)
    has_room = min(room, allocation.host_experts.ring) >= _FEWEST_LAYERS_IN_RING * one_layer
    return allocation if has_room else None


def _stream(
    units: Sequence[Unit], budget: Budget, floor: Allocation, expert_ring: int = 0
) -> Allocation:
    """Spend what the `floor`'s buffers leave. The host's `expert_ring` is a wish for its least."""
    buffers = floor.scratch + floor.companion + floor.routers
    dense, experts = split_experts(units)

    if budget.device is None:
        device = None
        device_experts = Tier()
        host_room = budget.host - buffers
    else:
        demand = _Demand(dense, [], experts, len(experts))
        device, device_experts = _share(budget.device - buffers, demand, _device_size)
        host_room = budget.host

    on_device = device.resident if device else []
    skipped = set(on_device)
    others = [unit for unit in dense if unit not in skipped]
    demand = _Demand(others, on_device, experts, len(experts) - device_experts.slots, expert_ring)
    host, host_experts = _share(host_room, demand, _host_size)
    return Allocation(
        host,
        device,
        scratch=floor.scratch,
        companion=floor.companion,
        host_experts=host_experts,
        device_experts=device_experts,
        routers=floor.routers,
    )


class _Demand(NamedTuple):
    """What one place must serve."""

    dense: Sequence[Unit]
    passing: Sequence[Unit]  # They go through the ring once, on their way to the device.
    experts: Sequence[Unit]
    uncached: int  # The experts that have no slot nearer the computing.
    expert_ring: int = 0  # What guessing needs.


def _share(budget: int, demand: _Demand, size_of: SizeOf) -> tuple[Tier, Tier]:
    """Divide one place's budget into a tier for dense units and a tier for experts.

    What every token uses is worth more than any expert, and an expert more than the rest.
    """
    dense, passing, experts, uncached, expert_ring = demand
    if not experts:
        return _divide(budget, dense, passing, size_of), Tier()
    largest_expert = _largest(experts, size_of)
    largest_dense = _largest([*dense, *passing], size_of)
    slot_size = _slot_size(experts, size_of)

    picks = max(unit.picks for unit in experts)
    wanted_ring = max((picks + 1) * slot_size, min(_USUAL_EXPERT_RING, budget // 8), expert_ring)
    ring = max(largest_expert, min(wanted_ring, budget // 2, budget - largest_dense))

    left = budget - ring
    for_every_token = sum(size_of(unit) for unit in dense if unit.recurs) + largest_dense
    dense_room = min(left, max(for_every_token, left - uncached * slot_size))
    dense_tier = _divide(dense_room, dense, passing, size_of)
    slots = min(uncached, (left - dense_tier.size(size_of)) // slot_size)
    return dense_tier, Tier(ring, slots=slots, slot_size=slot_size)


def _divide(budget: int, units: Sequence[Unit], passing: Sequence[Unit], size_of: SizeOf) -> Tier:
    """Divide a budget between a ring and resident units."""
    recurring = [unit for unit in units if unit.recurs]
    rare = [unit for unit in units if not unit.recurs]

    # All of the units may fit.
    spare = budget - sum(map(size_of, units))
    largest = _largest(passing, size_of)
    if spare >= largest:
        return Tier(min(spare, UNITS_IN_A_RING * largest), list(units))

    # Or those that every pass uses, and some of an encoder's.
    spare = budget - sum(map(size_of, recurring))
    largest = _largest([*rare, *passing], size_of)
    if spare >= largest:
        ring = min(spare, UNITS_IN_A_RING * largest)
        run_once = [unit for unit in rare if unit.use is Use.ONCE]
        return Tier(ring, recurring + spread(run_once, spare - ring, size_of))

    # Or else some of them, spread over the pass so that the link never waits for long.
    every = [*units, *passing]
    wanted_ring = max(ring_size(budget, sum(map(size_of, every))), 2 * _largest(every, size_of))
    resident = spread(recurring, budget - min(budget, wanted_ring), size_of)
    return Tier(budget - sum(map(size_of, resident)), resident)


def _slot_size(experts: Sequence[Unit], size_of: SizeOf) -> int:
    alignment = max(DEVICE_ALIGNMENT, *(unit.host_layout.alignment for unit in experts))
    return round_up(_largest(experts, size_of), alignment)


def _picked_bytes(experts: Sequence[Unit], share: float) -> int:
    """That share of the bytes of the experts that one token picks."""
    return round(share * picked_share(experts) * stored_size(experts))


def _missed_share(experts: Sequence[Unit], slots: int) -> float:
    return max(0, 1 - slots / len(experts)) if experts else 0


def _host_size(unit: Unit) -> int:
    return unit.host_layout.size


def _device_size(unit: Unit) -> int:
    return unit.device_layout.size


def _largest(units: Sequence[Unit], size_of: SizeOf) -> int:
    return max(map(size_of, units), default=0)

"""Dividing the memory budgets between rings, working space and kept units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from layerfeed.common.spread import spread
from layerfeed.pipeline.units import (
    DEVICE_ALIGNMENT,
    Unit,
    Use,
    picked_share,
    round_up,
    split_experts,
)

UNITS_IN_A_RING = 4
_USUAL_RING, _LARGEST_RING = 256 << 20, 2 << 30
_USUAL_EXPERT_RING = 64 << 20


@dataclass(frozen=True)
class Budget:
    """Bytes for weights. `device` is None when the CPU computes."""

    host: int
    device: int | None = None

    def covers(self, other: "Budget") -> bool:
        return self.host >= other.host and (self.device or 0) >= (other.device or 0)


@dataclass(frozen=True)
class Tier:
    """Experts are kept on a shelf, in `slots` of `slot_size` bytes, as their use decides."""

    ring: int = 0
    resident: list[Unit] = field(default_factory=list)
    slots: int = 0
    slot_size: int = 0

    def size(self, size_of: Callable[[Unit], int]) -> int:
        return self.ring + sum(map(size_of, self.resident)) + self.slots * self.slot_size


@dataclass(frozen=True)
class Allocation:
    """`scratch`, `companion`, the upcasting `tile` and `converted` units lie where computing is.

    A converted unit is read once, and what is kept of it is the weights made from its bytes.
    Experts have tiers of their own, so that reading them never waits for room or evicts a forecast.
    """

    host: Tier
    device: Tier | None
    scratch: int = 0
    companion: int = 0
    converted: list[Unit] = field(default_factory=list)
    host_experts: Tier = Tier()
    device_experts: Tier = Tier()
    tile: int = 0

    @property
    def resident(self) -> list[Unit]:
        """Units that need no more reading or copying after their first use."""
        return [*(self.device or self.host).resident, *self.converted]

    def streamed(self, units: Sequence[Unit]) -> list[Unit]:
        """Those of the units that are read again in every pass."""
        kept = {*self.resident, *self.host.resident}
        streamed = [unit for unit in units if unit.recurs and unit not in kept]
        # If the ring holds them all at once, they never leave it.
        return streamed if sum(map(_host_size, streamed)) > self.host.ring else []

    def expert_misses(self, experts: Sequence[Unit]) -> float:
        """The share of the picked experts that must be read, if all are equally likely."""
        slots = self.host_experts.slots + self.device_experts.slots
        return _missed_share(experts, slots)

    def streamed_bytes(self, dense: Sequence[Unit], experts: Sequence[Unit]) -> int:
        """The bytes that are read again for every token."""
        sure = sum(unit.stored_size for unit in self.streamed(dense))
        missed = self.expert_misses(experts) * picked_share(experts)
        return sure + round(missed * sum(unit.stored_size for unit in experts))

    def transferred_bytes(self, dense: Sequence[Unit], experts: Sequence[Unit]) -> int:
        """The bytes that are copied to the device again for every token."""
        if self.device is None:
            return 0
        resident = set(self.resident)
        sent = sum(unit.stored_size for unit in dense if unit.recurs and unit not in resident)
        missed = _missed_share(experts, self.device_experts.slots)
        return sent + round(missed * picked_share(experts) * sum(u.stored_size for u in experts))

    @property
    def total(self) -> Budget:
        working = self.scratch + self.companion + self.tile
        working += sum(unit.converted_size for unit in self.converted)
        host = self.host.size(_host_size) + self.host_experts.size(_host_size)
        if self.device is None:
            return Budget(host + working)
        device = self.device.size(_device_size) + self.device_experts.size(_device_size)
        return Budget(host, device + working)


def _missed_share(experts: Sequence[Unit], slots: int) -> float:
    return max(0, 1 - slots / len(experts)) if experts else 0


def _host_size(unit: Unit) -> int:
    return unit.host_layout.size


def _device_size(unit: Unit) -> int:
    return unit.device_layout.size


def _largest(units: Sequence[Unit], size_of: Callable[[Unit], int]) -> int:
    return max(map(size_of, units), default=0)


def ring_size(budget: int, model_size: int) -> int:
    """Enough to keep a fast link busy. What the ring takes cannot be kept, so no more."""
    return min(budget, model_size // 6, max(_USUAL_RING, min(budget // 8, _LARGEST_RING)))


def least(units: Sequence[Unit], *, on_device: bool) -> Allocation:
    """One unit at a time, and nothing kept."""
    size_of = _device_size if on_device else _host_size
    dense, experts = split_experts(units)
    return Allocation(
        Tier(_largest(dense, _host_size)),
        Tier(_largest(dense, _device_size)) if on_device else None,
        host_experts=Tier(_largest(experts, _host_size)),
        device_experts=Tier(_largest(experts, _device_size) if on_device else 0),
        scratch=max((unit.scratch for unit in units), default=0),
        companion=_largest([unit for unit in units if unit.is_companion], size_of),
    )


def keep_all(units: Sequence[Unit], budget: Budget) -> Allocation | None:
    """Keep every weight ready for use, if the budget allows."""
    converted = [unit for unit in units if unit.converted_size]
    plain = [unit for unit in units if not unit.converted_size]
    # The finished weights are counted already; only what comes before them is extra.
    scratch = max((max(0, unit.scratch - unit.converted_size) for unit in converted), default=0)
    for depth in (UNITS_IN_A_RING, 2, 1):
        if budget.device is None:
            host, device = Tier(depth * _largest(converted, _host_size), plain), None
        else:
            host = Tier(depth * _largest(units, _host_size))
            device = Tier(min(depth, 2) * _largest(converted, _device_size), plain)
        if budget.covers((allocation := Allocation(host, device, scratch, 0, converted)).total):
            return allocation
    return None


def keep_some(units: Sequence[Unit], budget: Budget) -> Allocation | None:
    """Stream, and keep the stored bytes of as many units as there is room for."""
    floor = least(units, on_device=budget.device is not None)
    if not budget.covers(floor.total):
        return None
    working = floor.scratch + floor.companion
    dense, experts = split_experts(units)
    device, device_experts, host_room = None, Tier(), budget.host - working
    if budget.device is not None:
        room, host_room = budget.device - working, budget.host
        device, device_experts = _share(room, dense, [], experts, len(experts), _device_size)
    on_device = dict.fromkeys(device.resident if device else ())
    others = [unit for unit in dense if unit not in on_device]
    uncached = len(experts) - device_experts.slots
    host, host_experts = _share(host_room, others, [*on_device], experts, uncached, _host_size)
    return Allocation(
        host, device, floor.scratch, floor.companion, [], host_experts, device_experts
    )


def _share(
    budget: int,
    dense: Sequence[Unit],
    passing: Sequence[Unit],
    experts: Sequence[Unit],
    uncached: int,
    size_of: Callable[[Unit], int],
) -> tuple[Tier, Tier]:
    """What every token uses is worth more than any expert, and an expert more than the rest."""
    if not experts:
        return _divide(budget, dense, passing, size_of), Tier()
    largest, least_dense = _largest(experts, size_of), _largest([*dense, *passing], size_of)
    slot = round_up(
        largest, max(DEVICE_ALIGNMENT, *(unit.host_layout.alignment for unit in experts))
    )
    picks = max(unit.picks for unit in experts)
    wanted = max((picks + 1) * slot, min(_USUAL_EXPERT_RING, budget // 8))
    ring = max(largest, min(wanted, budget // 2, budget - least_dense))
    usual = sum(size_of(unit) for unit in dense if unit.recurs) + least_dense
    room = min(budget - ring, max(usual, budget - ring - uncached * slot))
    tier = _divide(room, dense, passing, size_of)
    slots = min(uncached, (budget - ring - tier.size(size_of)) // slot)
    return tier, Tier(ring, [], slots, slot)


def _divide(
    budget: int, units: Sequence[Unit], passing: Sequence[Unit], size_of: Callable[[Unit], int]
) -> Tier:
    """`passing` units go through the ring once, on their way to the device."""
    every = [*units, *passing]
    usual = [unit for unit in units if unit.recurs]
    rare = [unit for unit in units if not unit.recurs]
    for kept, streamed in (([*units], passing), (usual, [*rare, *passing])):
        spare = budget - sum(map(size_of, kept))
        if spare >= (largest := _largest(streamed, size_of)):
            ring = min(spare, UNITS_IN_A_RING * largest)
            preludes = [unit for unit in rare if unit.use is Use.ONCE and kept is usual]
            return Tier(ring, kept + spread(preludes, spare - ring, size_of))

    largest = _largest(every, size_of)
    ring = min(budget, max(ring_size(budget, sum(map(size_of, every))), 2 * largest))
    kept = spread(usual, budget - ring, size_of)
    return Tier(budget - sum(map(size_of, kept)), kept)

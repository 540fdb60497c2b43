"""What a run will take, from the headers and a few seconds of probing."""

import contextlib
from dataclasses import dataclass

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.common.spread import spread
from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.draft import open_draft
from layerfeed.models.loading.layout import module_tree, place
from layerfeed.models.loading.skeleton import open_skeleton, weights_of
from layerfeed.models.settings import Settings
from layerfeed.models.speculation.costs import usual_gain
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.devices.choice import warn_of_slow_bfloat16
from layerfeed.pipeline.devices.interface import as_current
from layerfeed.pipeline.traffic import Traffic, traffic, traffic_per_token
from layerfeed.pipeline.units import Unit, picked_share, split_experts
from layerfeed.planning.probes import PipelineProbe, Timing, stored_size
from layerfeed.planning.workload import Workload, conversion_seconds, packed_in, weights_in
from layerfeed.storage.location import Location
from layerfeed.weights.partition import Partition
from layerfeed.weights.placement import least_budget

_AMPLE_RING = 1 << 30  # For probing a model that stays in memory, and so has no ring to speak of.


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The memory, traffic and time of a run.

    `stages` has the seconds that "compute", "transfer", "network" and "disk" each work in a pass.
    They overlap, so the pass takes less than their sum.
    """

    model_class: str
    dtype: torch.dtype
    packed: bool
    model_bytes: int
    least: Budget
    allocation: Allocation
    per_token: Traffic
    first_pass: Traffic
    link_bytes_per_second: float
    stages: dict[str, float]
    seconds_per_token: float
    tokens_per_pass: float


@dataclass(frozen=True, kw_only=True)
class _Pass:
    """The units of a typical pass over one token."""

    recurring: list[Unit]  # Every token uses these.
    used: list[Unit]  # The same, and the experts that one token picks.
    streamed: list[Unit]  # Those of `used` that must be read.


@dataclass(frozen=True, kw_only=True)
class _Streaming:
    """How fast units arrive from the source, and from this machine's disk."""

    from_source: Timing
    from_disk: Timing
    link_bytes_per_second: float


def estimate(location: Location, settings: Settings) -> Estimate:
    """Place the weights as opening the model would, and time a sample of the work."""
    with (
        as_current(settings.device),
        contextlib.ExitStack() as cleanup,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        source, side_files, _ = open_with_adapter(location, settings.adapter, cleanup)
        model = open_skeleton(source, side_files, settings)[0]
        warn_of_slow_bfloat16(settings.device, model.dtype)
        tree = module_tree(model, weights_of(model), settings)
        partition, allocation = place(tree, source, settings)

        one_pass = _typical_pass(partition, allocation)
        _, experts = split_experts(partition.units)
        per_token = traffic_per_token(source, partition.units, allocation)
        # A prompt picks most of the experts.
        first_pass = traffic(source, one_pass.recurring + experts, allocation)

        weights = weights_in(partition, one_pass.used)
        workload = Workload(settings.device, weights, allocation.tile, exact=settings.exact)
        stages = _time_device(workload, partition, one_pass, allocation, settings.device)
        # The stand-in is neither quantized nor converted. It gets the bytes that take it as long.
        work_size = stages["compute"] * workload.bytes_per_second()
        draft_seconds = None
        if isinstance(settings.draft, Location):
            draft = open_draft(settings.draft, model, settings, cleanup)[0]
            draft_step = draft.get_memory_footprint() / workload.bytes_per_second()
            further_token = workload.seconds_per_further_token(workload.size)
            draft_seconds = (draft_step, further_token)

        streaming = _time_streaming(
            source,
            one_pass,
            allocation,
            workload,
            work_size,
            read_ahead=settings.read_ahead,
            uses_cache=per_token.cached_bytes > 0,
        )

    size = stored_size(one_pass.streamed)
    from_source = streaming.from_source
    from_disk = streaming.from_disk
    remote_share = per_token.network_bytes / max(1, per_token.total)
    stages["network"] = size * remote_share * from_source.reading
    stages["disk"] = size * (1 - remote_share) * from_disk.reading
    # The disk and the network work at once, but each must wait for the same computing.
    over_network = size * remote_share * from_source.elapsed
    by_faster_way = size * min(from_source.elapsed, from_disk.elapsed)
    seconds = max(over_network, by_faster_way, stages["compute"], stages.get("transfer", 0))
    tokens = 1.0
    if draft_seconds:
        tokens, seconds = usual_gain(seconds, stages["compute"], *draft_seconds)
    return Estimate(
        model_class=type(model).__name__,
        dtype=model.dtype,
        packed=source.packed is not None,
        model_bytes=sum(weight.stored_size for weight in tree.weights),
        least=least_budget(tree, settings.limits),
        allocation=allocation,
        per_token=per_token,
        first_pass=first_pass,
        link_bytes_per_second=streaming.link_bytes_per_second,
        stages=stages,
        seconds_per_token=seconds / tokens,
        tokens_per_pass=tokens,
    )


def _typical_pass(partition: Partition, allocation: Allocation) -> _Pass:
    """Choose the units for one token, taking all experts to be equally likely."""
    recurring = [unit for unit in partition.units if unit.recurs] or partition.units
    _, experts = split_experts(partition.units)
    picked = _some_of(experts, picked_share(experts))
    missed = _some_of(picked, allocation.expert_misses(experts))
    streamed = allocation.streamed(recurring) + missed
    return _Pass(recurring=recurring, used=recurring + picked, streamed=streamed)


def _some_of(units: list[Unit], share: float) -> list[Unit]:
    """That share of the units, evenly spaced."""
    return spread(units, round(share * len(units)), lambda _: 1)


def _time_device(
    workload: Workload,
    partition: Partition,
    one_pass: _Pass,
    allocation: Allocation,
    device: torch.device,
) -> dict[str, float]:
    """Measure the seconds that a pass takes to compute, and to copy to the device."""
    packed = packed_in(partition, one_pass.used)
    plain_size = workload.size - sum(recipe.meta.nbytes for recipe in packed)
    multiplying = plain_size / workload.bytes_per_second() + workload.seconds_for_packed(packed)
    converting = conversion_seconds(partition, one_pass.used, allocation, device)
    stages = {"compute": multiplying + converting}
    if device.type != "cpu":
        dense, experts = split_experts(partition.units)
        copied = allocation.transferred_bytes(dense, experts)
        stages["transfer"] = copied / workload.transfer_bytes_per_second()
    return stages


def _time_streaming(
    source: Source,
    one_pass: _Pass,
    allocation: Allocation,
    workload: Workload,
    work_size: float,
    *,
    read_ahead: bool,
    uses_cache: bool,
) -> _Streaming:
    """Measure reading while the workload computes on `work_size` bytes in each pass."""
    streamed_size = stored_size(one_pass.streamed)

    def compute(unit_size: int) -> None:
        share = unit_size / streamed_size if streamed_size else 0
        workload.run(work_size * share, streamed=True)

    cache = source.detach_cache()  # Planning leaves the real one alone.
    units = one_pass.streamed or one_pass.recurring
    # Some of a Hub model's files may be local, and the network is what needs measuring.
    remote = [unit for unit in units if not source.is_on_disk(unit.reads[0].extent)]
    ring_size = allocation.host.ring if one_pass.streamed else _AMPLE_RING
    probe = PipelineProbe(source, remote or units, ring_size, compute, read_ahead=read_ahead)

    from_source = probe.time_source()
    link_bytes = traffic(source, probe.sample, allocation).total  # Fewer, if it is packed.
    reading_seconds = from_source.reading * stored_size(probe.sample)
    from_disk = from_source
    if cache and uses_cache:
        from_disk = probe.time_cache(cache.folder.nearest_existing(), allocation.host.ring)
    return _Streaming(
        from_source=from_source,
        from_disk=from_disk,
        link_bytes_per_second=link_bytes / reading_seconds,
    )

"""What a run will take, from the headers and a few seconds of probing."""

import contextlib
from dataclasses import dataclass, replace

import torch

from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.draft import open_draft
from layerfeed.models.loading.layout import module_tree, place
from layerfeed.models.loading.skeleton import open_skeleton, weights_of
from layerfeed.models.settings import Settings
from layerfeed.models.speculation.costs import Timing, usual_gain
from layerfeed.models.speculation.pass_bytes import USUAL_OVERLAP, PassBytes
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.devices.choice import warn_of_slow_bfloat16
from layerfeed.pipeline.devices.interface import as_current
from layerfeed.pipeline.guessing import NO_ROOM, obstacle_to_guessing
from layerfeed.pipeline.traffic import PassTraffic, Traffic, pass_traffic, traffic
from layerfeed.planning.contents import bfloat16_share, weights_in
from layerfeed.planning.jobs.device_share import leave_room_for_caches
from layerfeed.planning.jobs.passes import MOST_ACTIVE, Job
from layerfeed.planning.jobs.price import JobPrice, JobPricer, Links
from layerfeed.planning.jobs.unopened import Placement
from layerfeed.planning.stream_timer import StreamTimer
from layerfeed.planning.streams import (
    Routing,
    Stream,
    seconds_if_known_ahead,
    seconds_with_routing,
    stage_seconds,
)
from layerfeed.planning.typical_pass import DeviceTimes, TypicalPass, time_device, typical_pass
from layerfeed.planning.workload import Workload
from layerfeed.quantizing.estimate import bytes_saved_by_int4
from layerfeed.storage.cache.folder import CacheFolder
from layerfeed.storage.location import Location
from layerfeed.weights.placement import least_budget


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The memory, traffic and time of a run.

    `stages` has the seconds that "compute", "transfer", "network" and "disk" each work in a pass
    over one token. They overlap, so that pass, of `plain_seconds`, takes less than their sum.
    `not_kept` is the traffic of all that some token may read, and `per_token` that of one pass.
    `int4_bytes` is the size of a quantized copy, and `free_disk` the room in the cache folder.
    """

    model_class: str
    dtype: torch.dtype
    packed: bool
    bfloat16_share: float
    model_bytes: int
    int4_bytes: int
    free_disk: int
    least: Budget
    allocation: Allocation
    reads_ahead: bool
    lacks_room_to_guess: bool
    per_token: Traffic
    first_pass: Traffic
    not_kept: Traffic
    streams: list[Stream]
    link_bytes_per_second: float
    stages: dict[str, float]
    converting_seconds: float
    plain_seconds: float
    seconds_per_token: float
    tokens_per_pass: float
    job: JobPrice | None

    @property
    def bottleneck(self) -> str:
        return max(self.stages, key=self.stages.__getitem__)


def estimate(location: Location, settings: Settings, job: Job | None = None) -> Estimate:
    """Place the weights as opening the model would, and time a sample of the work.

    With a `job`, they are placed as for a batch, and the job is priced too.
    """
    with (
        as_current(settings.device),
        contextlib.ExitStack() as cleanup,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        source, side_files, adapter = open_with_adapter(location, settings.adapter, cleanup)
        model = open_skeleton(source, side_files, settings, adapter).model
        warn_of_slow_bfloat16(settings.device, model.dtype)
        tree = module_tree(model, weights_of(model), settings)
        if job:
            rows = min(job.rows, MOST_ACTIVE)
            settings = leave_room_for_caches(model, tree, source, settings, rows=rows)
        partition, allocation = place(tree, source, settings)
        placement = Placement(model, settings, partition, allocation)
        # Now, before the probes take memory and set the disk cache aside.
        pricer = JobPricer(job, placement, source) if job else None

        one_pass = typical_pass(partition, allocation)
        missable = one_pass.experts if one_pass.missed_share else []
        per_pass = pass_traffic(source, partition.units, allocation)
        not_kept = traffic(source, one_pass.streamed + missable, allocation)
        # A prompt picks most of the experts.
        first_pass = traffic(source, one_pass.recurring + one_pass.experts, allocation)

        weights = weights_in(partition, one_pass.recurring + one_pass.picked)
        workload = Workload(settings.device, weights, allocation.tile, exact=settings.exact)
        device = time_device(workload, partition, one_pass, allocation, settings.device)
        draft_seconds = None
        if isinstance(settings.draft, Location):
            draft = open_draft(settings.draft, model, settings, cleanup)[0]
            draft_step = draft.get_memory_footprint() / workload.bytes_per_second
            further_token = workload.seconds_per_further_token(workload.size)
            draft_seconds = (draft_step, further_token)

        timer = StreamTimer(source, one_pass, allocation, workload, device, settings)
        dense, experts, link_bytes_per_second = timer.time_streams()
        links = Links(dense, experts, link_bytes_per_second, device.per_copied_byte)
        job_price = pricer.price(workload, links) if pricer else None

    obstacle = obstacle_to_guessing(one_pass.experts, allocation, read_ahead=settings.read_ahead)
    seconds = seconds_if_known_ahead(dense)
    if one_pass.experts:
        routing = _routing(one_pass, device, guesses=obstacle is None)
        experts = experts and replace(experts, size=experts.size * routing.read_share)
        seconds = seconds_with_routing(dense, experts, routing)
    seconds = max(seconds, device.compute, device.transfer)

    streams = [stream for stream in (dense, experts) if stream]
    stages = stage_seconds(streams, compute=device.compute, transfer=device.transfer)
    model_bytes = sum(weight.stored_size for weight in tree.weights)
    found = Estimate(
        model_class=type(model).__name__,
        dtype=model.dtype,
        packed=source.packed is not None,
        bfloat16_share=bfloat16_share(partition, one_pass.streamed + one_pass.picked),
        model_bytes=model_bytes,
        int4_bytes=model_bytes - bytes_saved_by_int4(model),
        free_disk=CacheFolder(settings.cache_dir).free_bytes(),
        least=least_budget(tree, settings.limits),
        allocation=allocation,
        reads_ahead=settings.read_ahead,
        lacks_room_to_guess=obstacle == NO_ROOM,
        per_token=per_pass.of_tokens(1),
        first_pass=first_pass,
        not_kept=not_kept,
        streams=streams,
        link_bytes_per_second=link_bytes_per_second,
        stages=stages,
        converting_seconds=device.converting,
        plain_seconds=seconds,
        seconds_per_token=seconds,
        tokens_per_pass=1.0,
        job=job_price,
    )
    if not draft_seconds:
        return found
    pass_bytes = PassBytes.of(per_pass, partition.units, allocation)
    return _with_draft(found, per_pass, pass_bytes, *draft_seconds)


def _routing(one_pass: TypicalPass, device: DeviceTimes, *, guesses: bool) -> Routing:
    return Routing(
        layers=sum(1 / unit.choices for unit in one_pass.experts),
        picks=max(unit.picks for unit in one_pass.experts),
        missed_share=one_pass.missed_share,
        guesses=guesses,
        shared_seconds=device.shared,
        expert_seconds=max(device.experts, device.expert_transfer),
    )


def _with_draft(
    found: Estimate, per_pass: PassTraffic, pass_bytes: PassBytes, step: float, further_token: float
) -> Estimate:
    """Allow for a good draft. In a mixture, a larger tree of its guesses reads more experts."""
    moving = max(found.stages[name] for name in ("network", "disk", "transfer"))
    plain = Timing(1, found.plain_seconds, found.stages["compute"], moving)
    gain = usual_gain(plain, pass_bytes, step, further_token)
    return replace(
        found,
        per_token=per_pass.of_tokens(USUAL_OVERLAP.random_tokens(gain.size)),
        seconds_per_token=gain.seconds / gain.tokens,
        tokens_per_pass=gain.tokens,
    )

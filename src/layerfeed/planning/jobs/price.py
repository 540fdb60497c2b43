"""What a batch job will take: its passes, each of which reads while it computes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.pipeline.units import split_experts
from layerfeed.planning.jobs.pass_timer import Computing, PassTimer
from layerfeed.planning.jobs.passes import Capacity, Job, Passes, passes_of
from layerfeed.planning.jobs.reads import JobReads
from layerfeed.planning.jobs.unopened import Placement, memory_once_open
from layerfeed.planning.jobs.wide_pass import WidePass
from layerfeed.planning.streams import (
    Routing,
    Stream,
    seconds_if_known_ahead,
    seconds_with_routing,
    stage_seconds,
)
from layerfeed.planning.workload import Workload

# Reading and computing share a CPU's cores and memory, so this much of the shorter is not hidden.
_UNHIDDEN_ON_CPU = 0.25


@dataclass(frozen=True, kw_only=True)
class JobPrice:
    """A whole job, on a model that has just been opened. The bytes are those from the source."""

    rows_at_once: int
    passes: int
    bytes_read: int
    network_bytes: int
    seconds: float
    bottleneck: str


class Links(NamedTuple):
    """The measured ways by which weights reach the device. A stream that is not read is None."""

    dense: Stream | None
    experts: Stream | None
    source_bytes_per_second: float
    seconds_per_copied_byte: float


class JobPricer:
    """Counts a job's passes and bytes when it is made, and times them in `price`."""

    def __init__(self, job: Job, placement: Placement, source: Source) -> None:
        model = placement.model
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise OptionError(
                f"{type(model).__name__} does not generate text from text, so a job cannot be "
                "priced for it. Leave out rows, prompt_tokens and new_tokens."
            )
        self._placement = placement
        self._capacity = Capacity(job, memory_once_open(placement))
        self._capacity.check_one_row_fits()
        self._reads = JobReads(source, placement)

    def price(self, workload: Workload, links: Links) -> JobPrice:
        timer = PassTimer(self._placement, self._capacity, workload)
        return _add_up(self._placement, self._capacity, timer, self._reads, links)


def _add_up(
    placement: Placement, capacity: Capacity, timer: PassTimer, reads: JobReads, links: Links
) -> JobPrice:
    """Add up the passes. The bottleneck is the stage that limits them for the longest."""
    all_passes = passes_of(capacity)
    seconds_limited_by: defaultdict[str, float] = defaultdict(float)
    fetched = reads.once
    pass_seconds = []
    for passes in all_passes:
        wide = WidePass.of(placement, passes.tokens)
        looked_up = reads.of_embeddings(passes)
        stages, seconds = _time_pass(placement, passes, wide, timer.time(passes), links)
        seconds += looked_up.total / links.source_bytes_per_second  # Nothing else can begin.
        seconds_limited_by[max(stages, key=stages.__getitem__)] += passes.count * seconds
        pass_seconds.append(seconds)
        fetched = fetched.plus(reads.of_weights(wide), passes.count).plus(looked_up, passes.count)

    # The first pass also fills the memory and the disk cache.
    first = reads.of_weights(WidePass.of(placement, all_passes[0].tokens))
    first_reading = (reads.once.total + first.total) / links.source_bytes_per_second
    place = "network" if reads.once.network else "disk"
    seconds_limited_by[place] += max(0, first_reading - pass_seconds[0])
    return JobPrice(
        rows_at_once=capacity.rows,
        passes=round(sum(passes.count for passes in all_passes)),
        bytes_read=round(fetched.total),
        network_bytes=round(fetched.network),
        seconds=sum(seconds_limited_by.values()),
        bottleneck=max(seconds_limited_by, key=seconds_limited_by.__getitem__),
    )


def _time_pass(
    placement: Placement, passes: Passes, wide: WidePass, computing: Computing, links: Links
) -> tuple[dict[str, float], float]:
    """The seconds that each stage works in one pass, and those of the pass."""
    dense = links.dense
    experts = links.experts and replace(links.experts, size=wide.experts_read)
    streams = [stream for stream in (dense, experts) if stream]
    copied = wide.transferred + passes.cache_bytes_copied
    transfer = copied * links.seconds_per_copied_byte
    stages = stage_seconds(streams, compute=computing.total, transfer=transfer)
    reading = max(stages["network"], stages["disk"])
    if not all(stream.overlaps for stream in streams):
        return stages, reading + max(computing.total, transfer)

    if experts:
        seconds = seconds_with_routing(dense, experts, _routing(placement, wide, computing))
    else:
        seconds = seconds_if_known_ahead(dense)
    unhidden = 0.0
    if placement.settings.device.type == "cpu":
        unhidden = _UNHIDDEN_ON_CPU * min(reading, computing.total)
    return stages, max(seconds, max(stages.values()) + unhidden)


def _routing(placement: Placement, wide: WidePass, computing: Computing) -> Routing:
    _, experts = split_experts(placement.units)
    return Routing(
        layers=sum(1 / unit.choices for unit in experts),
        picks=round(wide.used_share * max(unit.choices for unit in experts)),
        missed_share=placement.allocation.expert_misses(experts),
        guesses=False,
        shared_seconds=computing.shared,
        expert_seconds=computing.experts,
    )

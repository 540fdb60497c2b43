"""What a run will take, from the headers and a few seconds of probing."""

import contextlib
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.spread import spread
from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.draft import open_draft
from layerfeed.models.loading.layout import module_tree, place
from layerfeed.models.loading.skeleton import open_skeleton, weights_of
from layerfeed.models.settings import Settings
from layerfeed.models.speculation.costs import usual_gain
from layerfeed.pipeline.budget import Allocation, Budget, Tier
from layerfeed.pipeline.devices.choice import warn_of_slow_bfloat16
from layerfeed.pipeline.devices.interface import as_current, synchronize
from layerfeed.pipeline.disk_placement import choose_cached
from layerfeed.pipeline.traffic import Traffic, traffic, traffic_per_token
from layerfeed.pipeline.units import Unit, picked_share, split_experts
from layerfeed.planning.probes import PipelineProbe, Timing, Workload
from layerfeed.storage.location import Location
from layerfeed.weights.partition import Partition
from layerfeed.weights.placement import least_budget
from layerfeed.weights.recipes.evaluation import evaluator_for, scratch_needed
from layerfeed.weights.recipes.graph import Recipe, allocations_of, extents_of
from layerfeed.weights.recipes.rows import rows_of

_CACHED_SAMPLE, _LARGEST_MADE = 128 << 20, 32 << 20


@dataclass(frozen=True)
class Estimate:
    """`stages` has the seconds that each works for a token."""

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


def estimate(location: Location, settings: Settings) -> Estimate:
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
        recurring = [unit for unit in partition.units if unit.recurs] or partition.units
        streamed = allocation.streamed(recurring)
        per_token = traffic_per_token(source, partition.units, allocation)
        experts = split_experts(partition.units)[1]
        first_pass = traffic(source, recurring + experts, allocation)  # A prompt picks most.
        picked = _some_of(experts, picked_share(experts))
        streamed += _some_of(picked, allocation.expert_misses(experts))

        workload, stages = _probe_device(partition, recurring + picked, allocation, settings.device)
        computed = stages["compute"] * workload.bytes_per_second()
        size = sum(unit.stored_size for unit in streamed)
        drafting = None
        if isinstance(settings.draft, Location):
            draft = open_draft(settings.draft, model, settings, cleanup)[0]
            step = draft.get_memory_footprint() / workload.bytes_per_second()
            drafting = step, workload.seconds_per_further_token(int(computed))
        # Some of a Hub model's files may be local, and the network is what needs measuring.
        units = streamed or recurring
        cache = source.detach_cache()
        remote = [unit for unit in units if not source.is_on_disk(unit.reads[0].extent)]
        rehearsal = PipelineProbe(
            source,
            remote or units,
            allocation.host.ring if streamed else 1 << 30,
            lambda part: workload.run(computed * part / size if size else 0, streamed=True),
            read_ahead=settings.read_ahead,
        )
        direct = from_disk = rehearsal.grow()
        stored_share = traffic(source, rehearsal.sample, allocation).total / sum(
            unit.stored_size for unit in rehearsal.sample
        )
        if cache and per_token.cached_bytes:
            from_disk = _rehearse_cached(
                rehearsal, source, allocation, cache.folder.nearest_existing()
            )

    remote_share = per_token.network_bytes / max(1, per_token.total)
    stages["network"] = size * remote_share * direct.reading
    stages["disk"] = size * (1 - remote_share) * from_disk.reading
    # The disk and the network work at once, but each must wait for the same computing.
    overall = max(remote_share * direct.elapsed, min(direct.elapsed, from_disk.elapsed))
    tokens, seconds = 1.0, max(size * overall, stages["compute"], stages.get("transfer", 0))
    if drafting:
        tokens, seconds = usual_gain(seconds, stages["compute"], *drafting)
    return Estimate(
        model_class=type(model).__name__,
        dtype=model.dtype,
        packed=source.packed is not None,
        model_bytes=sum(weight.stored_size for weight in tree.weights),
        least=least_budget(tree, settings.limits),
        allocation=allocation,
        per_token=per_token,
        first_pass=first_pass,
        link_bytes_per_second=stored_share / direct.reading,
        stages=stages,
        seconds_per_token=seconds / tokens,
        tokens_per_pass=tokens,
    )


def _some_of(units: list[Unit], share: float) -> list[Unit]:
    return spread(units, round(share * len(units)), lambda _: 1)


def _probe_device(
    partition: Partition, recurring: list[Unit], allocation: Allocation, device: torch.device
) -> tuple[Workload, dict[str, float]]:
    """The seconds that a token takes to compute, and to copy to the device."""
    wanted = set(recurring)
    dense, experts = map(set, split_experts(recurring))
    used = [w.recipe.meta for w, pieces in partition.pieces.items() if pieces[0].unit in dense]
    used += [p.recipe.meta[0] for unit in experts for p in partition.pieces_of_unit[unit]]
    size = sum(meta.nbytes for meta in used)
    matrices = [meta for meta in used if meta.ndim > 1 and meta.is_floating_point()]
    matrices.sort(key=torch.Tensor.numel)
    typical = matrices[len(matrices) * 2 // 3] if matrices else torch.empty(64, 64)
    workload = Workload(device, typical, size)
    stages = {"compute": size / workload.bytes_per_second()}
    made = [p for u in wanted - set(allocation.converted) for p in partition.pieces_of_unit[u]]
    stages["compute"] += _seconds_to_make([piece.recipe for piece in made], device)
    if device.type != "cpu":
        sent = allocation.transferred_bytes(*split_experts(partition.units))
        stages["transfer"] = sent / workload.transfer_bytes_per_second()
    return workload, stages


def _seconds_to_make(recipes: list[Recipe], device: torch.device) -> float:
    """Casting, stacking and expanding, timed on the first rows of a large weight, all zeros."""
    if not (recipes := [recipe for recipe in recipes if allocations_of(recipe)]):
        return 0
    sample = sorted(recipes, key=lambda recipe: recipe.meta.nbytes)[len(recipes) * 3 // 4]
    if sample.meta.nbytes > _LARGEST_MADE:
        rows = max(1, len(sample.meta) * _LARGEST_MADE // sample.meta.nbytes)
        sample = rows_of(sample, 0, rows) or sample
    zeros = {e: torch.zeros(e.size, dtype=torch.uint8, device=device) for e in extents_of(sample)}
    size = sum(map(scratch_needed, allocations_of(sample)))
    scratch, times = torch.empty(size, dtype=torch.uint8, device=device), []
    evaluator = evaluator_for([sample], device)
    synchronize(device)
    for _ in range(5):
        began = time.perf_counter()
        evaluator(zeros.__getitem__, device, scratch)(sample)
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times) * sum(sum(allocations_of(recipe)) for recipe in recipes) / size


def _rehearse_cached(
    rehearsal: PipelineProbe, source: Source, allocation: Allocation, folder: Path
) -> Timing:
    """Through a cache of its own, on the same disk, which goes afterwards."""
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix="layerfeed-probe-") as temporary:
            nothing_kept = Allocation(Tier(allocation.host.ring), None)
            rehearsal.shorten(_CACHED_SAMPLE)
            choose_cached(
                source, rehearsal.sample, nothing_kept, 2 * _CACHED_SAMPLE, temporary, warn=False
            )
            assert source.cache
            source.cache.claim()
            rehearsal.repeat()
            rehearsal.repeat()  # The first direct read of a new file flushes it.
            return sorted(rehearsal.repeat() for _ in range(9))[4]
    except OSError as error:
        raise OptionError(
            f"Cannot write in {folder}: {error.strerror}. Pass another cache_dir."
        ) from None

"""What a run will take, from the headers and a few seconds of probing."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from layerfeed._errors import OptionError
from layerfeed.models.fitting import least_budget
from layerfeed.models.opening import open_skeleton, place
from layerfeed.models.partition import Tree
from layerfeed.models.settings import Settings
from layerfeed.models.side_files import open_source
from layerfeed.models.weights import find_weights
from layerfeed.pipeline import probes
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.traffic import Traffic, traffic
from layerfeed.pipeline.units import Unit
from layerfeed.storage._registry import Location
from layerfeed.storage._source import Source

# transformers runs about this many small operations for each weight of a decoder.
_OPERATIONS_PER_WEIGHT = 25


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
    link: probes.Link
    stages: dict[str, float]
    seconds_per_token: float


def estimate(location: Location, settings: Settings) -> Estimate:
    with contextlib.ExitStack() as cleanup, torch.inference_mode(False), torch.no_grad():
        source, side_files = open_source(location, cleanup)
        model = open_skeleton(source, side_files, settings)
        weights = find_weights(model)
        tree = Tree(model, weights)
        partition, allocation = place(model, weights, source, settings)
        recurring = [unit for unit in partition.units if unit.recurs]
        streamed = allocation.streamed(recurring)
        per_token = traffic(source, streamed, allocation)
        first_pass = traffic(source, recurring, allocation)

        cache, source.cache = (
            source.cache,
            None,
        )  # The probe measures the source, and keeps nothing.
        ring = allocation.host.ring if streamed else 1 << 30
        link = probes.probe_link(source, _remote_first(source, streamed or recurring), ring)
        stages = {
            "network": per_token.network_bytes / link.bytes_per_second,
            "disk": per_token.local_bytes / link.bytes_per_second,
        }
        if cache and per_token.cached_bytes:
            stages["disk"] += per_token.cached_bytes / _probe_cache(cache.folder.nearest_existing())

    pieces = partition.pieces
    used = [w.recipe.meta for w in tree.weights if (unit := pieces[w][0].unit) and unit.recurs]
    used = used or [weight.recipe.meta for weight in tree.weights]
    typical = sorted(used, key=torch.Tensor.numel)[len(used) * 3 // 4]
    shape = (typical.numel() // typical.shape[-1], typical.shape[-1])
    size = sum(meta.nbytes for meta in used)
    speeds = probes.probe_device(settings.device, model.dtype, shape, size)
    converted = set(allocation.converted)
    stages["compute"] = (
        size / speeds.multiply_bytes_per_second
        + sum(u.scratch for u in recurring if u not in converted) / speeds.copy_bytes_per_second
        + len(used) * _OPERATIONS_PER_WEIGHT * speeds.seconds_per_operation
    )
    if speeds.transfer_bytes_per_second:
        resident = set(allocation.resident)
        sent = sum(unit.stored_size for unit in recurring if unit not in resident)
        stages["transfer"] = sent / speeds.transfer_bytes_per_second
    # Receiving and unpacking take the same cores as computing.
    fetched = (
        per_token.network_bytes
        + per_token.local_bytes
        + per_token.cached_bytes * bool(source.packed)
    )
    reading_cpu = fetched * link.cpu_seconds_per_byte / (os.cpu_count() or 1)
    stages["compute"] += reading_cpu if settings.device.type == "cpu" else 0

    return Estimate(
        model_class=type(model).__name__,
        dtype=model.dtype,
        packed=source.packed is not None,
        model_bytes=sum(weight.stored_size for weight in tree.weights),
        least=least_budget(tree, on_device=settings.device.type != "cpu", exact=settings.exact),
        allocation=allocation,
        per_token=per_token,
        first_pass=first_pass,
        link=link,
        stages=stages,
        seconds_per_token=_overlapped(stages, _depth(streamed, allocation, settings)),
    )


def _remote_first(source: Source, units: list[Unit]) -> list[Unit]:
    """Some of a Hub model's files may be local, and the network is what needs measuring."""
    return [unit for unit in units if not source.is_on_disk(unit.spans[0].extent)] or units


def _probe_cache(folder: Path) -> float:
    try:
        return probes.probe_disk(folder)
    except OSError as error:
        raise OptionError(
            f"Cannot write in {folder}: {error.strerror}. Pass another cache_dir."
        ) from None


def _depth(streamed: list[Unit], allocation: Allocation, settings: Settings) -> float:
    """How many units the ring holds."""
    if not streamed:
        return math.inf
    largest = max(unit.host.size for unit in streamed)
    return allocation.host.ring // largest if settings.read_ahead else 1


def _overlapped(stages: dict[str, float], depth: float) -> float:
    """With room for one unit the stages take turns. With more, the slowest hides the rest."""
    slowest = max(stages.values())
    return slowest + (sum(stages.values()) - slowest) / depth**2

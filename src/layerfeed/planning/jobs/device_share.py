"""How much of a GPU the weights keep during a batch, when `device_memory` is "auto".

Memory that the weights give up holds the caches of more rows, which then share each pass. But each
pass then copies more weights, and may read more. Nothing is timed here: the two are weighed at
usual speeds, so that the same machine always gets the same budget.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedModel

from layerfeed.checkpoint.source import Source
from layerfeed.models.settings import Settings
from layerfeed.pipeline.devices.free_memory import free_bytes
from layerfeed.planning.jobs.passes import Capacity, Job
from layerfeed.planning.jobs.unopened import Placement, memory_once_open
from layerfeed.planning.jobs.wide_pass import WidePass
from layerfeed.weights.module_tree import ModuleTree
from layerfeed.weights.placement import Limit, fit

log = logging.getLogger("layerfeed")
_PROMPT_TOKENS = 750
_NEW_TOKENS = 250
_LEAST_SHARE_OF_FREE = 0.25
_STEPS = 4  # Placing a large model takes a while, so only a few budgets are tried.
_WORTHWHILE_GAIN = 1.1
# Bytes a second.
_USUAL_TRANSFER = 12e9
_USUAL_DISK = 2e9
_USUAL_NETWORK = 0.5e9


class _Choice(NamedTuple):
    """What a batch would do with these settings."""

    settings: Settings
    rows_in_a_pass: float
    rows_per_second: float
    lacks_room: bool  # For some rows, or for the part of their caches that waits on the host.


def leave_room_for_caches(
    model: PreTrainedModel, tree: ModuleTree, source: Source, settings: Settings, *, rows: int
) -> Settings:
    """The settings with an automatic `device_memory` lowered, if that many rows then run faster."""
    limit = settings.limits.device
    if limit is None or limit.explicit or limit.size == "min":
        return settings

    def place(size: int) -> Placement:
        limits = replace(settings.limits, device=Limit(size, explicit=False))
        partition, allocation = fit(tree, limits)
        return Placement(model, replace(settings, limits=limits), partition, allocation)

    least = int(free_bytes(settings.device) * _LEAST_SHARE_OF_FREE)
    if limit.size <= least:
        return settings
    usual = place(limit.size)
    if not WidePass.of(usual, rows).transferred:
        return settings  # The model fits, and a pass costs little however few rows share it.

    choices = [_weigh(usual, source, rows)]
    for step in range(1, _STEPS + 1):
        if not choices[-1].lacks_room:
            break
        size = limit.size - (limit.size - least) * step // _STEPS
        choices.append(_weigh(place(size), source, rows))
    best = max(choices, key=lambda choice: choice.rows_per_second)
    if best.rows_per_second < _WORTHWHILE_GAIN * choices[0].rows_per_second:
        return settings
    log.info(
        "The weights keep less of the device, so that about %.0f rows share a pass, and not %.0f.",
        best.rows_in_a_pass,
        choices[0].rows_in_a_pass,
    )
    return best.settings


def _weigh(placement: Placement, source: Source, rows: int) -> _Choice:
    job = Job(rows, _PROMPT_TOKENS, _NEW_TOKENS)
    capacity = Capacity(job, memory_once_open(placement))
    together = min(rows, capacity.fitting_rows)
    one_pass = WidePass.of(placement, max(1, together))
    from_host = capacity.cache_bytes_copied(together)
    copying = (one_pass.transferred + from_host) / _USUAL_TRANSFER
    reading = _reading_seconds(one_pass.read, placement, source)
    lacks_room = together < rows or from_host > 0
    return _Choice(placement.settings, together, together / max(copying, reading), lacks_room)


def _reading_seconds(size: float, placement: Placement, source: Source) -> float:
    disk_cache = placement.settings.disk_cache
    extents = (read.extent for unit in placement.units for read in unit.reads)
    if disk_cache == "auto" or all(map(source.is_on_disk, extents)):
        return size / _USUAL_DISK
    cached = min(size, disk_cache)
    return max(cached / _USUAL_DISK, (size - cached) / _USUAL_NETWORK)

"""From a source to a running model."""

import contextlib
import logging
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.adapter import apply_adapter, open_with_adapter
from layerfeed.models.loading.draft import load_draft
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.loading.layout import module_tree, place
from layerfeed.models.loading.skeleton import open_skeleton
from layerfeed.models.running import patches
from layerfeed.models.running.experts import route_experts
from layerfeed.models.running.extensions import copy_weights_for_extensions
from layerfeed.models.running.feed import Feed
from layerfeed.models.running.logits import make_head_deferrable
from layerfeed.models.running.module_state import ModuleState
from layerfeed.models.settings import Settings
from layerfeed.models.speculation.speculator import Speculation
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.choice import open_device, warn_of_slow_bfloat16
from layerfeed.pipeline.devices.free_memory import free_bytes, is_out_of_memory
from layerfeed.pipeline.devices.interface import as_current
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.traffic import traffic_per_token
from layerfeed.storage.location import Location
from layerfeed.weights.partition import Partition
from layerfeed.weights.provider import WeightProvider, WeightState
from layerfeed.weights.specs import Piece, WeightSpec, find_weights, replace_placeholders
from layerfeed.weights.streamed import Streamed

log = logging.getLogger("layerfeed")


def open_model(location: Location, settings: Settings) -> PreTrainedModel:
    with (
        as_current(settings.device),
        contextlib.ExitStack() as on_failure,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        source, side_files, adapter = open_with_adapter(location, settings.adapter, on_failure)
        model, stored, checkpoint = open_skeleton(source, side_files, settings)
        weights = find_weights(model)
        draft = None
        if isinstance(settings.draft, Location):
            draft = load_draft(settings.draft, model, side_files, settings)
        tree = module_tree(model, weights, settings)
        partition, allocation = place(tree, source, _leaving_room_for(draft, settings))
        if source.cache:
            source.cache.claim()
        pipeline = _open_pipeline(source, partition, allocation, settings)
        on_failure.callback(pipeline.close)
        provider = WeightProvider(
            pipeline, partition.pieces_of_unit, settings.device, exact=settings.exact
        )
        _install(model, weights, partition, provider)
        route_experts(tree.expert_layers, partition.experts, pipeline, exact=settings.exact)
        if adapter:
            apply_adapter(adapter, model)
        make_head_deferrable(model)
        if settings.device.type == "cuda":
            copy_weights_for_extensions(model)
        module_state = ModuleState(model)
        pipeline.module_state = weakref.ref(module_state)  # The finalizer must not hold the model.
        feed = Feed(
            provider,
            side_files,
            module_state,
            Fingerprint.of(stored, checkpoint, adapter),
            trust_remote_code=settings.trust_remote_code,
            profile=settings.profile,
        )
        remote_bytes = traffic_per_token(source, partition.units, allocation).network_bytes
        if draft or settings.draft == "lookup":
            feed._speculation = Speculation(
                draft, pipeline, is_remote=remote_bytes > 0, exact=settings.exact
            )
        patches.attach(model, feed)
        on_failure.pop_all()
    warn_of_slow_bfloat16(settings.device, model.dtype)
    if remote_bytes:
        log.warning(
            "%s of %s will be read over the network again for every token, and a bucket may "
            "charge for each byte. To read less, raise host_memory or disk_cache.",
            format_size(remote_bytes),
            source.loop.label,
        )
    return model


def _open_pipeline(
    source: Source, partition: Partition, allocation: Allocation, settings: Settings
) -> Pipeline:
    device = settings.device
    free = free_bytes(device)
    try:
        return Pipeline(
            source,
            partition.units,
            allocation,
            open_device(device),
            read_ahead=settings.read_ahead,
            progress=settings.progress,
        )
    except RuntimeError as error:
        if device.type == "cpu" or not is_out_of_memory(error):
            raise
    # Raised out here, so that no traceback keeps what had been allocated.
    raise OptionError(
        f"The weights would take {format_size(allocation.total.device or 0)} on {device}, where "
        f"{format_size(free)} is free. Pass a smaller device_memory, or free some memory there."
    )


def _install(
    model: PreTrainedModel,
    weights: dict[int, WeightSpec],
    partition: Partition,
    provider: WeightProvider,
) -> None:
    def streamed(found: WeightSpec) -> torch.Tensor:
        pieces = partition.pieces.get(found) or [Piece(found.recipe)]
        return Streamed.of(WeightState(provider, found, pieces))

    replace_placeholders(model, weights, streamed, provider.device)
    for name, piece in partition.entries.items():
        if isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.ModuleList):
            model.get_submodule(name).register_forward_pre_hook(partial(provider.wait_at, piece))


def _leaving_room_for(draft: Any, settings: Settings) -> Settings:
    """An automatic budget was worked out before the draft took its memory."""
    if draft is None:
        return settings
    return replace(settings, limits=settings.limits.leaving(draft.get_memory_footprint()))

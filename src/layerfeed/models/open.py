"""From a source to a running model. `open_model` lists the steps in order."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models import compat
from layerfeed.models.experts.routing import route_experts
from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.apply_adapter import apply_adapter
from layerfeed.models.loading.draft import load_draft
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.loading.layout import module_tree, place
from layerfeed.models.loading.skeleton import open_skeleton, weights_of
from layerfeed.models.running import patches
from layerfeed.models.running.extensions import copy_weights_for_extensions
from layerfeed.models.running.logits import make_head_deferrable
from layerfeed.models.running.runtime import Runtime
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.settings import Settings
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.choice import open_device, warn_of_slow_bfloat16
from layerfeed.pipeline.devices.free_memory import free_bytes
from layerfeed.pipeline.devices.interface import Device, as_current
from layerfeed.pipeline.disk_placement import claim_cache
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.traffic import pass_traffic
from layerfeed.storage.location import Location
from layerfeed.weights.autograd import untracked
from layerfeed.weights.compat import is_out_of_memory
from layerfeed.weights.converter import Converter
from layerfeed.weights.install import install_streamed
from layerfeed.weights.kernels.upcast import IsFaster, is_faster_here
from layerfeed.weights.module_tree import ModuleTree
from layerfeed.weights.partition import Partition
from layerfeed.weights.provider import WeightProvider

if TYPE_CHECKING:
    from layerfeed.models.speculation.policy import DraftPolicy

log = logging.getLogger("layerfeed")
OpenDevice = Callable[[torch.device], Device | None]
ReviseLimits = Callable[[PreTrainedModel, ModuleTree, Source, Settings], Settings]


def open_model(
    location: Location,
    settings: Settings,
    *,
    open_device: OpenDevice = open_device,
    draft_policy: "DraftPolicy | None" = None,
    upcast_is_faster: IsFaster = is_faster_here,
    revise_limits: ReviseLimits | None = None,
    network_warning: str = "will be read over the network again for every token",
) -> StreamedModel:
    """Build the model from its headers, and connect its weights to a pipeline.

    `open_device` makes what copies weights to the accelerator. `draft_policy` can give a draft
    a cost model of the caller's. `upcast_is_faster` decides which 16-bit products run in float32.
    `revise_limits` may change the budgets, once the model's sizes are known. `network_warning`
    goes into the warning about the weights that stay remote.
    """
    location = replace(location, for_offline_use=bool(settings.disk_cache))
    with as_current(settings.device), contextlib.ExitStack() as on_failure, untracked():
        # A model in which each weight is a recipe.
        source, side_files, adapter = open_with_adapter(location, settings.adapter, on_failure)
        model, stored_config, checkpoint, _ = open_skeleton(source, side_files, settings, adapter)
        weights = weights_of(model)
        can_draft = settings.draft is not None and compat.can_use_drafts()
        draft = None
        if can_draft and isinstance(settings.draft, Location):
            draft = load_draft(settings.draft, model, side_files, settings)
        if draft is not None:
            limits = settings.limits.leaving(draft.get_memory_footprint())
            settings = replace(settings, limits=limits)

        # Its units, where each will be, and the pipeline that brings them.
        tree = module_tree(model, weights, settings)
        if revise_limits:
            settings = revise_limits(model, tree, source, settings)
        partition, allocation = place(tree, source, settings)
        fingerprint = Fingerprint.of(stored_config, checkpoint, adapter)
        claim_cache(source, side_files, fingerprint.samples)
        converter = Converter(partition.pieces_of_unit, settings.device)
        pipeline = _open_pipeline(source, partition, allocation, converter, settings, open_device)
        on_failure.callback(pipeline.close)
        provider = WeightProvider(
            pipeline, converter, exact=settings.exact, upcast_is_faster=upcast_is_faster
        )

        # The changes to its modules.
        install_streamed(model, weights, partition, provider)
        route_experts(model, tree.expert_layers, partition.experts, pipeline, exact=settings.exact)
        if adapter:
            apply_adapter(adapter, model)
        make_head_deferrable(model)
        if settings.device.type == "cuda":
            copy_weights_for_extensions(model)

        traffic = pass_traffic(source, partition.units, allocation)
        remote_bytes = traffic.of_tokens(1).network_bytes
        speculator = None
        if draft or (can_draft and settings.draft == "lookup"):
            # Only now, so that nothing in it can break a model without a draft.
            from layerfeed.models.speculation.speculator import Speculator

            speculator = Speculator(
                draft, pipeline, draft_policy, traffic=traffic, exact=settings.exact
            )
        runtime = Runtime(model, provider, side_files, fingerprint, speculator, settings)
        streamed = patches.attach(model, runtime)
        on_failure.pop_all()

    warn_of_slow_bfloat16(settings.device, model.dtype)
    if remote_bytes:
        log.warning(
            "%s of %s %s, and a bucket may charge for each byte. To read less, raise host_memory "
            "or disk_cache.",
            format_size(remote_bytes),
            source.loop.label,
            network_warning,
        )
    return streamed


def _open_pipeline(
    source: Source,
    partition: Partition,
    allocation: Allocation,
    converter: Converter,
    settings: Settings,
    open_device: OpenDevice,
) -> Pipeline:
    """Take the memory, or say that the device has too little."""
    device = settings.device
    free = free_bytes(device)
    try:
        return Pipeline(
            source,
            partition.units,
            allocation,
            open_device(device),
            convert=converter.convert,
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

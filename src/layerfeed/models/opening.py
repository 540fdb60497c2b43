"""From a source to a running model."""

import contextlib
import logging
import weakref
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed._sizes import format_size
from layerfeed.models import facade
from layerfeed.models.adapter import apply_adapter, open_with_adapter
from layerfeed.models.architecture import find_architecture
from layerfeed.models.call_state import CallState
from layerfeed.models.experts import route_experts
from layerfeed.models.feed import Feed
from layerfeed.models.fingerprint import Fingerprint
from layerfeed.models.fitting import fit
from layerfeed.models.logits import make_head_deferrable
from layerfeed.models.partition import Partition, Tree
from layerfeed.models.recording import Placeholder
from layerfeed.models.settings import Settings
from layerfeed.models.side_files import SideFiles
from layerfeed.models.skeleton import build_skeleton
from layerfeed.models.streamed import Streamed
from layerfeed.models.supply import Supply, Weight, read_now
from layerfeed.models.weights import Found, Piece, find_weights, tensor_slots
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.device import open_device
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.reader import Reader
from layerfeed.pipeline.traffic import choose_cached, traffic_per_token
from layerfeed.storage._checkpoint import (
    Checkpoint,
    read_checkpoint,
    read_config,
    weight_file_names,
)
from layerfeed.storage._registry import Location
from layerfeed.storage._source import Source

log = logging.getLogger("layerfeed")


def open_model(location: Location, settings: Settings) -> PreTrainedModel:
    with contextlib.ExitStack() as on_failure, torch.inference_mode(False), torch.no_grad():
        source, side_files, adapter = open_with_adapter(location, settings.adapter, on_failure)
        model, stored, checkpoint = open_skeleton(source, side_files, settings)
        weights = find_weights(model)
        tree = Tree(model, weights, settings)
        partition, allocation = place(tree, source, settings)
        if source.cache:
            source.cache.claim()
        pipeline = Pipeline(
            source,
            partition.units,
            allocation,
            open_device(settings.device),
            read_ahead=settings.read_ahead,
            progress=settings.progress,
        )
        on_failure.callback(pipeline.close)
        supply = Supply(pipeline, partition.pieces_of_unit, settings.device, exact=settings.exact)
        _install(model, weights, partition, supply)
        route_experts(tree.expert_layers, partition.experts, pipeline, exact=settings.exact)
        for name, piece in partition.entries.items():
            if isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.ModuleList):
                model.get_submodule(name).register_forward_pre_hook(partial(supply.wait_at, piece))
        if adapter:
            apply_adapter(adapter, model)
        make_head_deferrable(model)
        call_state = CallState(model)
        pipeline.call_state = weakref.ref(call_state)  # The finalizer must not hold the model.
        feed = Feed(
            supply,
            side_files,
            call_state,
            Fingerprint.of(stored, checkpoint, adapter),
            trust_remote_code=settings.trust_remote_code,
            profile=settings.profile,
        )
        facade.attach(model, feed)
        on_failure.pop_all()
    if size := traffic_per_token(source, partition.units, allocation).network_bytes:
        log.warning(
            "%s of %s will be read over the network again for every token, and a bucket may "
            "charge for each byte. To read less, raise host_memory or disk_cache.",
            format_size(size),
            source.loop.label,
        )
    return model


def open_skeleton(
    source: Source, side_files: SideFiles, settings: Settings
) -> tuple[PreTrainedModel, dict[str, Any], Checkpoint]:
    """The model, and the config and the headers that it was built from."""
    loop = source.loop
    stored = loop.run(read_config(source.files, loop.label))
    architecture = find_architecture(
        stored,
        side_files,
        settings.overrides,
        trust_remote_code=settings.trust_remote_code,
        option_names=settings.option_names,
    )
    names = weight_file_names(stored, settings.variant, settings.use_safetensors)
    checkpoint = loop.run(read_checkpoint(source.files, loop.label, names))
    if not source.packed:
        side_files.witness = checkpoint.files[0]
    model = build_skeleton(architecture, checkpoint, partial(read_now, Reader(source)), settings)
    model.name_or_path = model.config.name_or_path = loop.label
    return model, stored, checkpoint


def place(tree: Tree, source: Source, settings: Settings) -> tuple[Partition, Allocation]:
    """Decide what the device, the host and the disk will keep. Nothing is taken yet."""
    partition, allocation = fit(tree, settings)
    if settings.disk_cache:
        choose_cached(source, partition.units, allocation, settings.disk_cache, settings.cache_dir)
    return partition, allocation


def _install(
    model: PreTrainedModel, weights: dict[int, Found], partition: Partition, supply: Supply
) -> None:
    """Put a streamed tensor in the place of each placeholder, and move the rest to the device."""
    installed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for table, name, old in tensor_slots(module):
            if id(old) not in installed:
                new = old.detach()
                if found := weights.get(id(old)):
                    pieces = partition.pieces.get(found) or [Piece(found.recipe)]
                    new = Streamed.of(Weight(supply, found, pieces))
                    new = new.t() if found.is_transposed else new
                elif not new.is_meta:
                    new = new.to(supply.device)
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, requires_grad=False)
                installed[id(old)] = old, new  # Holding `old` keeps its id from being reused.
            table[name] = installed[id(old)][1]
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Placeholder):  # Derived from a weight while loading.
                known = installed.get(id(value))
                real = (
                    known[1] if known else value.cell.read_now([value.recipe])[0].to(supply.device)
                )
                vars(module)[name] = real

"""From a source to a running model."""

import contextlib
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed._sizes import format_size
from layerfeed.models import facade
from layerfeed.models.architecture import find_architecture
from layerfeed.models.feed import Feed
from layerfeed.models.fitting import Limit, fit
from layerfeed.models.partition import Partition, Tree
from layerfeed.models.recipes import Recipe
from layerfeed.models.recording import Placeholder
from layerfeed.models.side_files import SideFiles
from layerfeed.models.skeleton import build_skeleton
from layerfeed.models.streamed import Streamed
from layerfeed.models.supply import Supply, Weight, read_now
from layerfeed.models.weights import Found, Piece, find_weights, tensor_slots
from layerfeed.pipeline.device import open_device
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.reader import Reader
from layerfeed.storage._checkpoint import (
    check_relative,
    read_checkpoint,
    read_config,
    weight_file_names,
)
from layerfeed.storage._loop import StoreLoop
from layerfeed.storage._protocol import LocalFile
from layerfeed.storage._registry import Location

log = logging.getLogger("layerfeed")


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: torch.device
    dtype: torch.dtype | str
    host_memory: Limit
    device_memory: Limit | None
    exact: bool
    progress: bool
    trust_remote_code: bool
    read_ahead: bool
    profile: bool
    variant: str | None
    use_safetensors: bool | None
    load_options: dict[str, Any]
    overrides: dict[str, Any]
    option_names: list[str] = field(default_factory=list)


def open_model(location: Location, settings: Settings) -> PreTrainedModel:
    with contextlib.ExitStack() as on_failure, torch.inference_mode(False), torch.no_grad():
        loop = StoreLoop(location)
        on_failure.callback(loop.close)
        side_files = SideFiles(loop)
        on_failure.callback(side_files.remove)

        model = _open_skeleton(loop, side_files, settings)
        weights = find_weights(model)
        partition, allocation = fit(
            Tree(model, weights), settings.host_memory, settings.device_memory, exact=settings.exact
        )
        pipeline = Pipeline(
            loop,
            partition.units,
            allocation,
            open_device(settings.device),
            read_ahead=settings.read_ahead,
            progress=settings.progress,
        )
        on_failure.callback(pipeline.close)
        supply = Supply(pipeline, partition.pieces_of_unit, settings.device, exact=settings.exact)
        _install(model, weights, partition, supply)
        feed = Feed(
            supply,
            side_files,
            trust_remote_code=settings.trust_remote_code,
            profile=settings.profile,
        )
        facade.attach(model, feed)
        on_failure.pop_all()
    _warn_of_remote_reads(pipeline, settings)
    return model


def _open_skeleton(loop: StoreLoop, side_files: SideFiles, settings: Settings) -> PreTrainedModel:
    stored = loop.run(read_config(loop.store, loop.label))
    architecture = find_architecture(
        stored,
        side_files,
        settings.overrides,
        trust_remote_code=settings.trust_remote_code,
        option_names=settings.option_names,
    )
    names = weight_file_names(settings.variant, settings.use_safetensors)
    if explicit := stored.get("transformers_weights"):
        names = [check_relative(explicit, "config.json")]
    checkpoint = loop.run(read_checkpoint(loop.store, loop.label, names))
    reader = Reader(loop)

    def read_one(recipe: Recipe) -> torch.Tensor:
        return read_now(reader, [recipe])[0]

    model = build_skeleton(
        architecture, checkpoint, read_one, settings.dtype, settings.load_options
    )
    model.name_or_path = model.config.name_or_path = loop.label
    return model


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
                real = known[1] if known else value.cell.read_now(value.recipe).to(supply.device)
                vars(module)[name] = real


def _warn_of_remote_reads(pipeline: Pipeline, settings: Settings) -> None:
    spans = (span.extent for unit in pipeline.streamed for span in unit.spans)
    if size := sum(extent.size for extent in spans if not isinstance(extent.file, LocalFile)):
        log.warning(
            "%s of %s will be read over the network again for every token, and a bucket may "
            "charge for each byte. To read less, raise host_memory.",
            format_size(size),
            pipeline.loop.label,
        )

"""Deciding how a model is cut into units, and where each is kept. No memory is taken yet."""

import contextlib

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.source import Source
from layerfeed.common.collector import collector_paused
from layerfeed.models.experts.layers import find_expert_layers
from layerfeed.models.settings import Settings
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.disk_placement import choose_cached
from layerfeed.weights.module_tree import ModuleTree
from layerfeed.weights.partition import Partition
from layerfeed.weights.placement import fit
from layerfeed.weights.specs import WeightSpec


@collector_paused()
def module_tree(
    model: PreTrainedModel, weights: dict[int, WeightSpec], settings: Settings
) -> ModuleTree:
    expert_layers = find_expert_layers(model, weights, settings)
    return ModuleTree(model, weights, expert_layers, _modules_run_once(model))


@collector_paused()
def place(tree: ModuleTree, source: Source, settings: Settings) -> tuple[Partition, Allocation]:
    """Decide what the device, the host and the disk will keep."""
    partition, allocation = fit(tree, settings.limits)
    if settings.disk_cache:
        choose_cached(source, partition.units, allocation, settings.disk_cache, settings.cache_dir)
    return partition, allocation


def _modules_run_once(model: PreTrainedModel) -> set[torch.nn.Module]:
    """The encoders and towers that `generate` runs once, before its first token."""
    if not model.can_generate():
        return set()
    encoders = []
    for modality in ("image", "audio"):
        with contextlib.suppress(TypeError, AttributeError):  # Some models have their own lookup.
            encoders.append(model.get_encoder(modality))
    if model.config.is_encoder_decoder:
        with contextlib.suppress(TypeError, AttributeError):
            encoders.append(model.get_encoder())
    modules: set[torch.nn.Module] = set()
    for encoder in encoders:
        # A model without such an encoder answers with itself.
        if isinstance(encoder, torch.nn.Module) and encoder not in (model, model.base_model):
            modules.update(encoder.modules())
    return modules

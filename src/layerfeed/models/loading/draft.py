"""A draft model, loaded whole from any store."""

import contextlib
import dataclasses
import logging

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import open_source
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.skeleton import open_skeleton, weights_of
from layerfeed.models.loading.tokenizer import load_preprocessor
from layerfeed.models.running.attention import keep_attention_fused
from layerfeed.models.settings import Settings
from layerfeed.pipeline.devices.free_memory import free_bytes
from layerfeed.pipeline.reader import Reader
from layerfeed.storage.location import Location
from layerfeed.weights.install import replace_placeholders
from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.specs import WeightSpec

log = logging.getLogger("layerfeed")
_READ_AT_ONCE = 128 << 20
_SAME_TOKENS = 0.95


def open_draft(
    location: Location, model: PreTrainedModel, settings: Settings, cleanup: contextlib.ExitStack
) -> tuple[PreTrainedModel, Reader, SideFiles]:
    """Build the draft's skeleton. The options that describe the main model do not apply to it."""
    own = dataclasses.replace(
        settings,
        dtype=model.dtype,
        auto_class=None,
        quantization={},
        dequantize=False,
        load_options={},
        overrides={},
        variant=None,
        use_safetensors=None,
    )
    source, side_files = open_source(location, cleanup)
    draft = open_skeleton(source, side_files, own).model
    if not draft.can_generate() or draft.config.is_encoder_decoder:
        raise OptionError(f"The draft is a {type(draft).__name__}. Give a small causal model.")
    return draft, Reader(source), side_files


def load_draft(
    location: Location, model: PreTrainedModel, model_files: SideFiles, settings: Settings
) -> PreTrainedModel | None:
    """Read a draft onto the model's device. One with another tokenizer gives None and a notice."""
    with contextlib.ExitStack() as cleanup:
        draft, reader, side_files = open_draft(location, model, settings, cleanup)
        if _tokenizers_differ(model_files, side_files, settings):
            log.warning(
                "Decoding without the draft: %s has another tokenizer. Give a smaller model of the "
                'same family, or draft="lookup".',
                location,
            )
            return None
        weights = weights_of(draft)
        size = sum(weight.recipe.meta.nbytes for weight in weights.values())
        free = free_bytes(settings.device)
        if size > free:
            raise OptionError(
                f"The draft takes {format_size(size)}, and {format_size(free)} is free. "
                'Give a smaller one, or draft="lookup".'
            )
        values: dict[WeightSpec, torch.Tensor] = {}
        for group in _groups(list(weights.values())):
            loaded = read_now(reader, [weight.recipe for weight in group])
            for weight, value in zip(group, loaded, strict=True):
                values[weight] = value.to(settings.device, copy=True)
            del loaded  # Or two groups would be held at once.
        replace_placeholders(draft, weights, values.__getitem__, settings.device)
    if settings.device.type == "cuda" and not settings.exact:
        keep_attention_fused(draft)
    return draft


def _groups(weights: list[WeightSpec]) -> list[list[WeightSpec]]:
    """The weights in runs that are small enough to be read at once."""
    groups: list[list[WeightSpec]] = []
    room = 0
    for weight in weights:
        if weight.size > room or not groups:
            groups.append([])
            room = _READ_AT_ONCE
        groups[-1].append(weight)
        room -= weight.size
    return groups


def _tokenizers_differ(one: SideFiles, other: SideFiles, settings: Settings) -> bool:
    try:
        first = load_preprocessor("tokenizer", one, settings.trust_remote_code).get_vocab()
        second = load_preprocessor("tokenizer", other, settings.trust_remote_code).get_vocab()
    except LayerfeedError:  # There is no telling, and a draft that misses is backed off from.
        return False
    same = first.items() & second.items()
    return len(same) < _SAME_TOKENS * min(len(first), len(second))

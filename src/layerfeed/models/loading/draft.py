"""A draft model, loaded whole from any store."""

import contextlib
import dataclasses
import logging
from typing import Any

import torch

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
    location: Location, model: Any, settings: Settings, cleanup: contextlib.ExitStack
) -> tuple[Any, Reader, SideFiles]:
    """Its skeleton. The options that describe the main model do not apply to it."""
    changes: dict[str, Any] = {"variant": None, "use_safetensors": None, "overrides": {}}
    own = dataclasses.replace(settings, dtype=model.dtype, load_options={}, **changes)
    source, side_files = open_source(location, cleanup)
    draft = open_skeleton(source, side_files, own)[0]
    if not draft.can_generate() or draft.config.is_encoder_decoder:
        raise OptionError(f"The draft is a {type(draft).__name__}. Give a small causal model.")
    return draft, Reader(source), side_files


def load_draft(location: Location, model: Any, model_files: SideFiles, settings: Settings) -> Any:
    """None if it could never guess a token."""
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
        if size > (free := free_bytes(settings.device)):
            raise OptionError(
                f"The draft takes {format_size(size)}, and {format_size(free)} is free. "
                'Give a smaller one, or draft="lookup".'
            )
        values: dict[WeightSpec, torch.Tensor] = {}
        for group in _groups(list(weights.values())):
            for weight, value in zip(
                group, read_now(reader, [w.recipe for w in group]), strict=True
            ):
                values[weight] = value.to(settings.device, copy=True)
        replace_placeholders(draft, weights, values.__getitem__, settings.device)
    if settings.device.type == "cuda" and not settings.exact:
        keep_attention_fused(draft)
    return draft


def _groups(weights: list[WeightSpec]) -> list[list[WeightSpec]]:
    groups: list[list[WeightSpec]] = []
    room = 0
    for weight in weights:
        if (room := room - weight.size) < 0 or not groups:
            groups.append([])
            room = _READ_AT_ONCE - weight.size
        groups[-1].append(weight)
    return groups


def _tokenizers_differ(one: SideFiles, other: SideFiles, settings: Settings) -> bool:
    try:
        first, second = (
            load_preprocessor("tokenizer", files, settings.trust_remote_code).get_vocab()
            for files in (one, other)
        )
    except LayerfeedError:  # There is no telling, and a draft that misses is given rests.
        return False
    return len(first.items() & second.items()) < _SAME_TOKENS * min(len(first), len(second))

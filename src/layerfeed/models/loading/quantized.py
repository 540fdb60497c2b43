"""Showing transformers a quantized checkpoint as if it were not, or refusing to."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from transformers import Conv1D

from layerfeed.checkpoint.index import Checkpoint
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import CheckpointError, OptionError
from layerfeed.models import compat
from layerfeed.models.loading.config import Architecture
from layerfeed.models.settings import Settings
from layerfeed.weights.quantized import compressed, foreign, leftovers, schemes
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.recipes.graph import Recipe, Step, Stored, aten, view_of
from layerfeed.weights.recipes.recording import ReadNow


def _check_request(settings: Settings, scheme: dict[str, Any] | None) -> None:
    """Raise if an argument asks for a quantization that the checkpoint does not have already."""
    has = scheme["quant_method"] if scheme else None
    for argument, method in settings.quantization.items():
        if method == has:
            continue
        if has:
            raise OptionError(
                f"{argument} asks for {method}, but the checkpoint is quantized with {has} "
                "already. Remove the argument."
            )
        raise OptionError(
            f"{argument} asks for {method}, which layerfeed cannot quantize to. Open a checkpoint "
            'that is in that format, or pass compression="4bit" or a BitsAndBytesConfig.'
        )


def plain_recipes(
    architecture: Architecture,
    checkpoint: Checkpoint,
    side_files: SideFiles,
    read_now: ReadNow,
    settings: Settings,
) -> tuple[dict[str, Recipe], torch.dtype | str]:
    """The checkpoint as if it were not quantized, and the dtype to load it in."""
    recipes: dict[str, Recipe] = {
        name: Stored.of(name, entry) for name, entry in checkpoint.tensors.items()
    }
    dtype = settings.dtype
    scheme = architecture.quantization or _scheme_in_files(architecture, recipes, side_files)
    _check_request(settings, scheme)
    if not scheme:
        return recipes, dtype

    if not isinstance(dtype, torch.dtype):
        dtype = _own_dtype(architecture, recipes)
    read_json = partial(_read_json, side_files)
    builder = QuantizedBuilder(
        recipes, scheme, dtype, settings.exact, checkpoint.absent, read_now, read_json
    )
    method = scheme["quant_method"]
    if settings.dequantize and method == "compressed-tensors":
        compressed.leave_activations_alone(builder)
    schemes.build_recipes(builder)
    if method in ("auto-round", "awq", "bitsandbytes", "gptq"):
        _transpose_conv1d(builder, architecture)
    schemes.refuse_leftovers(recipes, method)
    strays = _not_of_model(leftovers.find_stray_scales(recipes, builder.expanded), architecture)
    if strays:
        raise builder.refuse(f"a tensor that its scheme has no use for ({strays[0]})")
    return recipes, dtype


def _scheme_in_files(
    architecture: Architecture, recipes: dict[str, Recipe], side_files: SideFiles
) -> dict[str, Any] | None:
    """The scheme of quantized tensors that config.json is silent about. None if there are none.

    It is None too where a repository's own code may unpack them, as `refuse_unused_scales` checks.
    """
    name = leftovers.find_leftover(recipes, has_scheme=False)
    if name is None:
        return None
    is_native = compat.is_native(architecture.model_class)
    if not is_native:
        scales = leftovers.find_stray_scales(recipes, set())
        if len(_not_of_model(scales, architecture)) < len(scales):
            return None
    scheme = _scheme_of_tool(side_files)
    if is_native and not scheme:
        raise _undeclared(f"{name} holds quantized values ({recipes[name].meta.dtype})", side_files)
    return scheme


def _scheme_of_tool(side_files: SideFiles) -> dict[str, Any] | None:
    """The settings that a tool has kept in a file of its own, such as hf_quant_config.json.

    Ask only once the tensors are seen to be quantized. Other checkpoints are then spared the
    requests, and a file that was left beside unquantized weights does no harm.
    """
    side_files.fetch(schemes.SETTINGS_FILES)
    for name in schemes.SETTINGS_FILES:
        fields = side_files.read_json(name)
        if fields:
            return schemes.scheme_in_file(name, fields)
    return None


def _not_of_model(names: list[str], architecture: Architecture) -> list[str]:
    """Those that are no parameter or buffer of the model. Loading may change how a name starts."""
    if not names:
        return names
    try:
        with torch.device("meta"):
            model = architecture.model_class(architecture.config, **architecture.class_options)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build this model: {error} Check config.json and the arguments."
        ) from error
    own = {tuple(name.split(".")[-2:]) for name in model.state_dict()}
    return [name for name in names if tuple(name.split(".")[-2:]) not in own]


def refuse_unused_scales(
    recipes: dict[str, Recipe], used: Iterable[Recipe], side_files: SideFiles, *, is_whole: bool
) -> None:
    """Raise if the model, whose weights are `used`, has no place for a quantized weight's scale.

    If it is not whole, a quantized weight that it could not take is the likely cause.
    """
    found = leftovers.find_unused_scale(recipes, used, needs_all=not is_whole)
    if found:
        name, scale = found
        raise _undeclared(f"{name} holds quantized values that need {scale}", side_files)


def _undeclared(fault: str, side_files: SideFiles) -> CheckpointError:
    return foreign.explain_undeclared(fault, _read_json(side_files, "config.json"))


def _read_json(side_files: SideFiles, name: str) -> dict[str, Any]:
    side_files.fetch([name])
    return side_files.read_json(name)


def _transpose_conv1d(builder: QuantizedBuilder, architecture: Architecture) -> None:
    """Turn GPT-2's transposed layers back, which some formats store as ordinary linear ones."""
    model_class = architecture.model_class
    if not hasattr(sys.modules[model_class.__module__], Conv1D.__name__):
        return
    with torch.device("meta"):
        model = model_class(architecture.config)
    for path, module in model.named_modules():
        name = f"{path}.weight"
        for key in {name, name.removeprefix(f"{model.base_model_prefix}.")} & builder.expanded:
            if isinstance(module, Conv1D):
                builder.recipes[key] = view_of(builder.recipes[key], Step(aten.t.default, (), {}))


def _own_dtype(architecture: Architecture, recipes: dict[str, Recipe]) -> torch.dtype:
    """The dtype of a quantized model's other weights, by its config or else as stored."""
    named = [architecture.config.dtype, architecture.config.get_text_config().dtype]
    stored = (recipe.meta.dtype for name, recipe in recipes.items() if name.endswith(".weight"))
    plain = (torch.bfloat16, torch.float16, torch.float32)
    return next((dtype for dtype in (*named, *stored) if dtype in plain), plain[0])

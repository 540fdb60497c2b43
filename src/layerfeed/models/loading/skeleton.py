"""The transformers model with a recipe in place of each weight."""

import logging
import sys
import threading
from functools import partial
from typing import Any

import torch
from transformers import Conv1D, PreTrainedModel

from layerfeed.checkpoint.file_names import weight_file_names
from layerfeed.checkpoint.index import Checkpoint, read_checkpoint, read_config
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.models import compat
from layerfeed.models.loading.config import Architecture, find_architecture
from layerfeed.models.loading.mismatch import explain_mismatch
from layerfeed.models.settings import Settings
from layerfeed.pipeline.reader import Reader
from layerfeed.weights.quantized import schemes
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.recipes import reading
from layerfeed.weights.recipes.graph import Recipe, Step, Stored, aten, view_of
from layerfeed.weights.recipes.recording import NoRandomWeights, Placeholder, ReadNow
from layerfeed.weights.specs import WeightSpec, find_weights

log = logging.getLogger("layerfeed")
# `from_pretrained` changes torch's default dtype and patches its initialisers while it runs.
_one_at_a_time = threading.RLock()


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
    side_files.pin_to(checkpoint.files[0])
    model = _build(architecture, checkpoint, partial(reading.read_now, Reader(source)), settings)
    model.name_or_path = model.config.name_or_path = loop.label
    return model, stored, checkpoint


def weights_of(model: PreTrainedModel) -> dict[int, WeightSpec]:
    """The weights of a skeleton, by the id of their placeholder."""
    return find_weights(model, (torch.nn.Linear, Conv1D))


def _build(
    architecture: Architecture,
    checkpoint: Checkpoint,
    read_now: ReadNow,
    settings: Settings,
) -> PreTrainedModel:
    """Let transformers load placeholders, which record whatever it does to them."""
    _check_some_weights(checkpoint)
    recipes, dtype = _recipes(architecture, checkpoint, read_now, settings)
    placeholders = {name: Placeholder.of(recipe, read_now) for name, recipe in recipes.items()}
    with _one_at_a_time, compat.quiet_loading() as messages:
        try:
            with NoRandomWeights(read_now):
                loaded: Any = architecture.model_class.from_pretrained(
                    None,
                    config=architecture.config,
                    state_dict=placeholders,
                    dtype=dtype,
                    generation_config=architecture.generation_config,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                    **settings.load_options,
                )
        except LayerfeedError:
            raise
        except Exception as error:
            raise _explain_failure(error, messages, checkpoint) from error
        model: PreTrainedModel = loaded[0]
        report = loaded[1]
        if report["mismatched_keys"]:
            raise explain_mismatch(model, sorted(report["mismatched_keys"]))

    missing = sorted(_lost_tied_weights(model, checkpoint).union(report["missing_keys"]))
    if missing:
        raise CheckpointError(
            f"{type(model).__name__} needs {_some_of(missing)}, which the checkpoint lacks. "
            + (_absent_shards(checkpoint) or "Check that config.json belongs to these weights.")
        )
    unused = sorted(report["unexpected_keys"])
    if unused:
        log.warning("%s does not use the checkpoint's %s.", type(model).__name__, _some_of(unused))
    return model


def _recipes(
    architecture: Architecture,
    checkpoint: Checkpoint,
    read_now: ReadNow,
    settings: Settings,
) -> tuple[dict[str, Recipe], torch.dtype | str]:
    """The checkpoint as if it were not quantized, and the dtype to load it in."""
    recipes: dict[str, Recipe] = {
        name: Stored.of(name, entry) for name, entry in checkpoint.tensors.items()
    }
    dtype = settings.dtype
    scheme = architecture.quantization
    if not scheme:
        # A repository's own code may unpack its weights itself.
        if architecture.model_class.__module__.startswith("transformers."):
            schemes.refuse_leftovers(recipes, None)
        return recipes, dtype

    if not isinstance(dtype, torch.dtype):
        dtype = _own_dtype(architecture, recipes)
    builder = QuantizedBuilder(recipes, scheme, dtype, settings.exact, checkpoint.absent, read_now)
    schemes.build_recipes(builder)
    if scheme["quant_method"] in ("awq", "bitsandbytes", "gptq"):
        _transpose_conv1d(builder, architecture)
    schemes.refuse_leftovers(recipes, scheme["quant_method"])
    return recipes, dtype


def _lost_tied_weights(model: PreTrainedModel, checkpoint: Checkpoint) -> set[str]:
    """The weights whose shard is missing, and which transformers has quietly tied to a twin."""
    if not checkpoint.absent:
        return set()
    tied = compat.tied_weights(model)
    prefix = f"{model.base_model_prefix}."
    return {
        name
        for name in (*tied, *tied.values())
        if name in checkpoint.absent or name.removeprefix(prefix) in checkpoint.absent
    }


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


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _absent_shards(checkpoint: Checkpoint) -> str:
    absent = sorted(set(checkpoint.absent.values()))
    return f"Restore the missing or unreadable {_some_of(absent)}." if absent else ""


def _check_some_weights(checkpoint: Checkpoint) -> None:
    if not checkpoint.tensors:
        raise CheckpointError(
            f"The checkpoint holds no tensors. {_absent_shards(checkpoint) or 'Download it again.'}"
        )


def _explain_failure(
    error: Exception, messages: list[str], checkpoint: Checkpoint
) -> CheckpointError:
    cure = _absent_shards(checkpoint) or "Check config.json and the arguments."
    failed = compat.failed_conversions(messages)
    if failed:
        return CheckpointError(
            f"transformers cannot assemble {_some_of(failed)}: some of the parts in the checkpoint "
            f"are missing or misshapen. {_absent_shards(checkpoint) or 'Download it again.'}"
        )
    return CheckpointError(f"transformers cannot load this model: {error} {cure}")

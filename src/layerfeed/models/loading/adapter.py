"""LoRA adapters. They stay in memory, and PEFT applies them to the streamed model."""

import contextlib
import dataclasses
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.index import read_checkpoint
from layerfeed.checkpoint.json_files import read_json
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.errors import CheckpointError, LayerfeedError, OptionError, UnsupportedError
from layerfeed.common.extras import import_extra
from layerfeed.models import compat
from layerfeed.pipeline.reader import Reader
from layerfeed.storage.files import stat_if_present
from layerfeed.storage.location import Location
from layerfeed.weights.recipes.graph import Constant, Op, Recipe, Step, Stored, aten, meta_like
from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.streamed import Streamed

CONFIG = "adapter_config.json"
_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_BASE_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# The other initialisations rewrite the base weights, and do so again at each load.
_LEAVE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
_NEED_PEFT_MODEL = ("alora_invocation_tokens", "layer_replication", "arrow_config")


@dataclass(frozen=True)
class Adapter:
    label: str
    config: Any
    tensors: dict[str, torch.Tensor]


def open_with_adapter(
    location: Location, given: Location | None, cleanup: contextlib.ExitStack
) -> tuple[Source, SideFiles, Adapter | None]:
    """Open the base model's source, and read the adapter that is there or is `given`.

    A source that holds only an adapter leads to the base that it names.
    """
    with contextlib.ExitStack() as first:
        source, side_files = open_source(location, first)
        adapter = _read(source) if _has(source, CONFIG) else None
        if adapter and given:
            raise OptionError(f"{location} holds an adapter, so adapter= cannot add one. Drop it.")
        if adapter and not any(_has(source, name) for name in _BASE_WEIGHTS):
            base = _base_of(adapter, location)
            try:
                source, base_files = open_source(base, cleanup)
                source.loop.run(source.files.stat("config.json"))
            except LayerfeedError as error:
                raise CheckpointError(
                    f"{location} is an adapter for {base}, which does not open: {error} "
                    "Or give the base model as the source, and this as adapter=."
                ) from error
            base_files.prefer_tokenizer_of(side_files)
            return source, base_files, adapter
        cleanup.push(first.pop_all())
    if given:
        with contextlib.ExitStack() as second:
            other = open_source(given, second)[0]
            if not _has(other, CONFIG):
                raise CheckpointError(f"{given} has no {CONFIG}. Give a folder that PEFT saved.")
            adapter = _read(other)
    return source, side_files, adapter


def _has(source: Source, name: str) -> bool:
    return source.loop.run(stat_if_present(source.files, name)) is not None


def _base_of(adapter: Adapter, location: Location) -> Location:
    name = adapter.config.base_model_name_or_path
    if not (name and isinstance(name, str)):
        raise CheckpointError(
            f"{location} is an adapter that names no base model. "
            "Give the base model as the source, and this as adapter=."
        )
    return dataclasses.replace(location.beside(name), revision=adapter.config.revision)


def _read(source: Source) -> Adapter:
    loop, files = source.loop, source.files
    fields = loop.run(read_json(files, loop.run(files.stat(CONFIG))))
    feature = next((name for name in _NEED_PEFT_MODEL if fields.get(name)), None)
    if fields.get("init_lora_weights", True) not in _LEAVE_BASE_ALONE:
        feature = f"init_lora_weights={fields['init_lora_weights']!r}"
    if fields.get("peft_type") != "LORA":
        feature = f"peft_type={fields.get('peft_type')!r}"
    if feature:
        raise UnsupportedError(
            f"The adapter {loop.label} uses {feature}, and only plain LoRA and its variants can be "
            "applied. Merge it into its base model with PEFT, and open the result."
        )
    peft = import_extra("peft", "peft", "A LoRA adapter")
    try:
        # A megatron_core field names a module for PEFT to import.
        fields.update(inference_mode=True, megatron_config=None)
        config = peft.LoraConfig.from_peft_type(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"PEFT refuses {loop.label}/{CONFIG}: {error} Correct it.") from error
    entries = loop.run(read_checkpoint(files, loop.label, _WEIGHTS)).tensors
    values = read_now(Reader(source), [Stored.of(*item) for item in entries.items()])
    return Adapter(loop.label, config, dict(zip(entries, values, strict=True)))


def apply_adapter(adapter: Adapter, model: PreTrainedModel) -> None:
    """Have PEFT add its layers to the model. It works in place, so the model keeps its class."""
    peft = import_extra("peft", "peft", "A LoRA adapter")
    cure = f"Check its {CONFIG}, and that {adapter.label} was trained on this base model."
    _follow_vocabulary(adapter, model)
    try:
        # PEFT fills its new layers with random numbers first, which must not disturb a user's seed.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(fan_in_fan_out|`base_model_name_or_path`)")
            wrapper = peft.PeftModel(model, adapter.config)
            report = peft.set_peft_model_state_dict(wrapper, dict(adapter.tensors))
    except LayerfeedError:
        raise
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError, re.error) as error:
        detail = " ".join(str(error).split())[:400]
        detail = f"it lacks {detail}." if isinstance(error, KeyError) else detail
        raise CheckpointError(f"The adapter does not fit the model: {detail} {cure}") from error
    missing = [name for name in report.missing_keys if "lora_" in name]
    unexpected = [name for name in report.unexpected_keys if not compat.is_saved_copy(name)]
    stray = missing or unexpected
    if stray:
        fault = "lacks" if missing else "has no place in the model for"
        raise CheckpointError(f"The adapter {fault} {stray[0]} ({len(stray)} in all). {cure}")
    _fold_into_experts(adapter, model)
    model.eval().requires_grad_(False)


def _follow_vocabulary(adapter: Adapter, model: PreTrainedModel) -> None:
    """Put in the whole embedding and head that an adapter brings if it adds tokens."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not (isinstance(embedding, torch.nn.Embedding) and isinstance(head, torch.nn.Linear)):
        return

    def saved(module: torch.nn.Module) -> torch.Tensor | None:
        path = next(name for name, each in model.named_modules() if each is module)
        names = compat.saved_weight_names(path)
        return next((adapter.tensors[name] for name in names if name in adapter.tensors), None)

    rows = saved(embedding)
    if rows is None or len(rows) == embedding.num_embeddings:
        return
    outputs = saved(head)
    if outputs is None and head.weight is embedding.weight and adapter.config.ensure_weight_tying:
        outputs = rows
    if outputs is None or head.bias is not None:
        raise UnsupportedError(
            f"The adapter changes the vocabulary from {embedding.num_embeddings} to {len(rows)}, "
            "without a whole output head. Merge it into its base with PEFT, and open the result."
        )
    for module, value in ((embedding, rows), (head, outputs)):
        on_device = value.to(model.device, model.dtype, copy=True)
        module.weight = torch.nn.Parameter(on_device, requires_grad=False)
    embedding.num_embeddings = len(rows)
    head.out_features = len(rows)
    model.config.get_text_config().vocab_size = len(rows)


def _fold_into_experts(adapter: Adapter, model: PreTrainedModel) -> None:
    """Make the adapter's change to experts a step of their recipes.

    PEFT would add it to all of a layer's experts in every pass, and so read them all.
    """
    adapted = compat.adapted_parameters(model)
    if adapter.config.target_parameters and not adapted:
        compat.ADAPTED_PARAMETER.warn()
    for name, wrapper, weight in adapted:
        if not (isinstance(weight, Streamed) and weight.ndim == 3):
            continue
        delta = compat.delta_factors(wrapper)
        if delta is None:
            continue
        state = weight.state
        state.recipe = _plus_delta(state.recipe, range(len(weight)), *delta)
        for piece in state.pieces:
            piece.change(_plus_delta(piece.recipe, piece.rows or range(len(weight)), *delta))
        model.set_submodule(name, wrapper.base_layer)


def _plus_delta(
    recipe: Recipe, experts: range, left: torch.Tensor, right: torch.Tensor, scaling: float
) -> Recipe:
    factors = [Constant(each.detach()[experts.start : experts.stop]) for each in (left, right)]
    step = Step(aten.baddbmm.default, tuple(factors), {"alpha": scaling})
    return Op(recipe, step, meta_like(recipe.meta.contiguous()))

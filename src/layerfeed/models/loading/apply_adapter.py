"""Putting an adapter into a streamed model. It stays in memory, and PEFT applies it."""

import dataclasses
import logging
import re
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed.checkpoint.file_names import ADAPTER_CONFIG
from layerfeed.common.errors import CheckpointError, LayerfeedError, UnsupportedError
from layerfeed.common.extras import import_extra
from layerfeed.models import compat
from layerfeed.models.loading.adapter import MARK_OF_METHOD, Adapter
from layerfeed.weights.recipes.graph import Constant, Op, Recipe, Step, aten, meta_like
from layerfeed.weights.streamed import Streamed

log = logging.getLogger("layerfeed")


def apply_adapter(adapter: Adapter, model: PreTrainedModel) -> None:
    """Have PEFT add its layers to the model. It works in place, so the model keeps its class."""
    peft = import_extra("peft", "peft", "An adapter")
    adapter = _follow_backbone(adapter, model)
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
        raise _misfit(adapter, f"does not fit the model: {detail}") from error
    _check_report(adapter, report)
    was_folded = _fold_into_experts(adapter, model)
    if not was_folded:
        saved = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        if adapter.tensors.keys() <= saved.keys():  # Or a part of it would be lost.
            compat.save_only_the_adapter(model)
    model.eval().requires_grad_(False)


def _misfit(adapter: Adapter, fault: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter {fault} Check its {ADAPTER_CONFIG}, and that {adapter.label} was trained "
        "on this base model. If it is for another task, open it with that task's AutoModelFor… "
        "class."
    )


def _check_report(adapter: Adapter, report: Any) -> None:
    """Raise unless each tensor has a place, and each layer has all of its tensors or none."""
    unexpected = [name for name in report.unexpected_keys if not compat.is_saved_copy(name)]
    if unexpected:
        fault = f"has no place in the model for {unexpected[0]} ({len(unexpected)} in all)."
        raise _misfit(adapter, fault)
    mark = MARK_OF_METHOD[adapter.method]
    missing = [name for name in report.missing_keys if mark in name]
    if not missing:
        return
    trained = {compat.module_of_saved(name) for name in adapter.tensors if mark in name}
    untrained = sorted(set(map(compat.module_of_saved, missing)))
    # Only of LoRA is it sure that a new layer changes nothing.
    if adapter.method != "LORA" or not trained or trained.intersection(untrained):
        raise _misfit(adapter, f"lacks {missing[0]} ({len(missing)} in all).")
    log.warning(
        "The adapter has no weights for %s (%d in all), which its target_modules name. As in PEFT, "
        "those layers stay as they are. If they were trained, download the adapter again.",
        untrained[0],
        len(untrained),
    )


def _follow_backbone(adapter: Adapter, model: PreTrainedModel) -> Adapter:
    """Rename the tensors whose module lies inside the backbone here, as transformers does."""
    prefix = model.base_model_prefix
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    tensors = {}
    for name, tensor in adapter.tensors.items():
        module = compat.module_of_saved(name)
        has_moved = module not in modules and f"{prefix}.{module}" in modules
        tensors[compat.saved_under(prefix, name) if has_moved else name] = tensor
    return dataclasses.replace(adapter, tensors=tensors)


def _follow_vocabulary(adapter: Adapter, model: PreTrainedModel) -> None:
    """Put in the whole embedding and head that an adapter brings if it adds tokens."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:  # It takes no tokens.
        return
    head = model.get_output_embeddings()
    if not (isinstance(embedding, torch.nn.Embedding) and isinstance(head, torch.nn.Linear | None)):
        return

    def saved(module: torch.nn.Module) -> torch.Tensor | None:
        path = next(name for name, each in model.named_modules() if each is module)
        return adapter.whole_tensors.get(f"{path}.weight")

    def put(module: torch.nn.Module, value: torch.Tensor) -> None:
        on_device = value.to(model.device, model.dtype, copy=True)
        module.weight = torch.nn.Parameter(on_device, requires_grad=False)

    rows = saved(embedding)
    if rows is None or len(rows) == embedding.num_embeddings:
        return
    if head is not None:  # A classifier has none.
        outputs = saved(head)
        stays_tied = getattr(adapter.config, "ensure_weight_tying", False)
        if outputs is None and head.weight is embedding.weight and stays_tied:
            outputs = rows
        if outputs is None or head.bias is not None:
            raise UnsupportedError(
                f"The adapter changes the vocabulary from {embedding.num_embeddings} to "
                f"{len(rows)}, without a whole output head. Merge it into its base with PEFT, and "
                "open the result."
            )
        put(head, outputs)
        head.out_features = len(rows)
    put(embedding, rows)
    embedding.num_embeddings = len(rows)
    model.config.get_text_config().vocab_size = len(rows)


def _fold_into_experts(adapter: Adapter, model: PreTrainedModel) -> bool:
    """Make the adapter's change to experts a step of their recipes, and say whether it has one.

    PEFT would add it to all of a layer's experts in every pass, and so read them all.
    """
    adapted = compat.adapted_parameters(model)
    if getattr(adapter.config, "target_parameters", None) and not adapted:
        compat.ADAPTED_PARAMETER.warn()
    was_folded = False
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
        was_folded = True
    return was_folded


def _plus_delta(
    recipe: Recipe, experts: range, left: torch.Tensor, right: torch.Tensor, scaling: float
) -> Recipe:
    factors = [Constant(each.detach()[experts.start : experts.stop]) for each in (left, right)]
    step = Step(aten.baddbmm.default, tuple(factors), {"alpha": scaling})
    return Op(recipe, step, meta_like(recipe.meta.contiguous()))

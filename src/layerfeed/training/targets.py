"""Which models can be trained, and which of their layers get an adapter."""

import re
from collections.abc import Collection, Iterator

import torch
import transformers
from transformers import PreTrainedModel

from layerfeed.common.errors import OptionError, UnsupportedError
from layerfeed.models.loading.quantizable import linear_layers
from layerfeed.models.traits import setting

_IN_BLOCK = re.compile(r"\.\d+\.")
_EXPERT = re.compile(r"\.experts\.")
_TOWER = re.compile(r"vision|visual|image|audio|speech")
# The fields of a config, and their values, with which attention is not causal.
_LOOKS_AHEAD: dict[str, list[object]] = {
    "is_causal": [False],
    "causal": [False],
    "use_bidirectional_attention": [True, "all"],
    "attn_type": ["bi"],
    "model_type": ["cpmant"],
}


def check_is_causal(model: PreTrainedModel) -> None:
    config = model.config.get_text_config()
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and (
        setting(config, "is_decoder") is False
    )
    is_marked = any(setting(config, name) in values for name, values in _LOOKS_AHEAD.items())
    if model.config.is_encoder_decoder:
        reason = "it has an encoder"
    elif not model.can_generate() or model.get_output_embeddings() is None:
        reason = "it does not predict the next token"
    elif is_encoder or is_marked:
        reason = "its tokens see those that follow them"
    else:
        return
    raise UnsupportedError(
        f"finetune trains causal language models, and {type(model).__name__} is not one: {reason}. "
        "Open it with AutoModel, and train it with PEFT and transformers' Trainer."
    )


def choose_targets(model: PreTrainedModel, names: list[str] | None) -> list[str]:
    """The paths of the layers to adapt: those that end in one of the `names`, or else all."""
    paths = list(_adaptable_layers(model))
    if not paths:
        raise UnsupportedError(
            f"{type(model).__name__} has no blocks with linear layers for LoRA to adapt. "
            "Open it with AutoModel, and train it with PEFT and transformers' Trainer."
        )
    if names is None:
        return paths
    for name in names:
        if not any(name in _endings(path) for path in paths):
            known = ", ".join(sorted({path.rpartition(".")[2] for path in paths}))
            raise OptionError(
                f"target_modules has {name!r}, which names no layer that finetune adapts. "
                f"Choose from {known}, or leave the option out for all of them."
            )
    return [path for path in paths if not set(names).isdisjoint(_endings(path))]


def names_for_peft(model: PreTrainedModel, paths: Collection[str]) -> list[str]:
    """Short names by which PEFT finds these layers, and nothing else."""
    others = {path for path, _ in model.named_modules()} - set(paths)
    ambiguous = {ending for path in others for ending in _endings(path)}
    if any(weight.ndim == 3 for weight in model.parameters()):
        # PEFT takes a bare `gate_proj` to mean a mixture's fused experts as well.
        ambiguous |= {path.rpartition(".")[2] for path in paths}
    shortest = (next((e for e in _endings(path) if e not in ambiguous), path) for path in paths)
    return sorted(set(shortest))


def _endings(path: str) -> list[str]:
    """The names that PEFT matches to a path, the shortest first."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _adaptable_layers(model: PreTrainedModel) -> Iterator[str]:
    modules = dict(model.named_modules())  # A module that blocks share is there once.
    decoder = model.get_decoder()
    has_blocks = any(isinstance(each, torch.nn.ModuleList) for each in decoder.modules())
    in_decoder = set((decoder if has_blocks else model).modules())
    for layer in linear_layers(model):
        path = layer.path
        if modules.get(path) not in in_decoder or not _IN_BLOCK.search(path):
            continue
        if layer.is_small_and_decisive or _EXPERT.search(path) or _TOWER.search(path):
            continue
        if not _defeats_lora(model, path):
            yield path


def _defeats_lora(model: PreTrainedModel, path: str) -> bool:
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    # Mamba's fused kernels take these layers' weights, and so would pass an adapter by.
    is_mamba = hasattr(parent, "A_log") and hasattr(parent, "D")
    is_read_by_kernel = is_mamba and name in ("x_proj", "dt_proj", "out_proj")
    # DeepSeek-V4 has a layer that is block-diagonal, which LoRA's product does not fit.
    is_grouped = hasattr(model.get_submodule(path), "n_groups")
    # As PEFT loads an adapter, transformers' rule for `shared_expert.` garbles these names.
    is_garbled = model.config.model_type == "laguna" and ".shared_experts." in path
    return is_read_by_kernel or is_grouped or is_garbled

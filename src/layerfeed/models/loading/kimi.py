"""Moonshot's Kimi models, which transformers has under other names than their config.json uses."""

from pathlib import Path
from typing import Any

import transformers

CLASS_NAMES = {"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"}
# transformers ignores Moonshot's names for these fields, and would take its defaults.
_VISION_FIELDS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "init_pos_emb_time": "pos_emb_time",
}
_PROJECTOR_FIELDS = {
    "mm_hidden_size": "projection_hidden_size",
    "projector_ln_eps": "projection_layer_norm_eps",
}
# Every version of Moonshot's model code has this name, which transformers 5 removed.
_MARK_OF_OLD_CODE = b"is_torch_fx_available"


def is_kimi(stored: dict[str, Any]) -> bool:
    return stored.get("model_type") in ("kimi_k2", "kimi_k25")


def has_published_code(folder: Path) -> bool:
    """Whether the model's code is Moonshot's, which was written for transformers 4.

    Some versions of it can be imported, and fail only when the model is built or run.
    """
    path = folder / "modeling_deepseek.py"
    return path.exists() and _MARK_OF_OLD_CODE in path.read_bytes()


def native_type(model_type: Any) -> Any:
    """Kimi K2 is DeepSeek-V3's architecture."""
    is_alias = model_type == "kimi_k2" and model_type not in transformers.CONFIG_MAPPING
    return "deepseek_v3" if is_alias else model_type


def translate(stored: dict[str, Any]) -> None:
    """Say in transformers' words what the fields of a config.json say in Moonshot's."""
    if not is_kimi(stored):
        return
    stored["model_type"] = native_type(stored["model_type"])
    vision = stored.get("vision_config")
    if isinstance(vision, dict):
        _copy_fields(vision, vision, _VISION_FIELDS)
        _copy_fields(vision, stored, _PROJECTOR_FIELDS)
        _copy_fields(stored, stored, {"media_placeholder_token_id": "image_token_id"})


def _copy_fields(source: dict[str, Any], target: dict[str, Any], names: dict[str, str]) -> None:
    for old, new in names.items():
        if old in source:
            target.setdefault(new, source[old])

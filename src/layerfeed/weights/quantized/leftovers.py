"""Finding quantized values that no reader took. They must never be cast as if they were weights."""

import re
from collections.abc import Iterable

from layerfeed.weights.recipes.graph import Recipe, Stored, extents_of

_PACKED_NAMES = ("weight", "weight_packed", "_proj", "_blocks")
_SCALE = re.compile(r"scale|absmax|SCB")
# The last part of a name that only a quantizer gives.
_QUANTIZER_PART = re.compile(
    r"(.+_)?weight_(global_)?scale(_2|_inv)?|.+_scale_inv|.+_proj_scales?|qscale_weight"
    r"|weight_(zero_point|g_idx)|(.+_)?pre_quant_scale|svdquant_lora_[ab]"
    r"|qzeros|g_idx|(nested_)?absmax|SCB"
)
_ACTIVATION_SCALE = re.compile(r"(^|[._])(input|output|act|activation|q|k|v|kv)(_|$)")


def find_leftover(recipes: dict[str, Recipe], *, has_scheme: bool) -> str | None:
    """The name of a weight that is still in integers, or in FP8 that needs a scale."""
    scaled = scales_of_byte_weights(recipes)
    for name, recipe in recipes.items():
        meta = recipe.meta
        if meta.ndim < 2 or not name.endswith(_PACKED_NAMES):
            continue
        if not meta.is_floating_point() or name in scaled or (has_scheme and meta.itemsize == 1):
            return name
    return None


def scales_of_byte_weights(recipes: dict[str, Recipe]) -> dict[str, list[str]]:
    """For each stored matrix of 1-byte values that has scales beside it, their names."""
    scales_of_module: dict[str, list[str]] = {}
    for name in recipes:
        module, _, leaf = name.rpartition(".")
        if _SCALE.search(leaf) and not _ACTIVATION_SCALE.search(leaf):
            scales_of_module.setdefault(module, []).append(name)
    found = {}
    for name, recipe in recipes.items():
        module, _, leaf = name.rpartition(".")
        is_bytes = isinstance(recipe, Stored) and recipe.meta.itemsize == 1
        if not is_bytes or recipe.meta.ndim < 2 or _SCALE.search(leaf):
            continue
        scales = scales_of_module.get(module, []) + scales_of_module.get(name, [])
        if scales:
            found[name] = scales
    return found


def find_stray_scales(recipes: dict[str, Recipe], expanded: set[str]) -> list[str]:
    """What a format's reader has left of scales, unless they are the model's own parameters.

    `expanded` names the weights that it made.
    """
    found = []
    for name in recipes:
        if name in expanded:
            continue
        module, _, leaf = name.rpartition(".")
        is_scale = _SCALE.search(leaf) and not _ACTIVATION_SCALE.search(leaf)
        is_beside_matrix = module in expanded or f"{module}.weight" in expanded
        if (is_scale and is_beside_matrix) or _QUANTIZER_PART.fullmatch(leaf):
            found.append(name)
    return found


def find_unused_scale(
    recipes: dict[str, Recipe], used: Iterable[Recipe], *, needs_all: bool
) -> tuple[str, str] | None:
    """A 1-byte weight that a model has taken without its scale, and the name of that scale.

    `used` are the recipes of the model's weights. With `needs_all`, a weight that the model has
    not taken counts too.
    """
    scaled = scales_of_byte_weights(recipes)
    if not scaled:
        return None
    extents = {extent for recipe in used for extent in extents_of(recipe)}

    def is_used(name: str) -> bool:
        return not extents.isdisjoint(extents_of(recipes[name]))

    for name, scales in scaled.items():
        if (needs_all or is_used(name)) and not any(map(is_used, scales)):
            return name, scales[0]
    return None

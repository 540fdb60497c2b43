"""What a quantized copy will hold, worked out from the source's headers."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, OptionError, UnsupportedError
from layerfeed.common.wording import some_of
from layerfeed.models.loading.skeleton import open_skeleton
from layerfeed.models.settings import Settings
from layerfeed.quantizing.formats.interface import Format
from layerfeed.quantizing.selection import Selection, select
from layerfeed.quantizing.shards import Shard, lay_out
from layerfeed.weights.recipes.graph import is_quantized

log = logging.getLogger("layerfeed")
WORTH_QUANTIZING = 0.8  # Of a quantized source, the copy must be at most this share.


class NotSmallerError(OptionError):
    """The source is quantized already, and about as small as the copy would be."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} Use it as it is, or quantize the original model.")
        self.fault = fault


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to write. `dtype` is the one that the model is to compute in."""

    format: Format
    dtype: torch.dtype | str = "auto"
    keep_experts: bool = False
    shard_bytes: int | None = None

    def settings(self) -> dict[str, Any]:
        own = {"keep_experts": self.keep_experts, "shard_bytes": self.shard_bytes}
        return self.format.settings() | own | {"dtype": str(self.dtype)}


@dataclass(frozen=True, kw_only=True)
class CopyPlan:
    """`dtype` is the one that the model computes in."""

    selection: Selection
    shards: list[Shard]
    dtype: torch.dtype
    model_class: str

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def quantization_config(self) -> dict[str, Any]:
        selection = self.selection
        return selection.format.config(selection.taken, selection.kept)

    def warn_of_limits(self, *, is_for_others: bool) -> None:
        """Say what stays large, and whether a copy that `is_for_others` opens in transformers."""
        for reason, names in self.selection.left.items():
            log.warning("The weights of %s are not quantized: %s.", some_of(names), reason)
        if self.selection.dropped:
            dropped = some_of(self.selection.dropped)
            log.warning("Left out, since %s does not use them: %s.", self.model_class, dropped)
        if is_for_others and self.selection.has_unjoined_experts:
            log.warning(
                "This copy opens in layerfeed, but not in plain transformers, which has no rule to "
                "load quantized experts into %s and would fill them with random numbers. For a "
                "larger copy that it can load, pass keep_experts=True (--keep-experts).",
                self.model_class,
            )


def make_plan(
    source: Source, side_files: SideFiles, settings: Settings, request: Request
) -> CopyPlan:
    given = replace(settings, dtype=request.dtype, quantization={}, dequantize=False)
    # A copy serves later runs too, so this run's overrides count only if they are needed.
    plain = replace(given, overrides={}, auto_class=None)
    try:
        skeleton = open_skeleton(source, side_files, plain)
    except CheckpointError:
        if plain == given:
            raise
        skeleton = open_skeleton(source, side_files, given)
    model, recipes = skeleton.model, skeleton.recipes

    selection = select(model, recipes, request.format, keep_experts=request.keep_experts)
    name = request.format.name
    if not any(task.modules for task in selection.tasks):
        reasons = "".join(f", and of the rest {reason}" for reason in selection.left)
        raise UnsupportedError(
            f"{type(model).__name__} has no layers that {name} can shrink{reasons}. Try the format "
            "int8, or `layerfeed pack` for a lossless copy."
        )
    shards = lay_out(selection.tasks, selection.format, model.dtype, request.shard_bytes)
    before = sum(task.source_size for task in selection.tasks)
    after = sum(shard.data_size for shard in shards)
    if after > WORTH_QUANTIZING * before and any(map(is_quantized, recipes.values())):
        raise NotSmallerError(
            f"{source.loop.label} is quantized already, and a copy in {name} would be "
            f"{after / before:.0%} of its size."
        )
    return CopyPlan(
        selection=selection, shards=shards, dtype=model.dtype, model_class=type(model).__name__
    )

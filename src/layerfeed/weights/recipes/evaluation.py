"""Replaying a recipe on real bytes."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch

from layerfeed.checkpoint.tensors import elements_spanned
from layerfeed.common.errors import CheckpointError
from layerfeed.common.nested import map_leaves
from layerfeed.common.sizes import round_up
from layerfeed.pipeline.devices.choice import has_dtype
from layerfeed.pipeline.units import CACHE_LINE, DEVICE_ALIGNMENT
from layerfeed.storage.extents import Extent
from layerfeed.weights.recipes.graph import (
    COPIES,
    Constant,
    Edit,
    Op,
    Parts,
    Quantized,
    Recipe,
    Step,
    Stored,
    aten,
    is_misaligned,
    walk,
)

_JOINS = (aten.cat, aten.stack)
# Dequantizing makes temporaries, so it is done in tiles. On a CPU they stay in the cache.
_TILE_ON_CPU = 1 << 19
# On a device each tile costs launches. A codec that has an encoding makes temporaries of about the
# tile's size, at most, and any other may make many times that.
_TILE_ON_DEVICE = 1 << 26
_TILE_WITHOUT_ENCODING = 1 << 22
_CPU = torch.device("cpu")
# On a GPU a check waits for the device, so each matrix is checked only when it is first used.
_checked: WeakSet[Quantized] = WeakSet()
# Some devices lack these.
_RARE_DTYPES = (
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    *(torch.float64, getattr(torch, "float8_e8m0fnu", None)),
)


def scratch_needed(size: int) -> int:
    return round_up(size, DEVICE_ALIGNMENT)


def skip_checks(recipe: Recipe) -> None:
    """For a recipe that will be evaluated only on made-up bytes, to time it."""
    _checked.update(node for node in walk(recipe) if isinstance(node, Quantized))


def _shaped(memory: torch.Tensor, meta: torch.Tensor) -> torch.Tensor:
    if not memory.numel():
        return torch.empty(meta.shape, dtype=meta.dtype, device=memory.device)
    # Each step is left out where it can be, since it gives up the GIL.
    values = memory if meta.dtype == torch.uint8 else memory.view(meta.dtype)
    return values if meta.stride() == (1,) else values.as_strided(meta.shape, meta.stride())


def _bytes_spanned(tensor: torch.Tensor) -> int:
    return elements_spanned(tuple(tensor.shape), tensor.stride()) * tensor.itemsize


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy at the same place in a cache line, so that kernels round it the same way."""
    if not tensor.is_cpu or not tensor.is_contiguous() or not tensor.data_ptr() % CACHE_LINE:
        return tensor.clone()
    memory = torch.empty(tensor.nbytes + CACHE_LINE, dtype=torch.uint8, device="cpu")
    start = (tensor.data_ptr() - memory.data_ptr()) % CACHE_LINE
    return _shaped(memory[start : start + tensor.nbytes], tensor).copy_(tensor)


def parts_of_rows(recipe: Quantized, parts: Parts, start: int, stop: int) -> Parts:
    """What these rows are made from. `start` must be a multiple of the recipe's granule."""
    some = {name: parts[name][recipe.rows_of_part(name, start, stop)] for name in recipe.shares}
    return parts | some


def dequantize_rows(recipe: Quantized, parts: Parts, start: int, out: torch.Tensor) -> None:
    """Fill `out` with the rows from `start`, which must be a multiple of the recipe's granule."""
    where = next(iter(parts.values())).device  # The CPU, if the device lacks their dtype.
    if where != out.device:
        beside_parts = torch.empty_like(out, device=where)
        dequantize_rows(recipe, parts, start, beside_parts)
        out.copy_(beside_parts)
        return
    if out.is_cpu:
        elements = _TILE_ON_CPU
    else:
        elements = _TILE_ON_DEVICE if recipe.codec.encoding else _TILE_WITHOUT_ENCODING
    rows = elements * len(out) // max(1, out.numel())
    step = round_up(max(1, rows), recipe.granule)
    for first in range(0, len(out), step):
        tile = out[first : first + step]
        some = parts_of_rows(recipe, parts, start + first, start + first + len(tile))
        recipe.codec.dequantize(some, tile)


class Evaluator:
    """Call it with a recipe to get the tensor. `bytes_of` gives the stored bytes of an extent.

    New tensors are cut from `scratch` while it lasts, so they live only as long as it does.
    """

    def __init__(
        self,
        bytes_of: Callable[[Extent], torch.Tensor],
        device: torch.device,
        scratch: torch.Tensor | None = None,
    ) -> None:
        self._bytes_of = bytes_of
        self._device = device
        self._scratch = scratch

    def __call__(self, recipe: Recipe) -> torch.Tensor:
        if isinstance(recipe, Stored):
            memory = self._bytes_of(recipe.extent)
            if is_misaligned(recipe):
                memory = self._take(len(memory)).copy_(memory)
            return _shaped(memory, recipe.meta)
        if isinstance(recipe, Constant):
            return recipe.value.to(self._device)
        if isinstance(recipe, Op):
            return self._run_op(recipe)
        if isinstance(recipe, Quantized):
            return self._dequantize(recipe)
        if isinstance(recipe, Edit):
            return self.edit(private_copy(self(recipe.first)), recipe)
        raise CheckpointError(
            "The model uses a weight that the checkpoint lacks, and that transformers would fill "
            "with random numbers. Use a complete checkpoint."
        )

    def edit(self, value: torch.Tensor, edit: Edit) -> torch.Tensor:
        """Replay an in-place change on `value`."""
        part = value
        for view in edit.views:
            part = view(part)
        self._resolve(edit.step)(part)
        return value

    def parts_of(self, recipe: Quantized) -> Parts:
        parts = {name: self(part) for name, part in recipe.parts.items()}
        if recipe.codec.check and recipe not in _checked:
            recipe.codec.check(parts)
            _checked.add(recipe)
        return parts

    def _dequantize(self, recipe: Quantized) -> torch.Tensor:
        parts = self.parts_of(recipe)
        out = self._empty(recipe.meta)
        dequantize_rows(recipe, parts, 0, out)
        return out

    def _run_op(self, recipe: Op) -> torch.Tensor:
        first = map_leaves(recipe.first, Recipe, self)
        step = self._resolve(recipe.step)
        if step.op in COPIES:
            return self._empty(recipe.meta).copy_(first)
        if step.op.overloadpacket in _JOINS:
            out = self._empty(recipe.meta)
            step.op.overloadpacket.out(first, *step.args, **step.kwargs, out=out)
            return out
        return step(first)

    def _resolve(self, step: Step) -> Step:
        """The step with tensors in the place of the recipes among its arguments."""
        arguments: Any = map_leaves((step.args, step.kwargs), Recipe, self)
        return Step(step.op, arguments[0], arguments[1], step.output)

    def _empty(self, meta: torch.Tensor) -> torch.Tensor:
        return _shaped(self._take(_bytes_spanned(meta)), meta)

    def _take(self, size: int) -> torch.Tensor:
        if self._scratch is None or len(self._scratch) < size:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        memory = self._scratch[:size]
        self._scratch = self._scratch[scratch_needed(size) :]
        return memory


class HostEvaluator(Evaluator):
    """Evaluates on the CPU those recipes whose stored dtype the device lacks."""

    def __call__(self, recipe: Recipe) -> torch.Tensor:
        if not _lacks_a_dtype(self._device, recipe):
            return super().__call__(recipe)
        return self._empty(recipe.meta).copy_(self._on_host()(recipe))

    def parts_of(self, recipe: Quantized) -> Parts:
        if not _lacks_a_dtype(self._device, recipe):
            return super().parts_of(recipe)
        return self._on_host().parts_of(recipe)

    def _on_host(self) -> Evaluator:
        return Evaluator(lambda extent: self._bytes_of(extent).cpu(), _CPU)


def evaluator_for(recipes: Iterable[Recipe], device: torch.device) -> type[Evaluator]:
    if device.type != "cpu" and any(_lacks_a_dtype(device, recipe) for recipe in recipes):
        return HostEvaluator
    return Evaluator


def evaluator_of_constants(device: torch.device) -> Evaluator:
    """Make an evaluator for recipes that read nothing from the checkpoint."""

    def no_bytes(extent: Extent) -> torch.Tensor:
        raise AssertionError(f"a recipe outside every unit reads {extent}")

    return Evaluator(no_bytes, device)


def _lacks_a_dtype(device: torch.device, recipe: Recipe) -> bool:
    stored = {node.meta.dtype for node in walk(recipe) if isinstance(node, Stored)}
    return not all(has_dtype(device, dtype) for dtype in stored.intersection(_RARE_DTYPES))

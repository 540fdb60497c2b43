"""The table of kernels: what each supports, and what memory it needs.

A product takes the first that supports it. Nothing is timed, so that one machine makes the same
choice, and so gives the same logits, in every run.
"""

from functools import partial

from layerfeed.weights.kernels import gpu, tiles
from layerfeed.weights.kernels.cpu import entry as cpu
from layerfeed.weights.kernels.cpu.target import AMX, BF16, Target
from layerfeed.weights.kernels.matrix import TILE_ON_CPU, TILE_ON_DEVICE, Case, Kernel


def _upcasts(case: Case) -> bool:
    return not case.is_quantized and case.tile_dtype != case.dtype and case.tokens >= 4


def _is_quantized(case: Case) -> bool:
    return case.is_quantized


def _by_panels(target: Target, instructions: str) -> Kernel:
    supports = partial(cpu.suits_panels, instructions)
    multiply = partial(cpu.multiply_by_panels, target)
    return Kernel(target.name, "cpu", supports, multiply, TILE_ON_CPU)


KERNELS = (
    *gpu.KERNELS,
    _by_panels(AMX, "amx-bf16"),
    _by_panels(BF16, "avx512bf16"),
    Kernel("fused", "cpu", cpu.fuses, cpu.multiply_fused, prepare=cpu.prepare_fused),
    Kernel("expanding", "cpu", cpu.expands, cpu.multiply_expanded, TILE_ON_CPU),
    Kernel("upcasting", "cpu", _upcasts, tiles.multiply_upcast, TILE_ON_CPU),
    Kernel("the plain path", "cpu", _is_quantized, tiles.multiply_by_codec, TILE_ON_CPU),
    Kernel("the plain path", None, _is_quantized, tiles.multiply_by_codec, TILE_ON_DEVICE),
)


def largest_tile(*, on_device: bool) -> int:
    """The most bytes that any kernel can use for its tile, on the CPU or on an accelerator."""
    return max(each.largest_tile for each in KERNELS if (each.device_type != "cpu") == on_device)

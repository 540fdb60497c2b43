"""Which products the generated kernels take. LLVM is not loaded until one of them is needed."""

import torch
from torch import Tensor

from layerfeed.weights.kernels.cpu.target import (
    AVX2,
    AVX512,
    PORTABLE,
    Target,
    cannot_compile,
    has_instructions,
    require_target,
    target_here,
)
from layerfeed.weights.kernels.matrix import Call, Case, Task

# Beyond this many tokens, it is faster to expand a tile and to let the BLAS multiply by it.
_MOST_TOKENS = {AVX512: 128, AVX2: 32, PORTABLE: 8, None: 1}
# The same, on a CPU whose BLAS has instructions for 16 bits. A 16-bit matrix needs no expanding.
_MOST_TOKENS_BESIDE_HALF = {"quantized": 16, "half": 4}
# For `x @ M` with 16 bits, torch is as fast with one token, and upcasting is faster with more.
_TOKENS_DOWN_HALF = range(2, 17)
# With fewer, the fused kernel is faster. With more, torch multiplies by an expanded tile as fast.
_TOKENS_BY_PANELS = range(7, 513)


def suits_panels(instructions: str, case: Case) -> bool:
    """`instructions` is LLVM's name for those that multiply by the panels."""
    is_native = case.dtype == case.tile_dtype == torch.bfloat16 and target_here() is AVX512
    fits = case.tokens in _TOKENS_BY_PANELS and _is_forwards(case)
    return is_native and fits and has_instructions(instructions)


def fuses(case: Case) -> bool:
    target = target_here()
    most = _MOST_TOKENS[target]
    if case.tile_dtype.itemsize == 2:
        most = min(most, _MOST_TOKENS_BESIDE_HALF["quantized" if case.is_quantized else "half"])
    if case.tokens > most:
        return False
    if case.is_quantized:
        return _is_forwards(case)
    # Nobody has measured whether the portable code beats torch's on 16 bits.
    return target in (AVX512, AVX2) and (case.transposed or case.tokens in _TOKENS_DOWN_HALF)


def expands(case: Case) -> bool:
    return case.encoding is not None and case.is_quantized


def _is_forwards(case: Case) -> bool:
    """Whether a quantized matrix is multiplied in the direction that its format was made for."""
    encoding = case.encoding
    return encoding is not None and expands(case) and case.transposed != encoding.rows_are_inputs


def multiply_fused(task: Task) -> Tensor:
    return _multiply(task, is_fused=True)


def prepare_fused(task: Task) -> Call | None:
    from layerfeed.weights.kernels.cpu import products  # `multiply_fused` has loaded LLVM.

    return products.prepare_fused(require_target(), task)


def multiply_expanded(task: Task) -> Tensor:
    return _multiply(task, is_fused=False)


def multiply_by_panels(target: Target, task: Task) -> Tensor:
    from layerfeed.weights.kernels.cpu.panels import call  # `suits_panels` has loaded LLVM.

    return call.multiply(target, task)


def _multiply(task: Task, *, is_fused: bool) -> Tensor:
    target = require_target()
    try:
        from layerfeed.weights.kernels.cpu import products
    except (ImportError, OSError) as error:
        raise cannot_compile(error) from error
    multiply = products.multiply_fused if is_fused else products.multiply_expanded
    return multiply(target, task)

"""The instruction sets for which kernels are generated."""

import functools
import platform
from typing import NamedTuple

import torch

from layerfeed.weights.kernels.matrix import KernelError


class Target(NamedTuple):
    """It has `registers` vectors of `lanes` floats. `cpu` and `features` are in LLVM's words."""

    name: str
    lanes: int
    registers: int
    cpu: str
    features: str = ""


AVX512 = Target("AVX-512", 16, 32, "skylake-avx512", "-prefer-256-bit")
BF16 = Target("AVX-512 BF16", 16, 32, "cooperlake", "-prefer-256-bit")
AMX = Target("AMX", 16, 32, "cooperlake", "-prefer-256-bit,+amx-tile,+amx-bf16")
AVX2 = Target("AVX2", 8, 16, "haswell")
# It uses no instruction by name. Each of its vectors takes two of Arm's 32 registers.
PORTABLE = Target("portable", 8, 16, "generic")


@functools.cache
def target_here() -> Target | None:
    """The one that torch's own kernels use, so `ATEN_CPU_CAPABILITY` sets both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if platform.machine().lower() in ("aarch64", "arm64"):
        return PORTABLE
    return {"AVX512": AVX512, "AVX2": AVX2}.get(capability)


@functools.cache
def has_instructions(name: str) -> bool:
    """Whether this CPU has the feature that LLVM knows by that name."""
    try:
        from llvmlite import binding

        return bool(binding.get_host_cpu_features().get(name))
    except (ImportError, OSError, RuntimeError):  # The fused kernels give the notice for that.
        return False


def require_target() -> Target:
    target = target_here()
    if target is None:
        raise KernelError(
            f"The fused kernels need AVX2 or 64-bit Arm, which torch does not use on this "
            f"{platform.machine()} CPU, so quantized weights take a slower path. If "
            "ATEN_CPU_CAPABILITY is set, unset it. Otherwise use a newer CPU."
        )
    return target


def cannot_compile(error: Exception) -> KernelError:
    cause = str(error).partition("\n")[0]
    return KernelError(
        f"The fused kernels cannot be compiled ({type(error).__name__}: {cause}), so products take "
        "a slower path. Run `pip install --force-reinstall llvmlite`, and check that the system "
        "lets programs generate code."
    )

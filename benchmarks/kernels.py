"""The fused CPU products against torch's bfloat16 product of the same shape."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import report, run_apart
from benchmarks.plain_cpu import ONLY_AVX2

OUTPUTS, INPUTS = 8192, 2048
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
BEYOND_CACHES = max([256 << 20, *(2 * int(size.read_text()[:-2]) << 10 for size in _CACHES)])
ROUNDS = 7
# Each of these should be nearly as fast as a format that has fewer scales, or a simpler layout.
PEERS = {"nvfp4": "mxfp4", "gptq 8-bit": "int8", "mxfp8": "fp8", "int4 by 32": "int4"}
SHARE_OF_THE_PEER = 0.75


def copies_of(name: str) -> tuple[list[Any], int]:
    """Matrices that together exceed the caches, in huge pages as in a ring, and their bits."""
    from layerfeed.common.sizes import round_up
    from layerfeed.pipeline.devices.host_memory import HostMemory
    from layerfeed.weights.kernels.matrix import StoredMatrix
    from tests.support.encodings import PLAIN, SMALL_GROUPS, USUAL, random_matrix

    encoding = (USUAL | SMALL_GROUPS | PLAIN)[name]
    shape = (INPUTS, OUTPUTS) if encoding.rows_are_inputs else (OUTPUTS, INPUTS)
    first, _ = random_matrix(encoding, shape)
    memory, end = HostMemory(2 * BEYOND_CACHES).tensor, 0

    def copy(part: Any) -> Any:
        nonlocal end
        start, end = end, end + round_up(part.nbytes, 64)
        return memory[start : start + part.nbytes].view(part.dtype).view(part.shape).copy_(part)

    copies = []
    while end < BEYOND_CACHES:
        if first.recipe:
            parts = {role: copy(part) for role, part in first.parts.items()}
            copies.append(StoredMatrix.quantized(first.recipe, parts))
        else:
            copies.append(StoredMatrix.half(copy(first.operands.codes)))
    return copies, encoding.bits


def seconds_each(multiply: Callable[[Any], object], matrices: list[Any]) -> float:
    began = time.perf_counter()
    for matrix in matrices:
        multiply(matrix)
    return (time.perf_counter() - began) / len(matrices)


def measure(names: list[str], tokens: int, threads: int) -> dict[str, list[float]]:
    """For each format: its bits, and the seconds of our product, torch's, and ours in bfloat16.

    For one token, the seconds of its peer follow, if it has one.
    """
    import torch

    from layerfeed.weights.kernels.multiplier import Multiplier, Placed
    from layerfeed.weights.kernels.table import largest_tile
    from layerfeed.weights.kernels.upcast import is_faster_here

    torch.set_num_threads(threads)
    tile = torch.empty(largest_tile(on_device=False), dtype=torch.uint8)
    multiplier = Multiplier(torch.device("cpu"), tile, is_faster_here)
    x = torch.randn(tokens, INPUTS).bfloat16()

    def ours(matrix: Any) -> object:
        transposed = not matrix.encoding.rows_are_inputs
        some = x.half() if matrix.encoding.codes == "float16" else x
        return multiplier.multiply(some, [Placed(matrix)], OUTPUTS, None, transposed=transposed)

    def torchs(matrix: Any) -> object:
        return torch.nn.functional.linear(x, matrix.operands.codes)

    # Many tokens take so long that a few matrices are enough, and the caches no longer matter.
    count = None if tokens <= 8 else 2
    plain, _ = copies_of("bfloat16")
    results = {}
    for name in names:
        copies, bits = copies_of(name)
        sides = [(ours, copies[:count]), (torchs, plain[:count]), (ours, plain[:count])]
        if name in PEERS and tokens == 1:
            sides.append((ours, copies_of(PEERS[name])[0]))
        rounds = [[seconds_each(*side) for side in sides] for _ in range(1 + ROUNDS)]
        results[name] = [bits, *map(statistics.median, zip(*rounds[1:], strict=True))]
    return results


def one_token(four_bit_target: float = 2.5) -> None:
    from tests.support.encodings import PLAIN, SMALL_GROUPS, USUAL

    names = [*USUAL, *SMALL_GROUPS, *PLAIN]
    for name, (bits, ours, torchs, _, *peer) in run_apart(measure, names, 1, 1).items():
        target, gain = {4: four_bit_target, 8: 1.5, 16: 1}[bits], torchs / ours
        figure = f"{OUTPUTS * INPUTS / ours / 1e9:.1f} G weights/s, {gain:.2f}x"
        report(f"one token, one core: {name}", figure, f"{target}x", gain >= target)
        if peer:
            share, least = peer[0] / ours, SHARE_OF_THE_PEER
            report(f"  against {PEERS[name]}", f"{share:.2f}x", f"{least}x", share >= least)


def one_token_on_avx2() -> None:
    print("Both sides limited to AVX2:")
    os.environ.update(ONLY_AVX2)
    one_token(1.4)
    for name in ONLY_AVX2:
        del os.environ[name]


def many_tokens() -> None:
    from tests.support.encodings import SMALL_GROUPS, USUAL

    names = [name for name, encoding in (USUAL | SMALL_GROUPS).items() if encoding.bits == 4]
    for tokens in (8, 32, 256):
        for name, (_, ours, torchs, half) in run_apart(
            measure, names, tokens, os.cpu_count()
        ).items():
            figure = f"{ours / torchs:.2f}x torch's, {ours / half:.2f}x ours"
            met = ours <= 1.15 * min(torchs, half)
            report(f"{tokens} tokens, time against bfloat16: {name}", figure, "1.15x", met)


def main() -> None:
    harness.describe_machine()
    harness.run_parts({"one": one_token, "avx2": one_token_on_avx2, "many": many_tokens})


if __name__ == "__main__":
    main()

"""Comparing a GPU kernel with the plain path when it is first used, and giving way if it fails."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from layerfeed.weights import compat
from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.matrix import TILE_ON_DEVICE, Case, Kernel, KernelError, Task

Multiply = Callable[[Task], Tensor]

_MOST_TOKENS = 2
# Of the length of the result. Rounding to bfloat16 gives a fifth of this, and a wrong bit far more.
_TOLERANCE = 0.02


@dataclass
class Trial:
    """What this process knows of one library's kernels. If one fails, all of them give way."""

    library: str
    cure: str
    failure: str | None = None
    passed: set[tuple[object, ...]] = field(default_factory=set)

    def kernel(
        self, name: str, supports: Callable[[Case], bool], multiply: Multiply, *, uses_tile: bool
    ) -> Kernel:
        """A row of the table whose product is on trial."""

        def checked(task: Task) -> Tensor:
            if self.failure:
                raise KernelError(self.failure)
            case = task.case
            # A library may have other code for one token, and for rows that end inside a block.
            width = case.encoding.width if case.encoding else 0
            shape = case.tokens == 1, bool(width and task.matrix.shape[1] % width)
            key = name, case.encoding, case.transposed, case.dtype, task.x.device, shape
            if key not in self.passed:
                self._compare(multiply, task)
                self.passed.add(key)
            return self._attempt(multiply, task)

        return Kernel(name, "cuda", supports, checked, TILE_ON_DEVICE if uses_tile else 0)

    def _compare(self, multiply: Multiply, task: Task) -> None:
        """Use the real matrix, so that what is tried is the very code that is compiled for it."""
        small = task._replace(x=_small_input(task.x))
        found = self._attempt(multiply, small).float()
        expected = tiles.multiply_by_codec(small).float()
        is_finite = expected.isfinite()  # The weights themselves may overflow.
        error = (found - expected).where(is_finite, 0).norm()
        allowed = _TOLERANCE * expected.where(is_finite, 0).norm() + torch.finfo(task.x.dtype).tiny
        if not error <= allowed:
            raise self._give_way("gave other numbers than the plain path")

    def _attempt(self, multiply: Multiply, task: Task) -> Tensor:
        try:
            return multiply(task)
        except Exception as error:
            if compat.is_out_of_memory(error):  # A batch will try again with less.
                raise
            # A compiler's message quotes the source first, and ends with the reason.
            reason = str(error).strip().rpartition("\n")[2]
            raise self._give_way(f"cannot run here ({type(error).__name__}: {reason})") from error

    def _give_way(self, cause: str) -> KernelError:
        self.failure = (
            f"The GPU kernels of {self.library} {cause}. So quantized weights are expanded by "
            f"torch, which is several times slower. {self.cure}"
        )
        return KernelError(self.failure)


def _small_input(like: Tensor) -> Tensor:
    """Values with no pattern that a wrong order could share. torch's random state is left alone."""
    shape = min(len(like), _MOST_TOKENS), like.shape[1]
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    return values.to(like.device, like.dtype)

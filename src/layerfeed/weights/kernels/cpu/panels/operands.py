"""Where the operands of one panel's product lie.

Tokens and outputs are taken in blocks of 16. `x` has a tile for each block of tokens and each step.
A thread's memory has its panel, and then a tile of sums for each pair of blocks in its share.
"""

from typing import NamedTuple

from layerfeed.weights.kernels.cpu.emitter import F32, I16, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.panels.decoding import LINES, OfColumns, OfRows, Part


class Operands(NamedTuple):
    """Each method gives the address of a tile. Outputs and inputs count from the panel's first."""

    emit: Function
    panel: OfRows | OfColumns
    part: Part
    all_sums: Value
    in_share: Value

    @property
    def outputs(self) -> Value:
        return self.part.end_of_outputs - self.part.first_output

    @property
    def inputs(self) -> Value:
        return self.part.end_of_inputs - self.part.first_input

    def x(self, token: Value, first_input: Value) -> Value:
        job = self.emit.job
        return job.x.offset(token * job.width + (self.part.first_input + first_input) * LINES, I16)

    def sums(self, output: Value, token: Value) -> Value:
        return tile_of_sums(self.emit, self.all_sums, self.in_share + output, token)


def tile_of_sums(emit: Function, all_sums: Value, output: Value, token: Value) -> Value:
    return all_sums.offset(output * emit.job.tokens + token * LINES, F32)

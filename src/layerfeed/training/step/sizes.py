"""Cutting a step's rows into micro-batches, and those into passes, by the memory there is."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from layerfeed.batch.memory.footprint import Footprint, Shape, measure_footprint
from layerfeed.batch.memory.room import BYTES_PER_LOGIT, Room, measure_host_room, measure_room
from layerfeed.models import traits
from layerfeed.models.chunks.shared_pass import MOST_CALLS
from layerfeed.models.dimensions import Dimensions
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.training.example import Example

MicroBatch = list[Example]  # The longest row is first.
_FEWEST_TOKENS = 512  # With fewer, a product waits for memory more than it computes.
# On a CPU each thread keeps what it has freed, so smaller micro-batches would save nothing.
_LEAST_WORKING = 768 << 20
_MOST_PADDING = 1 / 8
_FREE_PADDING = 32  # Tokens, which cost less than another micro-batch would.
_FOR_A_LONG_ROW = 1.5  # A room keeps much in reserve, and a row that needs it may have most.
_PINNED_ROUNDING = 2  # torch rounds each pinned tensor up to a power of two.
_LONGEST = 1 << 24
_FLOAT32 = 4


class Cost(NamedTuple):
    """The bytes that a micro-batch holds where it computes, and those that it keeps on the host."""

    waiting: int
    working: int
    kept: int


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What micro-batches take, and the room for them. `host_room` is None without a device."""

    footprint: Footprint
    room: Room
    host_room: int | None
    reserved: int
    hidden_bytes: int
    kept_states: int  # How many hidden states a token keeps for the backward pass.
    waits_inside_blocks: bool
    may_pad: bool
    has_whole_logits: bool = False

    @classmethod
    def measure(cls, model: StreamedModel, reserved: int) -> Self:
        footprint, sizes = measure_footprint(model), Dimensions(model)
        room, pipeline = measure_room(model, footprint), runtime_of(model).pipeline
        streams = sizes.get("hc_mult", "altup_num_inputs", default=1)  # Of the residual.
        return cls(
            footprint=footprint,
            room=room,
            host_room=None if room.overcommits else measure_host_room(model),
            reserved=reserved,
            hidden_bytes=sizes.hidden * sizes.itemsize,
            kept_states=sizes.layers * (streams + pipeline.routes_experts),
            waits_inside_blocks=not pipeline.lends_whole_blocks,
            may_pad=traits.ignores_padding(model),
        )

    @property
    def tokens_at_once(self) -> int:
        """The most in a micro-batch, unless one row has more."""
        per_token = self._cost(1, 1).working
        wanted = max(max(self.room.working, _LEAST_WORKING) // per_token, _FEWEST_TOKENS)
        return max(1, min(wanted, (self.room.total - self.reserved) // (2 * per_token)))

    @property
    def longest_row(self) -> int:
        roomy = self.scaled(_FOR_A_LONG_ROW)
        lengths = range(1, _LONGEST)
        return bisect.bisect(lengths, False, key=lambda n: not roomy._holds([self._cost(1, n)]))

    def scaled(self, share: float) -> Self:
        host_room = self.host_room and int(self.host_room * share)
        return replace(self, room=self.room.scaled(share), host_room=host_room)

    def passes(
        self, rows: Sequence[Example], tokens_at_once: int, *, training: bool
    ) -> list[list[MicroBatch]]:
        """The micro-batches of each pass. The first in a pass is taken whatever it needs."""
        passes: list[list[MicroBatch]] = []
        costs: list[Cost] = []
        for batch in self._micro_batches(rows, tokens_at_once):
            cost = self._cost_of(batch)
            costs.append(cost if training else cost._replace(kept=0))
            if not passes or len(costs) > MOST_CALLS or not self._holds(costs):
                passes.append([])
                del costs[:-1]
            passes[-1].append(batch)
        return passes

    def heap_allowance(self, passes: list[list[MicroBatch]]) -> int:
        """What the process may take for these. Each thread keeps what it has freed, if it may."""
        totals = (sum(sum(self._cost_of(batch)) for batch in batches) for batches in passes)
        return min(self.room.total, self.reserved + max(totals))

    def _micro_batches(self, rows: Sequence[Example], tokens_at_once: int) -> list[MicroBatch]:
        batches: list[MicroBatch] = []
        for row in sorted(rows, key=lambda row: -len(row.ids)):
            if batches and self._go_together([*batches[-1], row], tokens_at_once):
                batches[-1].append(row)
            else:
                batches.append([row])
        return batches

    def _go_together(self, batch: MicroBatch, tokens_at_once: int) -> bool:
        length = len(batch[0].ids)
        tokens = len(batch) * length
        padding = tokens - sum(len(row.ids) for row in batch)
        most_padding = max(_FREE_PADDING, tokens * _MOST_PADDING) if self.may_pad else 0
        fits = self._holds([self._cost_of(batch)])
        return fits and tokens <= tokens_at_once and padding <= most_padding

    def _cost_of(self, batch: MicroBatch) -> Cost:
        return self._cost(len(batch), len(batch[0].ids))

    def _cost(self, rows: int, length: int) -> Cost:
        tokens = rows * length
        forward = self.footprint.cost(Shape(rows, length))
        # A block's graph holds about what its forward call makes, and its gradients as much again.
        working = 2 * forward.total
        if self.has_whole_logits:
            working += tokens * self.footprint.vocabulary * BYTES_PER_LOGIT
        at_the_head = 2 * _FLOAT32 * tokens * self.hidden_bytes
        kept = tokens * self.kept_states * self.hidden_bytes
        if self.waits_inside_blocks:
            kept += forward.total
        return Cost(max(forward.waiting, at_the_head), working, kept)

    def _holds(self, costs: list[Cost]) -> bool:
        needed = sum(cost.waiting for cost in costs) + max(cost.working for cost in costs)
        kept = sum(cost.kept for cost in costs)
        if self.host_room is None:
            needed += kept
        elif kept * _PINNED_ROUNDING > self.host_room:
            return False
        return needed + self.reserved <= self.room.total

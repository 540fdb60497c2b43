"""How long the device computes in a pass of a batch."""

import functools
import math
from typing import NamedTuple

from layerfeed.models import traits
from layerfeed.models.dimensions import Dimensions
from layerfeed.pipeline.units import Unit, picked_share, used_share
from layerfeed.planning.contents import packed_in, weights_in
from layerfeed.planning.jobs.layer_work import LayerWork
from layerfeed.planning.jobs.passes import Capacity, Passes
from layerfeed.planning.jobs.unopened import Placement
from layerfeed.planning.typical_pass import typical_pass
from layerfeed.planning.workload import Workload, conversion_seconds
from layerfeed.weights.partition import Partition

# The time in Python, which does not grow with the model's width. So that it follows the machine,
# it is counted in steps: one is the small operations of a layer on a single token.
_STEPS_PER_LAYER_CALL = 12
_STEPS_PER_STREAMED_WEIGHT = 2  # In each call.
_STEPS_PER_EXPERT = 5  # For each that a call picks.
_STEPS_PER_ROW = 4


class Computing(NamedTuple):
    """The seconds of a pass for what every token uses, and for the experts that are picked."""

    shared: float
    experts: float

    @property
    def total(self) -> float:
        return self.shared + self.experts


class _Products:
    """Multiplying by the weights of some units, apart from `without` bytes of them."""

    def __init__(
        self, workload: Workload, partition: Partition, units: list[Unit], without: int = 0
    ) -> None:
        self._workload = workload
        self._packed = packed_in(partition, units)
        packed_size = sum(recipe.meta.nbytes for recipe in self._packed)
        size = sum(weight.nbytes for weight in weights_in(partition, units))
        self._plain_size = max(0, size - packed_size - without)
        self.seconds = functools.cache(self._seconds)

    def _seconds(self, tokens: int) -> float:
        seconds = self._workload.seconds_for_packed(self._packed, tokens)
        if self._plain_size:
            seconds += self._plain_size * self._workload.seconds_per_byte(tokens)
        return seconds


def _streamed_weights(placement: Placement, units: list[Unit]) -> int:
    """How many weights, or slices of one, these units hold that are lent anew in each pass."""
    resident = set(placement.allocation.resident)
    return len(placement.partition.pieces_in(unit for unit in units if unit not in resident))


class PassTimer:
    """Cuts a pass into the engine's calls, and measures each size of call once."""

    def __init__(self, placement: Placement, capacity: Capacity, workload: Workload) -> None:
        model = capacity.memory.model
        partition = placement.partition
        one_token = typical_pass(partition, placement.allocation)
        self._capacity = capacity
        self._footprint = capacity.memory.footprint
        self._workload = workload
        self._sizes = sizes = Dimensions(model)
        self._window = traits.sliding_window(model)

        work = LayerWork(sizes, model.dtype, model.device)
        self._between_products = functools.cache(work.between_products)
        self._attention = functools.cache(work.attention)
        self._choosing = functools.cache(work.choosing)

        self._step = self._between_products(1)
        self._streamed_weights = _streamed_weights(placement, one_token.recurring)
        self._steps_for_picks = _STEPS_PER_STREAMED_WEIGHT * _streamed_weights(
            placement, one_token.picked
        ) + _STEPS_PER_EXPERT * len(one_token.picked)

        # Only the last token of a prompt meets the head.
        self._head_size = sizes.vocabulary * sizes.hidden * sizes.itemsize
        self._body = _Products(workload, partition, one_token.recurring, without=self._head_size)
        self._picks = _Products(workload, partition, one_token.picked)
        self._picked_share = picked_share(one_token.experts)
        self._converting = Computing(
            conversion_seconds(partition, one_token.recurring, placement.allocation, model.device),
            conversion_seconds(partition, one_token.picked, placement.allocation, model.device),
        )

    def time(self, passes: Passes) -> Computing:
        """The seconds of one of these passes."""
        capacity = self._capacity
        job = capacity.job
        shared = self._converting.shared + passes.choosing_rows * _STEPS_PER_ROW * self._step
        experts = self._converting.experts * self._times_one_tokens_picks(passes.tokens)
        calls = 0.0
        if passes.prompt_tokens:
            count = math.ceil(passes.prompt_tokens / capacity.memory.room.tokens_at_once)
            tokens = math.ceil(passes.prompt_tokens / count)
            shared += count * (self._call(tokens) + self._prompt_attention(tokens))
            experts += count * self._experts(tokens)
            calls += count
        if passes.decoding_rows:
            count = math.ceil(passes.decoding_rows / capacity.rows_in_a_call)
            rows = math.ceil(passes.decoding_rows / count)
            length = job.prompt_tokens + math.ceil(job.new_tokens / 2)
            shared += count * (self._call(rows) + self._all_attention(rows, length - 1, length))
            experts += count * self._experts(rows)
            calls += count

        calls_that_choose = min(calls, passes.choosing_rows)
        rows = math.ceil(passes.choosing_rows / calls_that_choose)
        head = self._head_size * self._workload.seconds_per_byte(rows)
        shared += calls_that_choose * (head + self._choosing(rows))
        return Computing(shared, experts)

    def _call(self, tokens: int) -> float:
        """One call, without its attention, its experts and the head."""
        per_layer = self._between_products(tokens) + _STEPS_PER_LAYER_CALL * self._step
        lending = self._streamed_weights * _STEPS_PER_STREAMED_WEIGHT * self._step
        return self._body.seconds(tokens) + self._sizes.layers * per_layer + lending

    def _experts(self, tokens: int) -> float:
        """One call's experts. Many tokens pick nearly all of them, and each gets a few."""
        if not self._picked_share:
            return 0
        times = self._times_one_tokens_picks(tokens)
        products = self._picks.seconds(max(1, round(tokens / times)))
        return times * (products + self._steps_for_picks * self._step)

    def _times_one_tokens_picks(self, tokens: float) -> float:
        """The experts that this many tokens pick, for each that one token picks."""
        share = self._picked_share
        return used_share(share, tokens) / share if share else 0

    def _prompt_attention(self, tokens: int) -> float:
        """The attention of a call with whole prompts, or with the middle part of a long one."""
        length = self._capacity.job.prompt_tokens
        if tokens < length:
            start = (length - tokens) // 2
            return self._all_attention(1, start, start + tokens)
        rows = round(tokens / length)
        return self._all_attention(rows, 0, length) * tokens / (rows * length)

    def _all_attention(self, rows: int, start: int, stop: int) -> float:
        """Every layer's attention for the tokens from `start` to `stop` of some rows."""
        footprint = self._footprint
        if not footprint.cached_per_layer:
            return 0
        unseen = max(0, start - (self._window or start))
        seconds = footprint.full_layers * self._attention(rows, start, stop)
        seconds += footprint.sliding_layers * self._attention(rows, start - unseen, stop - unseen)
        if start:
            seconds += footprint.full_layers * self._expanding(rows * start)
        return seconds

    def _expanding(self, keys: int) -> float:
        """Latent attention caches a compressed form, which one layer expands again in each call."""
        sizes = self._sizes
        outputs = sizes.heads * (sizes.get("qk_nope_head_dim") + sizes.get("v_head_dim"))
        size = sizes.get("kv_lora_rank") * outputs * sizes.itemsize
        return size * self._workload.seconds_per_byte(keys) if size else 0

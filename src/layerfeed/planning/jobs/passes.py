"""The passes that a batch makes for rows of one size, by the engine's own budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.memory.footprint import Shape
from layerfeed.common.errors import OptionError
from layerfeed.common.sizes import format_size
from layerfeed.models import traits

MOST_ACTIVE = 1024  # The default of `--max-active`.


class Job(NamedTuple):
    """Rows whose prompts share no beginning, and which all reach their last new token."""

    rows: int
    prompt_tokens: int
    new_tokens: int

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens


@dataclass(frozen=True, kw_only=True)
class Passes:
    """`count` passes that do the same work. The amounts are those of one pass, on average."""

    count: float
    prompt_tokens: float = 0
    decoding_rows: float
    choosing_rows: float  # Those that decode, and those whose prompt ends.
    cache_bytes_copied: float

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.decoding_rows


class Capacity:
    """How much of a job fits at once. Micro-batches serve a model that the paged engine cannot."""

    def __init__(self, job: Job, memory: MemoryEstimate) -> None:
        self.job = job
        self.memory = memory
        is_paged = traits.obstacle_to_own_masks(memory.model) is None
        self._budget = Budget.of(memory) if is_paged else None

    @property
    def fitting_rows(self) -> float:
        """How many rows have room together. It is under 1 if a row needs more than its share."""
        if self._budget:
            return min(self._budget.rows, self._budget.slots / self.job.length)
        shape = Shape(rows=1, prompt=self.job.prompt_tokens, new=self.job.new_tokens)
        return self.memory.room.waiting / self.memory.footprint.cost(shape).waiting

    @property
    def rows(self) -> int:
        """How many rows run together."""
        return max(1, min(self.job.rows, MOST_ACTIVE, int(self.fitting_rows)))

    @property
    def rows_in_a_call(self) -> int:
        """How many rows decode in one call of the model."""
        job, room = self.job, self.memory.room
        if self._budget is None:  # A micro-batch keeps the size that its prompts allow.
            return max(1, min(room.rows_at_once, room.tokens_at_once // job.prompt_tokens))
        rows = min(self.rows, room.tokens_at_once)
        while rows > 1 and not self._budget.holds_call(rows, rows * job.length):
            rows = math.ceil(rows / 2)
        return rows

    def prefill_passes(self, rows: int) -> int:
        """The passes that take in the prompts of this many rows."""
        if self._budget is None:
            return 1
        most_tokens = self._budget.tokens_with_host(rows * self.job.length, rows)
        return math.ceil(rows * self.job.prompt_tokens / most_tokens)

    def cache_bytes_copied(self, rows: float) -> float:
        """The part of these rows' caches that waits on the host, and goes to the GPU each pass."""
        budget = self._budget
        if budget is None:
            return 0
        slots = max(1, int(rows * self.job.length))
        return slots * budget.slot * budget.layers_on_host(slots) / budget.layers

    def check_one_row_fits(self) -> None:
        if self._budget and self.job.length > self._budget.slots_for_one_row:
            raise OptionError(
                f"A row of {self.job.length:,} tokens does not fit in the "
                f"{format_size(self.memory.room.free)} that is free. Plan for shorter rows, or "
                "on a machine with more memory."
            )


def passes_of(capacity: Capacity) -> list[Passes]:
    """The rows run in groups, each of which starts as the one before leaves room for it."""
    full_groups, left_over = divmod(capacity.job.rows - 1, capacity.rows)
    passes = _passes_of_groups(capacity, capacity.rows, full_groups, is_followed=True)
    passes += _passes_of_groups(capacity, left_over + 1, 1, is_followed=False)
    return [each for each in passes if each.count]


def _passes_of_groups(
    capacity: Capacity, rows: int, groups: int, *, is_followed: bool
) -> list[Passes]:
    job = capacity.job
    prefills = capacity.prefill_passes(rows)
    steps = job.new_tokens - 1  # The first new token comes with the prompt.
    # A row decodes as soon as its own prompt is in, so some steps share a pass with later prompts.
    shared_steps: float = min(prefills - 1, steps) if rows > 1 else 0
    plain_passes = steps - shared_steps
    if not is_followed:  # No prompts come after the last row's.
        shared_steps /= 2
        plain_passes = steps
    beside_prompts = rows * shared_steps / prefills
    in_plain_pass = rows * (steps - shared_steps) / (plain_passes or 1)
    copied = capacity.cache_bytes_copied(rows)
    with_prompts = Passes(
        count=groups * prefills,
        prompt_tokens=rows * job.prompt_tokens / prefills,
        decoding_rows=beside_prompts,
        choosing_rows=beside_prompts + rows / prefills,
        cache_bytes_copied=copied * job.prompt_tokens / job.length,
    )
    plain = Passes(
        count=groups * plain_passes,
        decoding_rows=in_plain_pass,
        choosing_rows=in_plain_pass,
        cache_bytes_copied=copied * (1 - job.new_tokens / 2 / job.length),
    )
    return [with_prompts, plain]

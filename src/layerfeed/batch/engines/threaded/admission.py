"""Which rows run together, and how many micro-batches run at once."""

import sys
from collections.abc import Iterable

from layerfeed.batch.engines.oversize import Oversize, TooLargeError
from layerfeed.batch.memory.estimate import SMALLEST_CHUNK, MemoryEstimate
from layerfeed.batch.memory.footprint import Cost, Shape
from layerfeed.batch.memory.room import BYTES_PER_LOGIT
from layerfeed.batch.rows import MicroBatch, Row, shape_of
from layerfeed.models import traits

# Padding may make a micro-batch this many times as long, and a few tokens more.
PADDING_SHARE = 1.25
_FREE_PADDING = 64
# After running out of memory, the room grows by an eighth for each roomful of work that ends well.
_REGROWTH = 1 / 8


class Admission:
    """Fits micro-batches into the memory that is free, and into less once that has run out.

    `room` is the part of `memory.room` that may be used now.
    """

    def __init__(self, memory: MemoryEstimate, oversize: Oversize) -> None:
        model = memory.model
        self.room = memory.room
        self._share = 1.0
        self._memory = memory
        self._footprint = memory.footprint
        self._oversize = oversize
        self._may_pad = traits.ignores_padding(model)
        self._context_length = traits.context_length(model) or sys.maxsize

    def group(self, rows: Iterable[Row]) -> list[MicroBatch]:
        """Make micro-batches of rows of similar length, each as large as computes well."""
        groups: list[list[Row]] = []
        for row in sorted(rows, key=lambda row: (row.length, row.tokens_left)):
            if groups and self._can_run_together([*groups[-1], row]):
                groups[-1].append(row)
            else:
                groups.append([row])
        return [self.micro_batch(group) for group in groups]

    def micro_batch(self, rows: list[Row], chunk: int | None = None) -> MicroBatch:
        """Make one micro-batch. A lone row goes in chunks if it must, or if `chunk` is given."""
        shape = self._shape_alone(rows[0], chunk) if len(rows) == 1 else shape_of(rows)
        cost = self._footprint.cost(shape)
        most_logits = max(self.room.most_logits, cost.working // BYTES_PER_LOGIT)
        return MicroBatch(rows, shape, cost, most_logits, unfinished=set(rows))

    def cost_alone(self, row: Row) -> Cost:
        """What a row would take in a micro-batch of its own."""
        return self._footprint.cost(self._shape_alone(row))

    def refusal(self, batch: MicroBatch) -> TooLargeError | None:
        """The error for a row that is not to be tried.

        Either the system would kill the process, or rows no larger than it keep failing.
        """
        if len(batch.rows) > 1:
            return None
        prefill = self._footprint.cost(batch.shape.prefill)
        is_fatal = self.room.overcommits and max(prefill.waiting, prefill.working) > self.room.free
        return self._oversize.refusal(batch.shape, fits=not is_fatal)

    def admits(self, batch: MicroBatch, running: list[MicroBatch]) -> bool:
        """Whether a micro-batch fits beside the running ones. Any may run alone."""
        if not running:
            return True
        costs = [each.cost for each in (batch, *running)]
        return self.room.taken_by(costs) <= self.room.waiting

    def note_start(self, starting: list[MicroBatch], running: list[MicroBatch]) -> None:
        """Record the memory in use, in case it runs out. `running` includes those `starting`."""
        waiting = sum(batch.cost.waiting for batch in running)
        working = max(batch.cost.working for batch in running)
        for batch in running:
            batch.peak = max(batch.peak, waiting + working)
        for batch in starting:
            batch.share = self._share
            self._oversize.warn_if_risky(batch.rows[0], batch.cost.total)
            if batch.shape.chunk:
                self._oversize.warn_of_chunks(batch.shape.prompt, batch.shape.chunk)

    def note_success(self, batch: MicroBatch) -> None:
        """Let a room that has shrunk grow back a little."""
        self._oversize.note_success()
        if self._share < 1:
            roomfuls = min(1, batch.cost.waiting / max(1, self.room.waiting))
            self._set_share(self._share * (1 + _REGROWTH * roomfuls))

    def shrink(self, failed: MicroBatch) -> list[MicroBatch]:
        """Make smaller micro-batches for the rows of one that ran out of memory.

        Raises:
            TooLargeError: If nothing smaller is left to try for a lone row.
        """
        rows = failed.rows_left()
        ran_alone = len(failed.rows) == 1 and failed.peak <= failed.cost.total
        if ran_alone:
            return [self._retry_alone(failed)] if rows else []

        # Several may fail for one cause, and each then comes to the same share.
        used = min(failed.share, failed.peak / max(1, self._memory.room.total))
        self._set_share(min(self._share, used / 2))
        self._oversize.warn_of_shrinking()
        return self.group(rows)

    def _set_share(self, share: float) -> None:
        self._share = min(1, share)
        self.room = self._memory.room.scaled(self._share)

    def _shape_alone(self, row: Row, chunk: int | None = None) -> Shape:
        shape = shape_of([row])
        return shape.in_chunks(chunk or self._memory.choose_chunk(shape))

    def _can_run_together(self, rows: list[Row]) -> bool:
        shape = shape_of(rows)
        # Every row runs on to the last one's end, which must not pass the model's positions.
        longest = max(len(row.ids) + row.max_new_tokens for row in rows)
        if shape.prompt + shape.new > max(self._context_length, longest):
            return False

        unpadded = sum(row.length for row in rows)
        most_tokens = unpadded * PADDING_SHARE + _FREE_PADDING if self._may_pad else unpadded
        return (
            shape.rows <= self.room.rows_at_once
            and shape.tokens <= min(most_tokens, self.room.tokens_at_once)
            and self.room.holds(self._footprint, shape)
        )

    def _retry_alone(self, failed: MicroBatch) -> MicroBatch:
        """The next thing to try for one row that ran out of memory with nothing beside it."""
        shape = failed.shape
        if self._smaller_chunks_may_help(failed):
            return self.micro_batch(failed.rows, max(SMALLEST_CHUNK, shape.width // 4))

        reached = (shape if failed.has_prefilled else shape._replace(new=0)).in_chunks(None)
        if not (failed.is_second_try or self._oversize.is_long(reached)):
            again = self.micro_batch(failed.rows, shape.chunk)  # The shortage may have passed.
            again.is_second_try = True
            return again
        raise self._oversize.ran_out(reached) from failed.error

    def _smaller_chunks_may_help(self, failed: MicroBatch) -> bool:
        """Whether to try them. They make a prefill smaller, and do nothing for the cache."""
        if failed.has_prefilled or failed.shape.width <= SMALLEST_CHUNK:
            return False
        least = self._footprint.cost(failed.shape.prefill.in_chunks(SMALLEST_CHUNK))
        return least.waiting <= self.room.free and self._memory.takes_chunks

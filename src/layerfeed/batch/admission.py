"""Which rows run together, and how many micro-batches run at once."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from layerfeed.batch.memory import footprint
from layerfeed.batch.memory import room as _room
from layerfeed.batch.memory.footprint import Cost, Shape
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.sizes import format_size
from layerfeed.models import traits

log = logging.getLogger("layerfeed")
PADDING_SHARE, _FREE_PADDING = 1.25, 64
# After running out of memory, the room grows by an eighth for each roomful of work that ends well.
_REGROWTH = 1 / 8
_BYTES_PER_LOGIT = 16  # It, and the float32 copies that scoring makes.


@dataclass(eq=False)
class Row:
    """`key` is the caller's own."""

    key: Any
    ids: list[int]
    max_new_tokens: int = 0
    options: Any = None


@dataclass(eq=False)
class MicroBatch:
    """Rows that run as one call. `most_logits` is how many a step of scoring may hold.

    `share` is the part of the room that was in use when it started, and `peak` the most that all
    micro-batches took while it ran. Generating sets `has_prefilled`.
    """

    rows: list[Row]
    shape: Shape
    cost: Cost
    most_logits: int
    share: float = 1.0
    peak: int = 0
    has_prefilled: bool = False
    is_second_try: bool = False
    unfinished: set[Row] = field(default_factory=set)
    error: BaseException | None = None


class TooLargeError(LayerfeedError):
    """A row does not fit in this machine's memory, even alone. Other rows may."""


class Admission:
    """Fits micro-batches into the memory that is free, and into less once that has run out."""

    def __init__(self, model: Any, *, keeps_apart: bool) -> None:
        self._model, self._keeps_apart = model, keeps_apart
        self._footprint = footprint.measure(model)
        self.room = self._whole_room = _room.measure(model, self._footprint)
        self._share = 1.0
        self._pads = traits.ignores_padding(model)
        self._context = traits.context_length(model) or 1 << 60
        self._has_shrunk = self._has_chunked = False

    def group(self, rows: Iterable[Row]) -> list[MicroBatch]:
        groups: list[list[Row]] = []
        for row in sorted(rows, key=lambda row: (len(row.ids), row.max_new_tokens)):
            if not (groups and self._can_share([*groups[-1], row])):
                groups.append([])
            groups[-1].append(row)
        return [self.micro_batch(group) for group in groups]

    def micro_batch(self, rows: list[Row], chunk: int | None = None) -> MicroBatch:
        shape = _shape_of(rows)
        if len(rows) == 1:
            chunk = chunk or _room.choose_chunk(
                self._model, self._footprint, self._whole_room, shape
            )
            shape = shape._replace(chunk=chunk)
        cost = self._footprint.cost(shape)
        most_logits = max(self.room.working, cost.working) // _BYTES_PER_LOGIT
        return MicroBatch(rows, shape, cost, most_logits, unfinished=set(rows))

    def refusal(self, batch: MicroBatch) -> TooLargeError | None:
        """For a row that must not even be tried, since the system would kill the process."""
        if not self.room.overcommits or len(batch.rows) > 1:
            return None
        is_fatal = max(self._footprint.cost(batch.shape.prefill)) > self.room.free
        return self._too_large(batch) if is_fatal else None

    def admits(self, batch: MicroBatch, running: list[MicroBatch]) -> bool:
        """Any micro-batch may run alone."""
        costs = [each.cost for each in (batch, *running)]
        return not running or self.room.taken_by(costs) <= self.room.waiting

    def note_start(self, starting: list[MicroBatch], running: list[MicroBatch]) -> None:
        """`running` includes those that are starting."""
        waiting, working = zip(*(batch.cost for batch in running), strict=True)
        for batch in running:
            batch.peak = max(batch.peak, sum(waiting) + max(working))
        for batch in starting:
            batch.share = self._share
            if batch.shape.chunk and not self._has_chunked:
                self._has_chunked = True
                _room.warn_of_chunks(batch.shape, self.room)

    def note_success(self, batch: MicroBatch) -> None:
        if self._share < 1:
            roomfuls = min(1, batch.cost.waiting / max(1, self.room.waiting))
            self._set_share(self._share * (1 + _REGROWTH * roomfuls))

    def with_less(self, failed: MicroBatch) -> list[MicroBatch]:
        """Smaller micro-batches for the rows of one that ran out of memory.

        Raises:
            TooLargeError: If nothing smaller is left to try for a long row.
            LayerfeedError: If the row is short, so that others would fail as well.
        """
        rows = [row for row in failed.rows if row in failed.unfinished]
        if len(failed.rows) == 1 and failed.peak <= sum(failed.cost):  # It ran alone.
            return [self._try_again(failed)] if rows else []
        # Several may fail for one cause, and each then comes to the same share.
        used = min(failed.share, failed.peak / max(1, self._whole_room.total))
        self._set_share(min(self._share, used / 2))
        if not self._has_shrunk:
            self._has_shrunk = True
            log.warning(
                "The batch ran out of memory on %s, and goes on with fewer rows at a time.",
                self._model.device,
            )
        return self.group(rows)

    def _set_share(self, share: float) -> None:
        self._share = min(1, share)
        self.room = self._whole_room.scaled(self._share)

    def _try_again(self, failed: MicroBatch) -> MicroBatch:
        """For one row that ran out of memory with nothing beside it."""
        shape = failed.shape
        if self._chunks_may_help(failed):
            width = shape.chunk or shape.prompt
            return self.micro_batch(failed.rows, max(_room.SMALLEST_CHUNK, width // 4))
        reached = shape if failed.has_prefilled else shape.prefill
        if sum(self._footprint.cost(reached._replace(chunk=None))) > self._whole_room.total / 4:
            raise self._too_large(failed) from failed.error
        if failed.is_second_try:
            raise LayerfeedError(
                f"There is no memory left on {self._model.device}, even for one prompt of "
                f"{shape.prompt:,} tokens. {self._cure()}"
            ) from failed.error
        again = self.micro_batch(failed.rows, shape.chunk)  # The shortage may have passed.
        again.is_second_try = True
        return again

    def _chunks_may_help(self, failed: MicroBatch) -> bool:
        """They make a prefill smaller, and do nothing for the cache."""
        shape = failed.shape
        if failed.has_prefilled or (shape.chunk or shape.prompt) <= _room.SMALLEST_CHUNK:
            return False
        least = self._footprint.cost(shape.prefill._replace(chunk=_room.SMALLEST_CHUNK))
        return least.waiting <= self.room.free and traits.takes_chunks(self._model)

    def _too_large(self, batch: MicroBatch) -> TooLargeError:
        reply = " with its reply" if batch.has_prefilled else ""
        cure = " Or allow fewer new tokens." if batch.has_prefilled else ""
        return TooLargeError(
            f"A prompt of {batch.shape.prompt:,} tokens{reply} does not fit in the "
            f"{format_size(self.room.free)} that is free on {self._model.device}. "
            f"{self._cure()}{cure}"
        )

    def _cure(self) -> str:
        option = "host_memory" if self._model.device.type == "cpu" else "device_memory"
        return f"Pass a smaller {option} to leave more room, or use a machine with more memory."

    def _can_share(self, rows: list[Row]) -> bool:
        shape, lengths = _shape_of(rows), [len(row.ids) for row in rows]
        # Every row runs on to the last one's end, which must not pass the model's positions.
        longest = max(len(row.ids) + row.max_new_tokens for row in rows)
        if shape.prompt + shape.new > max(self._context, longest):
            return False
        if self._keeps_apart and (shape.is_padded or rows[0].max_new_tokens != shape.new):
            return False
        most_tokens = sum(lengths) * PADDING_SHARE + _FREE_PADDING if self._pads else sum(lengths)
        return (
            shape.rows <= self.room.rows_at_once
            and shape.tokens <= min(most_tokens, self.room.tokens_at_once)
            and self.room.holds(self._footprint, shape)
        )


def _shape_of(rows: list[Row]) -> Shape:
    lengths = {len(row.ids) for row in rows}
    new = max(row.max_new_tokens for row in rows)
    return Shape(len(rows), max(lengths), new, is_padded=len(lengths) > 1)

"""Which rows run: they are admitted while the cache has room, and paused when it has none."""

from collections import deque
from collections.abc import Callable
from typing import Generic

from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.interface import Reporter, Update
from layerfeed.batch.engines.oversize import Oversize
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.cache import Cache
from layerfeed.batch.engines.paged.limits import Limits
from layerfeed.batch.engines.paged.planner import Entry
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.paged.spill import blocks_of
from layerfeed.batch.memory.footprint import Shape
from layerfeed.batch.rows import Result, Row
from layerfeed.common.errors import OptionError
from layerfeed.models.running.feed import runtime_of

# A row is admitted with room for up to this many new tokens. Most end long before their limit, and
# one that finds no room later only has its cache computed again.
_EXPECTED_TOKENS = 256
_FEWEST_EXPECTED = 8


class RowScheduler(Generic[Result]):
    """Holds each row until it has a result. Only the `running` ones have slots in the `cache`."""

    def __init__(
        self,
        budget: Budget,
        start: Callable[[Row], Sequence[Result]],
        oversize: Oversize,
        retention: Retention | None,
    ) -> None:
        model = budget.memory.model
        self._budget = budget
        self._start = start
        self._oversize = oversize
        self._retention = retention
        self._pipeline = runtime_of(model).pipeline
        self._can_spill = bool(budget.waiting_on_host and blocks_of(model))
        self.cache = Cache(budget, self._pipeline.device, retention)
        self.limits = Limits(budget.memory.room.tokens_at_once)

        self.running: dict[Row, Entry] = {}
        self._added: deque[Row] = deque()
        self._paused: deque[Entry] = deque()  # They have begun, and wait for room in the cache.
        self._results: dict[Row, Result | Exception] = {}
        self._reporter = Reporter()
        self._steps = 0
        self._longest_reply = 0
        self._has_a_row_ended = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._added or self._paused)

    def is_running(self, entry: Entry) -> bool:
        return entry.sequence.row in self.running

    def add(self, row: Row) -> None:
        self._added.append(row)
        self._reporter.add(row)

    def cancel(self, row: Row) -> None:
        if row in self.running:
            self.cache.release(self.running.pop(row))
        elif row in self._added:
            self._added.remove(row)
        self._paused = deque(entry for entry in self._paused if entry.sequence.row is not row)
        self._reporter.remove(row)

    def schedule(self) -> None:
        """Choose the rows of the next pass."""
        self._steps += 1
        self._make_room_for_new_tokens()
        self._admit()

    def pause(self, entry: Entry) -> None:
        """Free a running row's slots. It is the next to be admitted, and starts from its tokens."""
        del self.running[entry.sequence.row]
        self.cache.release(entry)
        self._paused.appendleft(entry)

    def finish(self, entry: Entry, result: Result | Exception) -> None:
        if self.running.pop(entry.sequence.row, None):
            self.cache.release(entry)
            self._results[entry.sequence.row] = result

    def take_updates(self) -> list[Update[Result]]:
        results, self._results = self._results, {}
        return self._reporter.updates(results)

    def note_reply(self, length: int) -> None:
        self._longest_reply = max(self._longest_reply, length)

    def note_done(self, rows: int) -> None:
        """This many rows have ended well in one step."""
        self._has_a_row_ended = True
        self.limits.note_finished(rows)
        self._oversize.note_success()

    def expected_tokens(self) -> int:
        """The new tokens that the running rows have room kept for."""
        return sum(map(self._expected_of, self.running.values()))

    def most_tokens(self, slots: int, rows: int) -> int:
        """In a pass, beside a cache of this size."""
        budget = self._budget
        measure = budget.tokens_with_host if self._can_spill else budget.tokens_on_device
        return min(measure(slots, rows), self.limits.tokens_in_a_pass)

    def start_again_with_less(self, calls: list[int], error: Exception) -> None:
        """Pause all rows and empty the cache, since calls of these sizes ran out of memory."""
        entries = list(self.running.values())
        if entries and not self.limits.shrink(len(entries), calls):
            too_large = self._oversize.ran_out(_shape_of(entries[0]))
            too_large.__cause__ = error
            self.finish(entries[0], too_large)
        elif len(entries) > 1:
            self._oversize.warn_of_shrinking()
        while self.running:
            self.pause(self._youngest())
        self.cache.close()
        self.cache = Cache(self._budget, self._pipeline.device, self._retention)

    def _make_room_for_new_tokens(self) -> None:
        """Give the latest tokens their slots. The youngest rows pause if there are too few."""
        running = self.running
        lacking = sum(entry.sequence.length - len(entry.slots) for entry in running.values())
        while len(running) > 1 and self.cache.table.held + lacking > self._budget.slots:
            youngest = self._youngest()
            lacking -= youngest.sequence.length - len(youngest.slots)
            self.pause(youngest)
        for entry in list(running.values()):
            if entry.sequence.length > self._budget.slots_for_one_row and len(running) == 1:
                self.finish(entry, self._oversize.too_large(_shape_of(entry)))
            else:
                self.cache.hold(entry)

    def _admit(self) -> None:
        """Start waiting rows in their order, while the cache and this pass have room for them."""
        running = self.running
        most_rows = min(self._budget.rows, self.limits.rows)
        reserved = self.expected_tokens()
        while len(running) < most_rows and (entry := self._next_waiting()):
            reserved += self._expected_of(entry)
            slots = self.cache.table.held + self.cache.cost_of(entry)
            size = self.cache.size_for(slots, reserved)
            is_pass_full = self.cache.table.unfilled >= self.most_tokens(size, len(running) + 1)
            if running and (is_pass_full or slots + reserved > self._budget.slots):
                self._paused.appendleft(entry)
                return
            self._oversize.warn_if_risky(entry.sequence.row, (slots + reserved) * self._budget.slot)
            entry.admitted_at = self._steps
            running[entry.sequence.row] = entry
            self.cache.hold(entry)

    def _next_waiting(self) -> Entry | None:
        """The next row that needs a pass. Those before it that need none get their results."""
        while self._added and not self._paused:
            row = self._added.popleft()
            try:
                entry = Entry(self._start(row))
            except OptionError as error:
                self._results[row] = error
                continue
            known = len(row.ids) + self._reporter.reported(row)  # A grammar may have forced more.
            self._pipeline.metrics.count_tokens(len(entry.sequence.tokens) - known)
            fits = entry.sequence.length <= self._budget.slots_for_one_row
            if entry.sequence.is_done:
                self._results[row] = entry.sequence.result()
            elif refusal := self._oversize.refusal(_shape_of(entry), fits=fits):
                self._results[row] = refusal
            else:
                return entry
        return self._paused.popleft() if self._paused else None

    def _expected_of(self, entry: Entry) -> int:
        """Where all replies turn out to be short, as labels are, many more rows fit."""
        expected = _EXPECTED_TOKENS
        if self._has_a_row_ended:
            expected = min(expected, max(_FEWEST_EXPECTED, 2 * self._longest_reply))
        return min(entry.sequence.row.tokens_left, expected)

    def _youngest(self) -> Entry:
        return next(reversed(self.running.values()))


def _shape_of(entry: Entry) -> Shape:
    row = entry.sequence.row
    return Shape(rows=1, prompt=len(row.ids), new=len(row.progress.token_ids))

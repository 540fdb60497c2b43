"""What a batch says and decides when its rows are too large for the memory."""

import logging
import math
from collections.abc import Callable

from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.memory.footprint import Shape
from layerfeed.batch.rows import Row
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.sizes import format_size

log = logging.getLogger("layerfeed")
# After this many rows in succession have not fitted, the rows that are no smaller are not tried.
_MOST_FAILURES = 8
_MOST_WARNINGS = 10


class TooLargeError(LayerfeedError):
    """A row does not fit in this machine's memory, even alone. Other rows may."""


class Oversize:
    """Each `Shape` here is that of one row, with the new tokens that it has reached.

    With `name_of`, which says what a row is called, one that may end the job is named in the log.
    If it `gives_up`, repeated failures end the tries. A server does not, as memory may come back.
    """

    def __init__(
        self,
        memory: MemoryEstimate,
        name_of: Callable[[Row], str] | None = None,
        *,
        gives_up: bool = True,
    ) -> None:
        self._gives_up = gives_up
        self._memory = memory
        self._device = memory.model.device
        self._name_of = name_of
        self._warnings_left = _MOST_WARNINGS
        self._has_warned_of_shrinking = False
        self._has_warned_of_chunks = False
        self._failures = 0  # The rows that have not fitted, since some work last ended well.
        self._last_failure: tuple[Shape, str] | None = None

    def refusal(self, shape: Shape, *, fits: bool) -> TooLargeError | None:
        """The error for a row that cannot fit, or is no smaller than those that keep failing."""
        if self._gives_up and self._last_failure and self._failures >= _MOST_FAILURES:
            failed, message = self._last_failure
            if shape.prompt >= failed.prompt and shape.new >= failed.new:
                return TooLargeError(message)
        return None if fits else self.too_large(shape._replace(new=0))

    def too_large(self, shape: Shape) -> TooLargeError:
        what = f"A prompt of {shape.prompt:,} tokens"
        cure = self._cure()
        if shape.new:
            what += " with its reply"
            cure += " Or allow fewer new tokens."
        free = format_size(self._memory.room.free)
        return TooLargeError(
            f"{what} does not fit in the {free} that is free on {self._device}. {cure}"
        )

    def is_long(self, shape: Shape) -> bool:
        """Whether the row itself can be why memory ran out."""
        return self._memory.footprint.cost(shape).total > self._memory.room.total / 4

    def ran_out(self, shape: Shape) -> TooLargeError:
        """The error for a row that has run out of memory alone, with nothing left to try."""
        error = self.too_large(shape)
        if not (shape.new or self.is_long(shape)):
            error = TooLargeError(
                f"There is no memory left on {self._device}, even for one prompt of "
                f"{shape.prompt:,} tokens. {self._cure()}"
            )
        self._failures += 1
        self._last_failure = (shape, str(error))
        return error

    def note_success(self) -> None:
        self._failures = 0

    def warn_if_risky(self, row: Row, size: int) -> None:
        """Name a row that may get the process killed, since nothing can be said afterwards."""
        room = self._memory.room
        if room.overcommits and size > room.total and self._name_of and self._warnings_left:
            self._warnings_left -= 1
            log.warning(
                "%s starts now. It may need %s of memory, and %s is free, so the system may kill "
                "the job. %s",
                self._name_of(row),
                format_size(size),
                format_size(room.free),
                self._cure(),
            )

    def name_suspect(self, rows: list[Row], failure: BaseException) -> None:
        """Name the longest row after a device's failure, which its size may have caused."""
        if self._name_of and rows and isinstance(failure, RuntimeError):
            row = max(rows, key=lambda row: len(row.ids))
            name = self._name_of(row)
            log.warning("%s (%s tokens) was running at the failure.", name, f"{len(row.ids):,}")

    def warn_of_shrinking(self) -> None:
        if not self._has_warned_of_shrinking:
            self._has_warned_of_shrinking = True
            log.warning(
                "The batch ran out of memory on %s, and goes on with fewer rows at a time.",
                self._device,
            )

    def warn_of_chunks(self, prompt: int, chunk: int) -> None:
        if not self._has_warned_of_chunks:
            self._has_warned_of_chunks = True
            self._memory.warn_of_passes(prompt, math.ceil(prompt / chunk))

    def _cure(self) -> str:
        option = "host_memory" if self._device.type == "cpu" else "device_memory"
        return f"Pass a smaller {option} to leave more room, or use a machine with more memory."

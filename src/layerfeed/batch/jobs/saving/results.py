"""What every output does. Each row's id names its job, so the saved rows are the resume state."""

from abc import ABC, abstractmethod

from layerfeed.batch.jobs.saving.reasons import Reasons
from layerfeed.batch.jobs.saving.tally import Tally


class Output(ABC):
    """The results of a job. Its properties are those of the `Tally` of the rows that are saved."""

    def __init__(self, label: str, job: str, total: int) -> None:
        self.label = label
        self.job = job
        self._total = total
        self._tally = self._new_tally()

    @property
    def saved(self) -> bytearray:
        return self._tally.saved

    @property
    def count(self) -> int:
        return self._tally.count

    @property
    def failures(self) -> int:
        return self._tally.failures

    @property
    def reasons(self) -> Reasons:
        return self._tally.reasons

    def row_id(self, index: int) -> str:
        return self._tally.row_id(index)

    def save(self, rows: list[bytes]) -> None:
        """Add lines of output. They are durable once this returns."""
        if rows:
            self._append(b"".join(rows))
            for row in rows:
                self._tally.add(row)

    def retry_failed(self) -> None:
        """Count the rows that failed as unsaved, so that new results take their places."""
        if self.failures:
            self._reopen()
            self._tally.forget_failures()

    @abstractmethod
    def finish(self) -> None:
        """Give the output its final form, once every row has been saved."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _append(self, data: bytes) -> None: ...

    @abstractmethod
    def _reopen(self) -> None:
        """Get ready for a second result of each row that failed."""

    def _new_tally(self) -> Tally:
        return Tally(self.label, self.job, self._total)

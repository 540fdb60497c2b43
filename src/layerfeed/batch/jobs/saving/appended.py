"""An output on this machine, to which rows are appended."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from layerfeed.batch.jobs.saving.locked_file import LockedFile
from layerfeed.batch.jobs.saving.results import Output


class AppendedOutput(Output):
    """The file is in its final form at all times, and holds each row at most once."""

    def __init__(self, path: Path, job: str, total: int) -> None:
        super().__init__(str(path), job, total)
        self._file = LockedFile(path, self.label)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._file.keep_only(line for line, _ in self._tally.load(self._file.lines()))
            on_failure.pop_all()

    def finish(self) -> None:
        """There is nothing left to do."""

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> None:
        self._file.append([data])

    def _reopen(self) -> None:
        """Take the error rows out. After a kill they are rows to do, like any that is missing."""
        self._file.replace(self._good_lines())

    def _good_lines(self) -> Iterator[bytes]:
        for line, added in self._new_tally().load(self._file.lines()):
            if added and not added.has_failed:
                yield line

"""An output that is written whole, once all its rows have been saved beside it."""

import contextlib
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from layerfeed.batch.jobs.saving.results import Output
from layerfeed.batch.jobs.saving.tally import Tally
from layerfeed.common import text
from layerfeed.common.errors import ChangedError, StoreError, UnreachableError
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

_MOST_LOOKS = 10  # A look at a bucket fails only when another worker ends during it.
_MOST_BYTES_IN_MEMORY = 8 << 20

# A row's index in the input, and the line that was saved for it.
SavedRow = tuple[int, bytes]


class Form(Protocol):
    """What the finished output looks like."""

    def write(self, job: str, rows: Iterable[SavedRow]) -> Iterator[bytes]:
        """The output's content, in pieces. Each row comes once, in any order."""

    def read(self, job: str, folder: Destination, output: FileInfo) -> Iterator[bytes]:
        """The lines that were saved for an output's rows. It may raise for another file."""


class AsSaved:
    """The form of an output that is the saved lines themselves."""

    def write(self, job: str, rows: Iterable[SavedRow]) -> Iterator[bytes]:
        return (line for _, line in rows)

    def read(self, job: str, folder: Destination, output: FileInfo) -> Iterator[bytes]:
        return folder.lines(output)


class JoinedOutput(Output):
    """Rows are saved in parts, and joined at the end. A subclass says where the parts lie.

    Several workers may share it, since none removes a part that has rows before the output holds
    them. A row may have several results, and then one that is no error wins.
    """

    def __init__(
        self, label: str, job: str, total: int, folder: Destination, name: str, form: Form
    ) -> None:
        super().__init__(label, job, total)
        self._folder = folder
        self._name = name
        self._form = form
        self._is_joined = False
        self._is_retry = False

    def finish(self) -> None:
        """Join the parts into the output, and remove them."""
        _despite_other_workers(self._finish)

    def close(self) -> None:
        self._folder.close()

    @abstractmethod
    def _list_parts(self, *, refuses_others: bool = False) -> list[FileInfo]:
        """This job's parts. A part has no version."""

    @abstractmethod
    def _add_last_part(self, lines: Iterable[bytes]) -> None:
        """Save lines that `_list_parts` is to put after all the others."""

    @abstractmethod
    def _remove(self, parts: list[FileInfo]) -> None: ...

    def _reopen(self) -> None:
        """The output stays as it is until every new result has been saved beside it."""
        self._is_joined = False
        self._is_retry = True

    def _resume(self) -> None:
        """Tally the rows in the output and in its parts."""

        def look() -> None:
            # Listed first, since any part that is gone by then is in the output.
            parts = self._list_parts(refuses_others=True)
            tally = self._tally_of(self._find_output())
            self._is_joined = self._is_final(tally, parts)
            if not (self._is_joined or tally.is_complete):
                self._load(tally, parts)
            self._tally = tally

        _despite_other_workers(look)

    def _finish(self) -> None:
        parts = self._list_parts()
        if self._is_joined:
            self._remove(parts)
            return
        output = self._find_output()  # Hours may have passed since it was looked for.
        tally = self._tally_of(output)
        # An error that came again is written too, since its reason may be another by now.
        has_news = self._is_retry and tally.failures
        if has_news or not self._is_final(tally, parts):
            if output and tally.count:  # Some file systems empty a file as they start to write it.
                self._add_last_part(self._lines_of(output))
                parts = self._list_parts()
            tally = self._join(parts, output)
        self._tally = tally
        self._is_joined = True
        self._remove(parts)

    def _find_output(self) -> FileInfo | None:
        return self._folder.find(self._name)

    def _lines_of(self, output: FileInfo) -> Iterator[bytes]:
        """The whole rows of the output, as they are saved."""
        lines = self._form.read(self.job, self._folder, output)
        for line, added in self._new_tally().load(lines):
            if added:
                yield _plain(line)

    def _tally_of(self, output: FileInfo | None) -> Tally:
        """The rows that the output holds. It raises for any other content."""
        tally = self._new_tally()
        if output and output.size:
            tally.load_all(self._form.read(self.job, self._folder, output))
        return tally

    def _is_final(self, tally: Tally, parts: list[FileInfo]) -> bool:
        """Whether an output with this tally has every row, and no error that a part mends."""
        if not tally.is_complete:
            return False
        failures = tally.failures
        if failures:
            self._load(tally, parts)
        return tally.failures == failures

    def _load(self, tally: Tally, parts: list[FileInfo]) -> None:
        for part in filter(_has_rows, parts):
            tally.load_all(self._folder.lines(part))

    def _join(self, parts: list[FileInfo], output: FileInfo | None) -> Tally:
        """Write the output over the one that was seen, and return the tally of its rows."""
        tally = self._new_tally()
        pieces = self._form.write(self.job, self._each_row_once(parts, tally))
        try:
            self._folder.write(self._name, pieces, sum(part.size for part in parts))
        except StoreError as error:
            # A faster worker removes the parts, and on Azure its commit voids this upload.
            if isinstance(error, UnreachableError) or self._find_output() == output:
                raise
            raise ChangedError(str(error)) from None
        return tally

    def _each_row_once(self, parts: list[FileInfo], tally: Tally) -> Iterator[SavedRow]:
        """The rows of these parts without repeats. Errors wait, since a later part may mend one."""
        seen = self._new_tally()
        with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY) as errors:
            for part in filter(_has_rows, parts):
                for line, added in seen.load(self._folder.lines(part)):
                    if added and added.has_failed:
                        errors.write(_plain(line))
                    elif added:
                        tally.note(added)
                        yield added.index, _plain(line)
            errors.seek(0)
            for line, added in tally.load(errors):
                if added:
                    yield added.index, line
        if not tally.is_complete:
            raise StoreError(f"Parts of {self.label} have gone. Run the same command again.")


def _plain(line: bytes) -> bytes:
    return text.without_mark(line).rstrip() + b"\n"


def _has_rows(part: FileInfo) -> bool:
    """A blank part is never read, since the worker that wrote it removes it at once."""
    return part.size > len(b"\n")


def _despite_other_workers(step: Callable[[], None]) -> None:
    """Try again if a worker that ended meanwhile replaced the output or removed a part."""
    for _ in range(_MOST_LOOKS - 1):
        with contextlib.suppress(ChangedError):
            return step()
    return step()

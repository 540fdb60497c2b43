"""An output on this machine that cannot grow row by row, such as a table in the input's order."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from layerfeed.batch.jobs.saving.joined import Form, JoinedOutput
from layerfeed.batch.jobs.saving.locked_file import LockedFile
from layerfeed.batch.jobs.saving.tally import Tally
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

_SUFFIX = ".layerfeed-rows"


class JournalledOutput(JoinedOutput):
    """Its only part is the journal, a file beside it whose lock keeps other jobs out."""

    def __init__(self, path: Path, job: str, total: int, form: Form) -> None:
        super().__init__(str(path), job, total, Destination(path.parent, {}), path.name, form)
        self._journal_path = path.with_name(path.name + _SUFFIX)
        self._journal = LockedFile(self._journal_path, self.label)
        self._is_open = True
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            tally = Tally(str(self._journal_path), job, total)
            self._journal.keep_only(line for line, _ in tally.load(self._journal.lines()))
            self._resume()
            on_failure.pop_all()

    def close(self) -> None:
        if self._is_open and not self._journal.size:
            self._remove(self._list_parts())
        self._journal.close()
        self._is_open = False
        super().close()

    def _append(self, data: bytes) -> None:
        self._journal.append([data])

    def _add_last_part(self, lines: Iterable[bytes]) -> None:
        self._journal.append(lines)

    def _list_parts(self, *, refuses_others: bool = False) -> list[FileInfo]:
        return [FileInfo(self._journal_path.name, self._journal.size, "")]

    def _remove(self, parts: list[FileInfo]) -> None:
        self._journal.close()  # Windows removes no open file.
        self._is_open = False
        self._folder.remove(*(part.name for part in parts))

"""Which of a job's rows an output holds. Each row's id names its job and its place in the input."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from layerfeed.batch.jobs.saving.reasons import Reasons
from layerfeed.common import text
from layerfeed.common.errors import OptionError

VERSION = 1
_ROW_ID = re.compile(r"batch_req_v(?P<version>\d+)_(?P<job>[0-9a-f]+)_(?P<index>\d+)")
_PADDING = b" \t\r\n\0"  # A crash can leave zeros at the end of a file.


class OtherJobError(OptionError):
    """The output holds the rows of the job whose id is `job`."""

    def __init__(self, message: str, job: str) -> None:
        super().__init__(message)
        self.job = job


@dataclass(frozen=True)
class Added:
    """A result that a tally has taken: the `index` of its row, and its `error` if it is one."""

    index: int
    error: Any

    @property
    def has_failed(self) -> bool:
        return self.error is not None


def row_id(job: str, index: int) -> str:
    return f"batch_req_v{VERSION}_{job}_{index}"


class Tally:
    """The rows that have been seen in an output, or in its parts.

    `saved` has a byte for each row of the input, which is 1 once its result is seen. `count` is
    the number of those, and `failures` the number of errors among them. A row's first result
    counts, unless it is an error and a later one is not. `reasons` keeps even such an error.
    """

    def __init__(self, label: str, job: str, total: int) -> None:
        self._label = label
        self._job = job
        self.saved = bytearray(total)
        self.count = 0
        self.failures = 0
        self.reasons = Reasons()
        self._failed = bytearray(total)

    @property
    def is_complete(self) -> bool:
        return self.count == len(self.saved)

    def row_id(self, index: int) -> str:
        return row_id(self._job, index)

    def forget_failures(self) -> None:
        """Count the rows that failed as unseen."""
        for index, has_failed in enumerate(self._failed):
            if has_failed:
                self.saved[index] = 0
        self.count -= self.failures
        self.failures = 0
        self.reasons = Reasons()
        self._failed = bytearray(len(self.saved))

    def load_all(self, lines: Iterable[bytes]) -> None:
        for _ in self.load(lines):
            pass

    def load(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Added | None]]:
        """Tally stored lines. It yields each whole one, and the result that it adds."""
        for line in lines:
            row = text.without_mark(line).strip(_PADDING)
            if not line.endswith(b"\n") and self._is_cut(row):
                return
            yield line, self.add(row) if row else None

    def _is_cut(self, row: bytes) -> bool:
        """Whether it is the start of one of this job's rows, and less than all of it."""
        start = b'{"id": "' + self.row_id(0).removesuffix("0").encode()
        if not (row.startswith(start) or start.startswith(row)):
            return False
        try:
            json.JSONDecoder().raw_decode(text.decode(row))
        except (ValueError, RecursionError):
            return True
        return False

    def add(self, row: bytes) -> Added | None:
        """Count a row as saved, unless it is a repeat. It raises for any other content."""
        try:
            fields = json.loads(row)
            id_parts = _ROW_ID.fullmatch(fields["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            id_parts = None
        if id_parts is None:
            raise self.foreign_content()
        self.check_job(id_parts)
        added = Added(int(id_parts["index"]), fields.get("error"))
        if added.index >= len(self.saved):
            raise self.foreign_content()
        mends = self._failed[added.index] and not added.has_failed
        if self.saved[added.index] and not mends:
            return None
        self.note(added)
        return added

    def note(self, added: Added) -> None:
        """Count a result in place of any that its row had."""
        self.count += 1 - self.saved[added.index]
        self.failures += added.has_failed - self._failed[added.index]
        self.saved[added.index] = 1
        self._failed[added.index] = added.has_failed
        if added.has_failed:
            self.reasons.add(added.error)

    def check_job(self, name: re.Match[str]) -> None:
        """Refuse a row's id, or a part's name, that is of another version or another job."""
        version = name["version"]
        if int(version) != VERSION:
            raise OptionError(f"{self._label} is in format version {version}. Upgrade layerfeed.")
        if name["job"] != self._job:
            cause = "is of a job with another prompt, or another input, model, adapter or dtype"
            raise OtherJobError(self._refusal(cause), name["job"])

    def foreign_content(self) -> OptionError:
        cause = "holds something other than this job's rows, and is left as it is"
        if self.count:
            cause += ". Remove any line that was damaged"
        return OptionError(self._refusal(cause))

    def _refusal(self, cause: str) -> str:
        return f"{self._label} {cause}. Give another output, or move this one away."

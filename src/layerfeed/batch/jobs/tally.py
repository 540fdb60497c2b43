"""Which of a job's rows an output holds. Each row's id names its job and its place in the input."""

import json
import re
from collections.abc import Iterable, Iterator

from layerfeed.batch.jobs.reasons import Reasons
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


class Tally:
    """The rows that have been seen in an output, or in its parts.

    `saved` has a byte for each row of the input, which is 1 once its result is seen. `count` is
    the number of those, and `failures` the number of errors among them.
    """

    def __init__(self, label: str, job: str, total: int) -> None:
        self._label = label
        self._job = job
        self.saved = bytearray(total)
        self.count = 0
        self.failures = 0
        self.reasons = Reasons()

    @property
    def is_complete(self) -> bool:
        return self.count == len(self.saved)

    def row_id(self, index: int) -> str:
        return f"batch_req_v{VERSION}_{self._job}_{index}"

    def load_all(self, lines: Iterable[bytes]) -> None:
        for _ in self.load(lines):
            pass

    def load(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Tally stored lines. It yields each whole one, and whether it adds a row."""
        for line in lines:
            row = text.without_mark(line).strip(_PADDING)
            if not line.endswith(b"\n") and self._is_cut(row):
                return
            is_new = self.add(row) if row else False
            yield line, is_new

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

    def add(self, row: bytes) -> bool:
        """Count a row as saved, and return whether it is new. It raises for any other content."""
        try:
            fields = json.loads(row)
            row_id = _ROW_ID.fullmatch(fields["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            row_id = None
        if row_id is None:
            raise self.foreign_content()
        self.check_job(row_id)
        index = int(row_id["index"])
        if index >= len(self.saved):
            raise self.foreign_content()
        if self.saved[index]:
            return False
        self.saved[index] = 1
        self.count += 1
        if fields.get("error") is not None:
            self.failures += 1
            self.reasons.add(fields["error"])
        return True

    def check_job(self, name: re.Match[str]) -> None:
        """Refuse a row's id, or a part's name, that is of another version or another job."""
        version = name["version"]
        if int(version) != VERSION:
            raise OptionError(f"{self._label} is in format version {version}. Upgrade layerfeed.")
        if name["job"] != self._job:
            cause = "is the output of a job with another input, model, adapter or dtype"
            raise OtherJobError(self._refusal(cause), name["job"])

    def foreign_content(self) -> OptionError:
        cause = "holds something other than this job's rows, and is left as it is"
        if self.count:
            cause += ". Remove any line that was damaged"
        return OptionError(self._refusal(cause))

    def _refusal(self, cause: str) -> str:
        return f"{self._label} {cause}. Give another output, or move this one away."

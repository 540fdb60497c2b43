"""A table's output: the input's rows in their order, each with its result."""

import json
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from layerfeed.batch.jobs.saving.joined import SavedRow
from layerfeed.batch.jobs.saving.tally import row_id
from layerfeed.batch.jobs.tables.records import ADDED_COLUMNS
from layerfeed.batch.jobs.tables.table import Table
from layerfeed.common.errors import OptionError
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

VERSION = 1

# A row's values for the added columns.
Result = list[Any]


def saved_line(row_id: str, result: Result) -> bytes:
    """The line that holds a result until the table is written."""
    fields = dict(zip(ADDED_COLUMNS, result, strict=True))
    return json.dumps({"id": row_id, **fields}).encode() + b"\n"


class TableForm(ABC):
    """A table's rows have no ids, so the output as a whole has a seal.

    That is a checksum of the job's id and of the results in their order. So an output whose rows
    were sorted is never taken for the job's own, and its results never go to the wrong rows.
    """

    def __init__(self, table: Table, label: str) -> None:
        self._table = table
        self._label = label

    def write(self, job: str, rows: Iterable[SavedRow]) -> Iterator[bytes]:
        """The results wait in a temporary file, since they come in another order than they go."""
        offsets = array("Q", [0]) * self._table.count
        with tempfile.TemporaryFile(prefix="layerfeed-") as waiting:
            size = 0
            for index, line in rows:
                offsets[index] = size
                size += waiting.write(line)

            def results() -> Iterator[Result]:
                for offset in offsets:
                    waiting.seek(offset)
                    fields = json.loads(waiting.readline())
                    yield [fields[column] for column in ADDED_COLUMNS]

            seal = xxhash.xxh3_64()
            for line in _saved_lines(job, results()):
                seal.update(line)
            yield from self._write(results(), seal.intdigest())

    def read(self, job: str, folder: Destination, output: FileInfo) -> Iterator[bytes]:
        """Whether the lines are this job's is known only at their end, where it raises if not."""
        stored_seal, results = self._read(folder, output)
        seal = xxhash.xxh3_64()
        for index, line in enumerate(_saved_lines(job, results)):
            if index == self._table.count:
                raise self._not_ours()
            seal.update(line)
            yield line
        if seal.intdigest() != stored_seal:
            raise self._not_ours()

    @abstractmethod
    def _write(self, results: Iterator[Result], seal: int) -> Iterator[bytes]: ...

    @abstractmethod
    def _read(self, folder: Destination, output: FileInfo) -> tuple[int, Iterator[Result]]:
        """An output's seal and results. Both raise for a file that is no output of a table."""

    def _check_version(self, version: int) -> None:
        if version != VERSION:
            raise OptionError(f"{self._label} is in format version {version}. Upgrade layerfeed.")

    def _not_ours(self) -> OptionError:
        return OptionError(
            f"{self._label} holds something other than this job's rows, and is left as it is. It "
            "may have been edited, or be the output of a job with another input, model, prompt, "
            "option, adapter or dtype. Give another output, or move this one away."
        )


def _saved_lines(job: str, results: Iterable[Result]) -> Iterator[bytes]:
    return (saved_line(row_id(job, index), result) for index, result in enumerate(results))

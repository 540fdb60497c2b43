"""A table's output as Parquet."""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from layerfeed.batch.jobs.range_reader import RangeReader
from layerfeed.batch.jobs.tables.forms import VERSION, Result, TableForm
from layerfeed.batch.jobs.tables.parquet import BLOCK_BYTES, batches_in, open_parquet
from layerfeed.batch.jobs.tables.records import ADDED_COLUMNS
from layerfeed.batch.jobs.tables.schema import Columns
from layerfeed.batch.jobs.tables.table import Table
from layerfeed.common.errors import ChangedError, LayerfeedError
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

_KEY = b"layerfeed"
_FORMAT = "layerfeed-table"
_GROUP_BYTES = 16 << 20


class _Sink(io.RawIOBase):
    """A file that keeps what is written to it only until that is taken."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def take(self) -> list[bytes]:
        pieces = self._pieces
        self._pieces = []
        return pieces


class ParquetForm(TableForm):
    """The version and the seal are in the file's metadata."""

    def __init__(self, table: Table, label: str) -> None:
        super().__init__(table, label)
        self._columns = Columns(table)
        self._schema = self._columns.schema
        for name in ADDED_COLUMNS:
            self._schema = self._schema.append(pa.field(name, pa.string()))

    def _write(self, results: Iterator[Result], seal: int) -> Iterator[bytes]:
        about = json.dumps({"format": _FORMAT, "version": VERSION, "seal": f"{seal:016x}"})
        schema = self._schema.with_metadata({**(self._schema.metadata or {}), _KEY: about})
        sink = _Sink()
        with pq.ParquetWriter(sink, schema) as writer:
            for group in self._groups(results):
                writer.write_table(pa.Table.from_batches(group))
                yield from sink.take()
        yield from sink.take()

    def _groups(self, results: Iterator[Result]) -> Iterator[list[pa.RecordBatch]]:
        """The output's rows, in row groups that take little memory."""
        group = []
        size = 0
        for chunk in self._table.chunks():
            own = self._columns.batch_of(chunk).columns
            its_results = itertools.islice(results, len(chunk.records))
            added = [pa.array(values, pa.string()) for values in zip(*its_results, strict=True)]
            batch = pa.RecordBatch.from_arrays([*own, *added], schema=self._schema)
            group.append(batch)
            size += batch.nbytes
            if size >= _GROUP_BYTES:
                yield group
                group = []
                size = 0
        if group:
            yield group

    def _read(self, folder: Destination, output: FileInfo) -> tuple[int, Iterator[Result]]:
        def read_range(start: int, end: int) -> bytes:
            data = folder.read(output.name, start, min(end, output.size))
            if folder.find(output.name) != output:
                raise ChangedError(
                    f"{self._label} changed while it was read. Run the same command."
                )
            return data

        with self._refusing_others():
            file = open_parquet(RangeReader(output.name, output.size, read_range, BLOCK_BYTES))
            about = json.loads(file.schema_arrow.metadata[_KEY])
            self._check_version(about["version"])
            seal = int(about["seal"], 16)
        if file.schema_arrow.names != self._schema.names:  # A column of the user's would be lost.
            raise self._not_ours()
        return seal, self._results_in(file)

    def _results_in(self, file: pq.ParquetFile) -> Iterator[Result]:
        with self._refusing_others():
            for batch in batches_in(file, list(ADDED_COLUMNS)):
                columns = [batch.column(name).to_pylist() for name in ADDED_COLUMNS]
                yield from map(list, zip(*columns, strict=True))

    @contextlib.contextmanager
    def _refusing_others(self) -> Iterator[None]:
        try:
            yield
        except LayerfeedError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError):
            raise self._not_ours() from None

"""Reading Parquet, a few pages at a time."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.records import CHUNK_ROWS, Chunk, Record
from layerfeed.common.errors import OptionError

BLOCK_BYTES = 4 << 20


class ParquetFile:
    """Its chunks keep their Arrow types."""

    unit = "row"

    def __init__(self, files: InputFiles, name: str | None) -> None:
        self._files = files
        self._name = name

    def chunks(self) -> Iterator[Chunk]:
        label = self._files.label_of(self._name)
        count = 0
        with self._files.opened(self._name) as file:
            try:
                for batch in batches_in(open_parquet(file)):
                    records = _records_of(batch, count + 1, label)
                    count += len(records)
                    yield Chunk(records, batch)
            except pa.ArrowException as error:
                raise OptionError(
                    f"{label} is damaged, cut short, or not Parquet ({error}). Copy it again, or "
                    "give it the suffix of what it holds."
                ) from None


def open_parquet(file: Any) -> pq.ParquetFile:
    """Without a buffer a whole row group would be read at once, and that may be the whole file."""
    return pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)


def batches_in(file: pq.ParquetFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    # Given all the groups at once, pyarrow holds on to what it has read of each.
    for group in range(file.num_row_groups):
        yield from file.iter_batches(CHUNK_ROWS, [group], columns, use_threads=False)


def _records_of(batch: pa.RecordBatch, first_number: int, label: str) -> list[Record]:
    names = batch.schema.names
    for name in names:
        if names.count(name) > 1:
            raise OptionError(f"{label} has two columns named {name!r}. Rename one.")
    rows = zip(*map(_values_of, batch.columns), strict=True)
    return [
        Record(number, dict(zip(names, cells, strict=True)))
        for number, cells in enumerate(rows, first_number)
    ]


def _values_of(column: pa.Array) -> list[Any]:
    """A column's values in Python, or as text where Python has no type that would hold them."""
    values: list[Any]
    # With pandas installed nanoseconds would come as its types, and the job's id would differ.
    if getattr(column.type, "unit", None) == "ns":
        column = column.cast(pa.string())
    try:
        values = column.to_pylist()
    except OverflowError:  # A date beyond the year 9999.
        values = column.cast(pa.string()).to_pylist()
    return values

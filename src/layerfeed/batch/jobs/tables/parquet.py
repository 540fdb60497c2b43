"""Reading Parquet, a few pages at a time."""

from collections.abc import Callable, Iterator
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
    column = _with_text_for(column, lambda kind: getattr(kind, "unit", None) == "ns")
    try:
        values = column.to_pylist()
    except OverflowError:  # A date beyond the year 9999.
        values = _with_text_for(column, pa.types.is_temporal).to_pylist()
    return values


def _with_text_for(column: pa.Array, is_chosen: Callable[[pa.DataType], bool]) -> pa.Array:
    """The column with the values of the chosen types as text, at any depth."""

    def changed(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([changed_field(field) for field in kind])
        if pa.types.is_map(kind):
            return pa.map_(changed_field(kind.key_field), changed_field(kind.item_field))
        if pa.types.is_list(kind):
            return pa.list_(changed_field(kind.value_field))
        if pa.types.is_large_list(kind):
            return pa.large_list(changed_field(kind.value_field))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(changed_field(kind.value_field), kind.list_size)
        return pa.string() if is_chosen(kind) else kind

    def changed_field(field: pa.Field) -> pa.Field:
        return field.with_type(changed(field.type))

    wanted = changed(column.type)
    return column if wanted == column.type else column.cast(wanted)

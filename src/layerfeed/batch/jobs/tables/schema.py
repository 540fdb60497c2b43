"""The Arrow types of a table's columns, for an output in Parquet.

All that could fail is tried before the job starts, since the output is written only at its end.
"""

import logging

import pyarrow as pa
import pyarrow.parquet as pq

from layerfeed.batch.jobs.tables.records import Chunk, as_text
from layerfeed.batch.jobs.tables.table import Table
from layerfeed.common.errors import OptionError

log = logging.getLogger("layerfeed")
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)


class Columns:
    """Parquet's columns keep their types. Those of JSON get the type that holds all their values.

    One that no type holds, such as numbers among texts, becomes text.
    """

    def __init__(self, table: Table) -> None:
        self._as_text: set[str] = set()
        self.schema = _united(table) if table.schemas else self._infer(table)

    def batch_of(self, chunk: Chunk) -> pa.RecordBatch:
        if chunk.arrow is not None:
            return _fitted(chunk.arrow, self.schema)
        arrays = [self._array_of(chunk, field.name, field.type) for field in self.schema]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _infer(self, table: Table) -> pa.Schema:
        types = dict.fromkeys(table.columns, pa.null())
        for chunk in table.chunks():
            for name in types.keys() - self._as_text:
                try:
                    found = self._array_of(chunk, name, None).type
                    types[name] = _wider(types[name], found)
                except _MISFITS:
                    self._as_text.add(name)
        if set(types.values()) != {pa.string()}:
            self._try_out(table, types)

        for name in [name for name in types if name in self._as_text]:
            log.warning("No one type holds all of the column %r, so it is saved as text.", name)
            types[name] = pa.string()
        return pa.schema(types)

    def _try_out(self, table: Table, types: dict[str, pa.DataType]) -> None:
        """Parquet has no empty object, and a float cannot hold every whole number."""
        for name, kind in types.items():
            try:
                pq.write_table(pa.schema({name: kind}).empty_table(), pa.MockOutputStream())
            except _MISFITS:
                self._as_text.add(name)
        for chunk in table.chunks():
            for name in types.keys() - self._as_text:
                try:
                    self._array_of(chunk, name, types[name])
                except _MISFITS:
                    self._as_text.add(name)

    def _array_of(self, chunk: Chunk, name: str, kind: pa.DataType | None) -> pa.Array:
        values = [cells.get(name) for _, cells in chunk.records]
        if name in self._as_text:
            values = [None if value is None else storable(as_text(value)) for value in values]
        array = pa.array(values, kind)
        if pa.types.is_floating(array.type) and bool in map(type, values):
            raise pa.ArrowInvalid("Arrow would store true as 1.0.")
        return array


def storable(value: str) -> str:
    """Parquet holds only UTF-8, and JSON may hold half of a surrogate pair."""
    return value.encode(errors="backslashreplace").decode()


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"cell": one}), pa.schema({"cell": other})]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _united(table: Table) -> pa.Schema:
    """The schema of all the Parquet files together."""
    first, *others = table.schemas
    # pandas' types still hold. Spark's own list of the columns would hide the added ones.
    kept = {key: value for key, value in (first.metadata or {}).items() if key == b"pandas"}
    if all(first.equals(other) for other in others):
        return first.with_metadata(kept)
    try:
        united = pa.unify_schemas(table.schemas, promote_options="permissive")
        schema = pa.schema([field.with_nullable(True) for field in united])
        for chunk in table.chunks():
            _fitted(chunk.arrow, schema)
    except pa.ArrowException as error:
        raise OptionError(
            f"The files of {table.label} differ in the type of a column ({error}). Give an output "
            "that ends in .jsonl, or run each file as a job of its own."
        ) from None
    return schema


def _fitted(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    arrays = []
    for field in schema:
        if field.name not in batch.schema.names:
            arrays.append(pa.nulls(len(batch), field.type))
            continue
        column = batch.column(field.name)
        arrays.append(column if column.type == field.type else column.cast(field.type))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)

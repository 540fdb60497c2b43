"""The rows of a table as every kind of file gives them, and their cells as text and as JSON."""

import base64
import datetime
import decimal
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

CHUNK_ROWS = 256
ADDED_COLUMNS = ("generated_text", "finish_reason", "error")


class Record(NamedTuple):
    """One row's cells by column, and the `number` of its line, or of the row if there are none."""

    number: int
    cells: dict[str, Any]


class Chunk(NamedTuple):
    """Some rows of one file. A file that has types also gives them as `arrow`."""

    records: list[Record]
    arrow: pa.RecordBatch | None = None


class TableFile(Protocol):
    """One file of a table, which may be read many times. `unit` is what its numbers count."""

    unit: str

    def chunks(self) -> Iterator[Chunk]: ...


class WantedColumns(Protocol):
    """The columns that a table must have. A CSV's header is found by them."""

    def fits(self, columns: Collection[str]) -> bool: ...

    def columns_among(self, columns: Collection[str], label: str) -> dict[str, str]:
        """The column for each wanted name. It raises if the file `label` lacks one."""


def in_chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    remaining = iter(records)
    while some := list(itertools.islice(remaining, CHUNK_ROWS)):
        yield Chunk(some)


def as_text(cell: object) -> str:
    """A cell as a person would write it. A list or an object is JSON, and a null is nothing."""
    value = _plain(cell)
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_json(cells: dict[str, Any]) -> bytes:
    """A row as strict JSON in ASCII."""
    try:
        return json.dumps(cells, allow_nan=False, default=_plain).encode()
    except ValueError:  # It has a NaN or an infinity.
        return json.dumps(_plain(cells)).encode()


def _plain(value: object) -> object:
    """The nearest value that JSON has."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"  # `str` gives 0E-8 for a zero with eight places.
    return str(value)

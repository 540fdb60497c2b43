"""The rows of a table, read as a stream, each with its prompt."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from layerfeed.batch.jobs.input import Line, checksum
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.readers import reader_for
from layerfeed.batch.jobs.tables.records import ADDED_COLUMNS, Chunk, TableFile, as_json
from layerfeed.batch.jobs.tables.template import Template
from layerfeed.common.errors import OptionError


class Table:
    """A table in one file or in several, which may be larger than memory.

    Making one reads it all, to find the `digest`, the `count` of rows, the `columns`, and anything
    that would stop the job later. From then on only a checksum of each row is kept. `schemas` has
    that of each file that has one.
    """

    def __init__(
        self, url: str, options: Mapping[str, Any], output_url: str | None, template: Template
    ) -> None:
        self.files = InputFiles(url, options, output_url)
        self.label = self.files.label
        self.template = template
        self.columns: dict[str, None] = {}
        self.schemas: list[pa.Schema] = []
        self._digest = hashlib.sha256()
        self._checksums = array("Q")
        self._readers: dict[str | None, TableFile] = {}
        self._columns_used: dict[str | None, dict[str, str]] = {}
        try:
            for name in self.files.names:
                self._scan(name)
            self._check()
        except BaseException:
            self.close()
            raise
        self.digest = self._digest.digest()
        self.count = len(self._checksums)

    def close(self) -> None:
        self.files.close()

    def chunks(self) -> Iterator[Chunk]:
        """All the rows again. It raises if a file has changed."""
        return (chunk for _, chunk in self._chunks_by_file())

    def lines(self, skipped: bytearray, escape: Callable[[str], str] = str) -> Iterator[Line]:
        """The rows whose byte in `skipped` is zero, each with its `"prompt"` or its fault.

        The text of each cell goes through `escape` on its way into the prompt.
        """
        chunks = self._chunks_by_file()
        records = ((name, record) for name, chunk in chunks for record in chunk.records)
        for index, (name, (number, cells)) in enumerate(records):
            if skipped[index]:
                continue
            fields = {}
            fault = None
            try:
                fields["prompt"] = self.template.fill(cells, self._columns_used[name], escape)
            except OptionError as error:
                fault = str(error)
            yield Line(index, number, index, fields, fault, name, self._readers[name].unit)

    def _chunks_by_file(self) -> Iterator[tuple[str | None, Chunk]]:
        seen = 0
        for name, reader in self._readers.items():
            for chunk in reader.chunks():
                found = array(
                    "Q", (checksum(as_json(cells).decode()) for _, cells in chunk.records)
                )
                if found != self._checksums[seen : seen + len(found)]:
                    raise self.files.changed()
                seen += len(found)
                yield name, chunk
        if seen < self.count:
            raise self.files.changed()

    def _scan(self, name: str | None) -> None:
        reader = reader_for(self.files, name, self.template)
        columns: dict[str, None] = {}
        schema = None
        count_before = len(self._checksums)
        for chunk in reader.chunks():
            schema = None if chunk.arrow is None else chunk.arrow.schema
            for _, cells in chunk.records:
                row = as_json(cells)
                self._digest.update(row + b"\n")
                self._checksums.append(checksum(row.decode()))
                columns.update(dict.fromkeys(cells))
        if len(self._checksums) == count_before:
            return
        self._columns_used[name] = self.template.columns_among(columns, self.files.label_of(name))
        self._readers[name] = reader
        self.columns.update(columns)
        if schema is not None:
            self.schemas.append(schema)

    def _check(self) -> None:
        if not self._checksums:
            raise self.files.no_rows()
        for column in ADDED_COLUMNS:
            if column in self.columns:
                raise OptionError(
                    f"{self.label} has a column named {column!r}, and the output adds one of that "
                    "name. Rename the input's."
                )
        if 0 < len(self.schemas) < len(self._readers):
            raise OptionError(
                f"{self.label} has both Parquet and other files. Give a glob for one kind, such "
                "as 'in/*.parquet'."
            )

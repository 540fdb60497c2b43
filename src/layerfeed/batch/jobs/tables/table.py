"""The rows of a table, read as a stream, each with its prompt."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from layerfeed.batch.jobs.input import Line, checksum
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.delimited import DelimitedFile
from layerfeed.batch.jobs.tables.json_lines import JsonLinesFile
from layerfeed.batch.jobs.tables.parquet import ParquetFile
from layerfeed.batch.jobs.tables.records import ADDED_COLUMNS, Chunk, TableFile, as_json
from layerfeed.batch.jobs.tables.template import Template
from layerfeed.common import text
from layerfeed.common.errors import OptionError

_START_BYTES = 256
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx and .ods begin, and how .xls does.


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
        reader = self._reader_for(name)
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

    def _reader_for(self, name: str | None) -> TableFile:
        """The suffix tells the kind of a file, and if it is no usual one, the content does."""
        suffix = self.files.suffix_of(name)
        with self.files.opened(name) as file:
            start = file.read(_START_BYTES)
        if start.startswith(_SPREADSHEETS):
            label = self.files.label_of(name)
            raise OptionError(f'{label} is a spreadsheet or an archive. Save it as "CSV UTF-8".')
        if suffix in _DELIMITED_SUFFIXES:
            return DelimitedFile(self.files, name, self.template)
        if suffix == ".parquet" or start.startswith(b"PAR1"):
            return ParquetFile(self.files, name)
        opens_json = text.decode(start, errors="replace").lstrip().startswith(("{", "["))
        if suffix in _JSON_SUFFIXES or opens_json:
            return JsonLinesFile(self.files, name)
        return DelimitedFile(self.files, name, self.template)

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

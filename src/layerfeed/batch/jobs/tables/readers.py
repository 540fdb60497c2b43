"""Choosing the reader for a table's file."""

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.delimited import DelimitedFile
from layerfeed.batch.jobs.tables.json_lines import JsonLinesFile, OnBadLine
from layerfeed.batch.jobs.tables.parquet import ParquetFile
from layerfeed.batch.jobs.tables.records import TableFile, WantedColumns
from layerfeed.common import text
from layerfeed.common.errors import OptionError

_START_BYTES = 256
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab")
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx and .ods begin, and how .xls does.


def reader_for(
    files: InputFiles, name: str | None, wanted: WantedColumns, on_bad_line: OnBadLine | None = None
) -> TableFile:
    """The suffix tells the kind of a file, and if it is no usual one, the content does."""
    suffix = files.suffix_of(name)
    with files.opened(name) as file:
        start = file.read(_START_BYTES)
    if start.startswith(_SPREADSHEETS):
        label = files.label_of(name)
        raise OptionError(f'{label} is a spreadsheet or an archive. Save it as "CSV UTF-8".')
    if suffix in _DELIMITED_SUFFIXES:
        return DelimitedFile(files, name, wanted)
    if suffix == ".parquet" or start.startswith(b"PAR1"):
        return ParquetFile(files, name)
    opens_json = text.decode(start, errors="replace").lstrip().startswith(("{", "["))
    if suffix in _JSON_SUFFIXES or opens_json:
        return JsonLinesFile(files, name, on_bad_line)
    return DelimitedFile(files, name, wanted)

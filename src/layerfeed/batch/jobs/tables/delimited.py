"""Reading CSV and TSV as spreadsheets and people save them. Every cell is text."""

import csv
import io
import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.records import Chunk, Record, WantedColumns, in_chunks
from layerfeed.common import text
from layerfeed.common.errors import OptionError

log = logging.getLogger("layerfeed")
_SEPARATORS = ",\t;|"
_FENCE = "```"  # It ends a table that was copied from a chat or a README.
_MOST_LINES_TO_HEADER = 30
_MOST_CELL_CHARACTERS = 1 << 26  # The module's own limit is less than a long document.


@dataclass(frozen=True)
class _Layout:
    """How a file is written. `header_line` is the number of the line that has the `columns`."""

    separator: str
    header_line: int = 0
    columns: tuple[str, ...] = ()
    has_titles: bool = False
    has_spaces: bool = False  # After each separator.
    has_quotes: bool = True


class _BadQuotesError(OptionError):
    pass


class DelimitedFile:
    """The header is the first row that has the wanted columns, which also tells the separator.

    Only titles may come before it: rows that have fewer cells than it has.
    """

    unit = "line"

    def __init__(self, files: InputFiles, name: str | None, wanted: WantedColumns) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
        self._files = files
        self._name = name
        self._label = files.label_of(name)
        self._has_warned = False
        self._layout = self._find_layout(wanted)
        if self._layout.has_titles:
            line = self._layout.header_line
            log.warning(
                "%s: The columns are on line %d. Earlier ones are left out.", self._label, line
            )
        if self._layout.separator == "\t":
            self._find_quoting()
        elif self._layout.separator == "," and len(self._layout.columns) == 1:
            self._find_separator()

    def chunks(self) -> Iterator[Chunk]:
        return in_chunks(self._records())

    def _find_layout(self, wanted: WantedColumns) -> _Layout:
        with closing(self._lines()) as lines:
            head = list(itertools.islice(lines, _MOST_LINES_TO_HEADER))
        usual = "\t" if self._files.suffix_of(self._name) in (".tsv", ".tab") else ","
        separators = dict.fromkeys(usual + _SEPARATORS)
        candidates = [layout for each in separators for layout in _possible_headers(head, each)]
        if not candidates:
            return _Layout(usual)
        fitting = [layout for layout in candidates if wanted.fits(layout.columns)]
        # Without one that fits, the widest is the likeliest to be the header that the error shows.
        layout = min(fitting, key=lambda each: (each.header_line, -len(each.columns)), default=None)
        layout = layout or max(candidates, key=lambda each: len(each.columns))
        wanted.columns_among(layout.columns, self._label)
        for column in layout.columns:
            if layout.columns.count(column) > 1:
                raise OptionError(f"{self._label} has two columns named {column!r}. Rename one.")
        return layout

    def _find_quoting(self) -> None:
        """Spreadsheets quote the cells of a TSV. Programs seldom do, and leave quotes as text."""
        unquoted = replace(self._layout, has_quotes=False)
        try:
            joins_lines = False
            for _, cells in self._rows(self._layout):
                joins_lines = joins_lines or any("\t" in cell and "\n" in cell for cell in cells)
        except _BadQuotesError:
            self._layout = unquoted
            return
        # Two stray quotes may pair up, and would make one cell of all the rows between them.
        if joins_lines and self._widths(unquoted) == {len(unquoted.columns)}:
            self._layout = unquoted

    def _find_separator(self) -> None:
        """A lone column shows no separator. Where Excel's is the semicolon, it quotes no comma."""
        other = replace(self._layout, separator=";")
        if self._widths(self._layout) != {1} and self._widths(other) == {1}:
            log.warning("%s has one column, so its commas are taken for text.", self._label)
            self._layout = other

    def _widths(self, layout: _Layout) -> set[int]:
        """The numbers of cells that the header and the rows have. It is empty for bad quotes."""
        rows = (cells for number, cells in self._rows(layout) if number >= layout.header_line)
        try:
            return {len(cells) for cells in rows if _filled(cells)}
        except _BadQuotesError:
            return set()

    def _records(self) -> Iterator[Record]:
        columns = self._layout.columns
        for number, cells in self._rows(self._layout):
            is_empty_text = len(columns) == 1 and cells == [""]  # It was written as "".
            if number <= self._layout.header_line or not (_filled(cells) or is_empty_text):
                continue
            if self._layout.has_titles and cells == [_FENCE]:
                continue
            if _filled(cells[len(columns) :]):
                raise OptionError(
                    f"Line {number} of {self._label} has {len(cells)} cells, and the header names "
                    f"{len(columns)}. Name every column, and put quotes around any cell that has "
                    f"a {self._layout.separator!r}."
                )
            if len(cells) < len(columns):
                self._warn_of_short_row(number)
            yield Record(number, dict(itertools.zip_longest(columns, cells[: len(columns)])))

    def _rows(self, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
        """The number of each row's first line, and its cells."""
        last_line = 0
        reader = csv.reader(
            self._lines(),
            delimiter=layout.separator,
            skipinitialspace=layout.has_spaces,
            quoting=csv.QUOTE_MINIMAL if layout.has_quotes else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                yield last_line + 1, cells
                last_line = reader.line_num
        except csv.Error as error:
            raise _BadQuotesError(
                f"Line {last_line + 1} of {self._label} has a quoted cell that does not end as it "
                f'should ({error}). End it with a quote, and write each quote inside it as "".'
            ) from None

    def _lines(self) -> Generator[str, None, None]:
        """The lines, whichever of LF, CRLF and CR ends them."""
        pieces = self._files.lines(self._name)
        lines = (line for piece in pieces for line in io.StringIO(piece, newline=""))
        for number, line in enumerate(lines, 1):
            # UTF-16 without its mark is valid UTF-8, but gives the columns zeros in their names.
            if text.has_invalid_bytes(line) or (number == 1 and "\0" in line):
                raise OptionError(
                    f"Line {number} of {self._label} is not UTF-8. Save the file in that encoding, "
                    'which Excel calls "CSV UTF-8".'
                )
            yield line

    def _warn_of_short_row(self, number: int) -> None:
        if not self._has_warned:
            message = "Line %d of %s has fewer cells than the header. Missing ones are null."
            log.warning(message, number, self._label)
        self._has_warned = True


def _possible_headers(head: list[str], separator: str) -> Iterator[_Layout]:
    """Each row that has more cells than all those before it."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    widest = 0
    last_line = 0
    with suppress(csv.Error):  # It is reported when the rows are read.
        for cells in reader:
            width = _filled(cells)
            if width > widest:
                line = head[last_line]
                has_spaces = 0 < line.count(separator) == line.count(f"{separator} ")
                columns = _names(cells)
                yield _Layout(separator, last_line + 1, columns, widest > 0, has_spaces)
                widest = width
            last_line = reader.line_num


def _names(cells: list[str]) -> tuple[str, ...]:
    """The columns of a header. pandas leaves the first unnamed, and a last separator adds none."""
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    return tuple(name or f"column_{number}" for number, name in enumerate(names, 1))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())

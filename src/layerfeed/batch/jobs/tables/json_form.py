"""A table's output as JSON lines."""

import itertools
import json
import re
from collections.abc import Iterator

from layerfeed.batch.jobs.tables.forms import VERSION, Result, TableForm
from layerfeed.batch.jobs.tables.records import ADDED_COLUMNS, as_json
from layerfeed.common import text
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

_MARK = re.compile(rb"\}([ \t]{72})\r?\n?\Z")
_TO_BLANKS = bytes.maketrans(b"01", b" \t")
_TO_BITS = bytes.maketrans(b" \t", b"01")


class JsonForm(TableForm):
    """JSON lines have no header, and another key would be another column.

    So the version and the seal end the first line as spaces and tabs, which every reader skips.
    """

    def _write(self, results: Iterator[Result], seal: int) -> Iterator[bytes]:
        mark = f"{VERSION:08b}{seal:064b}".encode().translate(_TO_BLANKS)
        for chunk in self._table.chunks():
            for _, cells in chunk.records:
                added = dict(zip(ADDED_COLUMNS, next(results), strict=True))
                yield as_json(cells | added) + mark + b"\n"
                mark = b""

    def _read(self, folder: Destination, output: FileInfo) -> tuple[int, Iterator[Result]]:
        lines = folder.lines(output)
        first = text.without_mark(next(lines, b""))
        mark = _MARK.search(first)
        if mark is None:
            raise self._not_ours()
        bits = mark[1].translate(_TO_BITS)
        self._check_version(int(bits[:8], 2))
        rows = filter(bytes.strip, itertools.chain([first], lines))
        return int(bits[8:], 2), map(self._result_in, rows)

    def _result_in(self, line: bytes) -> Result:
        try:
            fields = json.loads(line)
            return [fields[column] for column in ADDED_COLUMNS]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._not_ours() from None

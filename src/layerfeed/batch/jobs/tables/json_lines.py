"""Reading a table that has a JSON object on each line."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from layerfeed.batch.jobs.input import JSON_LIST
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.records import Chunk, Record, in_chunks
from layerfeed.common import text
from layerfeed.common.errors import OptionError

OnBadLine = Callable[[int, str], None]


class JsonLinesFile:
    """Each key is a column. A row need not have them all.

    A bad line raises, unless there is an `on_bad_line` to take its number and its fault.
    """

    unit = "line"

    def __init__(
        self, files: InputFiles, name: str | None, on_bad_line: OnBadLine | None = None
    ) -> None:
        self._files = files
        self._name = name
        self._on_bad_line = on_bad_line or self._refuse

    def chunks(self) -> Iterator[Chunk]:
        return in_chunks(self._records())

    def _records(self) -> Iterator[Record]:
        for number, line in enumerate(self._files.lines(self._name), 1):
            if not line.strip():
                continue
            try:
                cells = _parse(line)
            except OptionError as error:
                self._on_bad_line(number, str(error))
            else:
                yield Record(number, cells)

    def _refuse(self, number: int, fault: str) -> None:
        raise OptionError(f"Line {number} of {self._files.label_of(self._name)}: {fault}") from None


def _parse(line: str) -> dict[str, Any]:
    if text.has_invalid_bytes(line):
        raise OptionError("It is not UTF-8. Save the file in that encoding.")
    if line.lstrip().startswith("["):
        raise OptionError(JSON_LIST)
    try:
        cells = json.loads(line)
    except (ValueError, RecursionError) as error:
        if "}\r{" in line:
            fault = "Its lines end with CR alone. Save the file with LF or CRLF line ends."
            raise OptionError(fault) from None
        reason = "too large"
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg}: character {error.pos + 1}"
        fault = f"It is not valid JSON ({reason}). Give one whole object on each line."
        raise OptionError(fault) from None
    if not isinstance(cells, dict):
        raise OptionError('It must be a JSON object, such as {"text": "Hello"}.')
    return cells

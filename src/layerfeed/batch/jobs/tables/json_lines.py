"""Reading a table that has a JSON object on each line."""

from collections.abc import Callable, Iterator
from typing import Any

from layerfeed.batch.jobs.input import JSON_LIST, parse_json_line
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.records import Chunk, Record, in_chunks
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
    if line.lstrip().startswith("["):
        raise OptionError(JSON_LIST)
    cells = parse_json_line(line, cure="Give one whole object on each line.")
    if not isinstance(cells, dict):
        raise OptionError('It must be a JSON object, such as {"text": "Hello"}.')
    return cells

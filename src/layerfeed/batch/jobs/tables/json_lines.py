"""Reading a table that has a JSON object on each line."""

import json
from collections.abc import Iterator
from typing import Any

from layerfeed.batch.jobs.input import JSON_LIST
from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.tables.records import Chunk, Record, in_chunks
from layerfeed.common import text
from layerfeed.common.errors import OptionError


class JsonLinesFile:
    """Each key is a column. A row need not have them all."""

    unit = "line"

    def __init__(self, files: InputFiles, name: str | None) -> None:
        self._files = files
        self._name = name

    def chunks(self) -> Iterator[Chunk]:
        lines = enumerate(self._files.lines(self._name), 1)
        rows = ((number, line) for number, line in lines if line.strip())
        return in_chunks(Record(number, self._parse(number, line)) for number, line in rows)

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        if text.has_invalid_bytes(line):
            raise self._bad(number, "It is not UTF-8. Save the file in that encoding.")
        if line.lstrip().startswith("["):
            raise self._bad(number, JSON_LIST)
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError) as error:
            if "}\r{" in line:
                fault = "Its lines end with CR alone. Save the file with LF or CRLF line ends."
                raise self._bad(number, fault) from None
            reason = "too large"
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg}: character {error.pos + 1}"
            fault = f"It is not valid JSON ({reason}). Give one whole object on each line."
            raise self._bad(number, fault) from None
        if not isinstance(cells, dict):
            raise self._bad(number, 'It must be a JSON object, such as {"text": "Hello"}.')
        return cells

    def _bad(self, number: int, fault: str) -> OptionError:
        return OptionError(f"Line {number} of {self._files.label_of(self._name)}: {fault}")

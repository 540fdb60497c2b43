"""The requests of a job, read as a stream from files of JSON lines."""

import hashlib
import json
import string
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.common import text
from layerfeed.common.errors import OptionError

JSON_LIST = "It is a JSON list. Put each item on a line of its own, as `jq -c '.[]'` does."
_TABLE = 'If it is a table, say what to ask of each row, as in --prompt "Summarise: {text}".'


@dataclass(frozen=True)
class Line:
    """One row of the input, with its JSON `fields` or with the `fault` that keeps it from running.

    `index` counts rows from 0. `number` counts all lines from 1, as an editor does. `file` is
    set if the input is a folder or a glob. In a file that has no lines, `number` counts a `unit`.
    """

    index: int
    number: int
    custom_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    file: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        """Where the user finds it."""
        place = f"{self.unit} {self.number}"
        return f"{place} of {self.file}" if self.file else place


def is_embedding(line: Line) -> bool:
    """Whether a line asks for embeddings. Without a `url`, its body tells."""
    if url := line.fields.get("url"):
        path = str(url).partition("?")[0]
        return path.rstrip("/").rpartition("/")[2] == "embeddings"
    body = line.fields.get("body")
    return isinstance(body, dict) and "input" in body


class Input:
    """The requests of a job, in files that may be larger than memory.

    Making one reads the files, to find the `digest`, the `count` of rows and the ids that repeat.
    `lines` reads them again. In between, only a checksum and a flag of each row are kept. Several
    files have the same digest and indexes as the one that joining them would give.
    """

    def __init__(self, url: str, options: Mapping[str, Any], output_url: str | None = None) -> None:
        self.files = InputFiles(url, options, output_url)
        self.label = self.files.label
        self.has_embeddings = False
        self._digest = hashlib.sha256()
        self._checksums = array("Q")
        id_checksums = array("Q")
        try:
            for name in self.files.names:
                id_checksums.extend(self._scan(name))
            if not self._checksums:
                raise self.files.no_rows()
        except BaseException:
            self.close()
            raise

        self.digest = self._digest.digest()
        self.count = len(self._checksums)
        _, first_uses = np.unique(np.asarray(id_checksums), return_index=True)
        self._is_repeat = np.ones(self.count, dtype=bool)
        self._is_repeat[first_uses] = False

    def close(self) -> None:
        self.files.close()

    def lines(self, skipped: bytearray) -> Iterator[Line]:
        """Parse the rows whose byte in `skipped` is zero. It raises if a file has changed."""
        rows = ((name, *row) for name in self.files.names for row in self._rows(name))
        seen = 0
        for index, (name, number, row) in enumerate(rows):
            if index >= self.count or self._checksums[index] != checksum(row):
                raise self.files.changed()
            seen += 1
            if skipped[index]:
                continue
            line = _parse(index, number, row)
            if self._is_repeat[index]:
                fault = f"An earlier line has the custom_id {line.custom_id!r}. Give another."
                line = Line(index, number, fault=fault)
            yield replace(line, file=name)
        if seen < self.count:
            raise self.files.changed()

    def _scan(self, name: str | None) -> Iterator[int]:
        """Add a file's rows to the digest and the checksums, and yield a checksum of each id."""
        first = None
        opens_a_list = False
        has_a_request = False
        for number, row in self._rows(name):
            line = _parse(len(self._checksums), number, row)
            if first is None:
                first = line
                opens_a_list = row.startswith("[")
                # The last item of a list that has one on each line would pass for a request.
                if opens_a_list and row.endswith(("[", ",")):
                    break
                if row.startswith("PAR1"):  # Parquet, which may be very large.
                    break
            has_a_request = has_a_request or not (line.fault or _is_result(line))
            self.has_embeddings = self.has_embeddings or is_embedding(line)
            self._digest.update(text.encode(row) + b"\n")
            self._checksums.append(checksum(row))
            # A row without an id repeats no other.
            yield checksum(f"row {line.index}" if line.fault else repr(line.custom_id))
        if first and not has_a_request:
            cause = JSON_LIST if opens_a_list else _cause_in(first)
            is_table = self.files.suffix_of(name) in (".csv", ".tsv", ".parquet")
            raise self._no_requests(name, _TABLE if is_table else cause)

    def _rows(self, name: str | None) -> Iterator[tuple[int, str]]:
        """The number and the text of each line of a file that is not blank."""
        for number, line in enumerate(self.files.lines(name), 1):
            row = line.strip(string.whitespace)  # Other spaces count in the digest.
            if row:
                yield number, row

    def _no_requests(self, name: str | None, cause: str) -> OptionError:
        message = f'No line of {self.files.label_of(name)} is a request with a "custom_id". {cause}'
        if name:
            message += " To leave the file out, give a glob such as 'in/part-*.jsonl'."
        return OptionError(message)


def _cause_in(first: Line) -> str:
    """Why a file has no request, going by its first row."""
    if first.fault:
        return f"Line {first.number}: {first.fault} Each line must be one whole request. {_TABLE}"
    return "It holds the results of a job. Give the requests."


def _is_result(line: Line) -> bool:
    """Whether it is a row of some output, which would take the id from its own request."""
    return "response" in line.fields and "error" in line.fields and "body" not in line.fields


def checksum(value: str) -> int:
    """Enough of a row to tell later that it has changed."""
    digest = hashlib.blake2b(text.encode(value), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def parse_json_line(line: str, cure: str) -> Any:
    """The value on one line of a file. The `cure` ends the error for one that is not JSON."""
    if text.has_invalid_bytes(line):
        raise OptionError("It is not UTF-8. Save the file in that encoding.")
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        fault = f"It is not valid JSON ({error.msg}: character {error.pos + 1}). {cure}"
        if "}\r{" in line:
            fault = "Its lines end with CR alone. Save the file with LF or CRLF line ends."
    except (ValueError, RecursionError):
        fault = f"It is not valid JSON (too large). {cure}"
    raise OptionError(fault)


def _parse(index: int, number: int, row: str) -> Line:
    """Read a row as far as its id. Checking the request in it is left to `openai.py`."""
    try:
        fields = parse_json_line(row, cure="Correct it.")
    except OptionError as error:
        return Line(index, number, fault=str(error))
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(custom_id) not in (str, int):  # `isinstance` would take true for a number.
        fault = 'It must be one JSON object, with a string as "custom_id".'
        return Line(index, number, fault=fault)
    return Line(index, number, custom_id, fields)

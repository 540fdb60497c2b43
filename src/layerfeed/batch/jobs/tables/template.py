"""A prompt that names columns in braces, and is filled with a row's cells."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from layerfeed.batch.jobs.tables.records import as_text
from layerfeed.common import text
from layerfeed.common.errors import OptionError

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_MOST_COLUMNS_SHOWN = 30


class Template:
    """`{name}` stands for a cell, and `{{` and `}}` for braces. `names` are those that it uses.

    It is filled in one step, so braces in a cell are only text.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        found = (match[1] for match in _PLACEHOLDER.finditer(source))
        self.names = list(dict.fromkeys(name for name in found if name is not None))
        if not self.names:
            raise OptionError(
                "--prompt names no column, so every row would get the same prompt. Put a column's "
                'name in braces, as in --prompt "Summarise: {text}".'
            )

    def fits(self, columns: Collection[str]) -> bool:
        return all(_column_for(name, columns) is not None for name in self.names)

    def columns_among(self, columns: Collection[str], label: str) -> dict[str, str]:
        """The column that each name stands for in the file `label`. It raises if one has none."""
        found = {}
        for name in self.names:
            column = _column_for(name, columns)
            if column is None:
                raise _unknown(name, list(columns), label)
            found[name] = column
        return found

    def fill(
        self, cells: Mapping[str, Any], columns: Mapping[str, str], escape: Callable[[str], str]
    ) -> str:
        """The prompt for one row. It raises `OptionError` if the row has nothing to ask about."""
        values = {name: cells.get(column) for name, column in columns.items()}
        if all(value is None for value in values.values()):
            missing = " or ".join(map(repr, columns.values()))
            raise OptionError(f"It has no value for {missing}. Give one, or remove the row.")
        texts = {name: escape(_text_of(columns[name], value)) for name, value in values.items()}

        def replace(match: re.Match[str]) -> str:
            return match[0][0] if match[1] is None else texts[match[1]]

        return _PLACEHOLDER.sub(replace, self.source)


def _text_of(column: str, cell: object) -> str:
    if not isinstance(cell, bytes):
        return as_text(cell)
    decoded = text.decode(cell, errors="surrogateescape")  # Some writers store text as bytes.
    if text.has_invalid_bytes(decoded):
        raise OptionError(f"Its {column!r} holds bytes that are not text. Use another column.")
    return decoded


def _column_for(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs from it in case or in spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if _loosely(column) == _loosely(name)]
    return alike[0] if len(alike) == 1 else None


def _loosely(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _unknown(name: str, columns: list[str], label: str) -> OptionError:
    shown = ", ".join(repr(column[:50]) for column in columns[:_MOST_COLUMNS_SHOWN])
    if len(columns) > _MOST_COLUMNS_SHOWN:
        shown += ", …"
    return OptionError(
        f"--prompt names {name[:50]!r}, and {label} has no such column. Its columns are {shown}. "
        "Name one of them, or write {{ and }} for braces that are a part of the prompt."
    )

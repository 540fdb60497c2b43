"""Why the rows of a job failed, counted by kind."""

import re
from collections import Counter
from typing import Any

_MOST_KINDS = 1000  # A job of any size keeps no more.
_MOST_CHARACTERS = 400
_PARTICULARS = re.compile(r"(?<=custom_id ).*|\d[\d,.]*")
_FILE = re.compile(r"^(Input \w+ \d+) of .*?: ")


class Reasons:
    """Counts error rows together if their messages differ only in a place, a number or an id."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_messages: dict[str, str] = {}

    def add(self, error: Any) -> None:
        """Count the `error` of one row of the output, which someone may have edited."""
        about = error if isinstance(error, dict) else {"message": error}
        message = str(about.get("message"))
        without_file = message.replace(f" of {about.get('file')}: ", ": ", 1)
        if "file" not in about:  # The error of a table's row is only its message.
            without_file = _FILE.sub(r"\1: ", message, count=1)
        kind = _PARTICULARS.sub("", without_file[:_MOST_CHARACTERS])
        if kind not in self._counts:
            if len(self._counts) == _MOST_KINDS:
                return
            self._first_messages[kind] = " ".join(message[:_MOST_CHARACTERS].split())
        self._counts[kind] += 1

    def commonest(self, most: int) -> list[tuple[int, str]]:
        """The number of rows of each of the commonest kinds, with the message of the first."""
        kinds = self._counts.most_common(most)
        return [(count, self._first_messages[kind]) for kind, count in kinds]

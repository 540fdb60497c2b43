"""What an engine is: rows come and go between its steps, and each step reports on them."""

from typing import Generic, NamedTuple, Protocol

from layerfeed.batch.rows import Result, Row


class Update(NamedTuple, Generic[Result]):
    """The tokens that a row has gained. With a result or an exception, the row has left."""

    row: Row
    token_ids: tuple[int, ...]
    result: Result | Exception | None = None


class Engine(Protocol[Result]):
    """Runs rows with shared passes over the weights. One thread calls all methods but `stop`.

    A `TooLargeError` as a row's result is this machine's fault, and not the row's.
    """

    @property
    def is_idle(self) -> bool:
        """Whether every row that was added has left."""

    @property
    def bytes_taken(self) -> int:
        """About how much memory the rows take now."""

    def add(self, row: Row) -> None:
        """Queue a row. It starts at the next step that has room for it."""

    def cancel(self, row: Row) -> None:
        """Take a row out. Nothing more is reported of it."""

    def step(self) -> list[Update[Result]]:
        """Go on by about one pass. It raises if the store or the machine fails."""

    def stop(self) -> None:
        """Have the step that is running raise soon."""

    def close(self) -> None: ...


class Reporter:
    """Makes updates, each with the tokens that its row has gained since the last."""

    def __init__(self) -> None:
        self._reported: dict[Row, int] = {}

    def add(self, row: Row) -> None:
        self._reported[row] = len(row.progress.token_ids)

    def remove(self, row: Row) -> None:
        self._reported.pop(row, None)

    def reported(self, row: Row) -> int:
        return self._reported[row]

    def updates(self, results: dict[Row, Result | Exception]) -> list[Update[Result]]:
        """One for each row that has new tokens or one of these results."""
        updates: list[Update[Result]] = []
        for row, reported in list(self._reported.items()):
            tokens = row.progress.token_ids
            if row in results:
                del self._reported[row]
                updates.append(Update(row, tokens[reported:], results[row]))
            elif len(tokens) > reported:
                self._reported[row] = len(tokens)
                updates.append(Update(row, tokens[reported:]))
        return updates

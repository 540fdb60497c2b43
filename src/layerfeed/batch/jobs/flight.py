"""A request from when its rows are handed to the runner until the last of them has ended."""

from typing import Any

from layerfeed.batch.jobs.input import Line
from layerfeed.batch.openai.completions import CompletionRequest
from layerfeed.batch.openai.embeddings import EmbeddingRequest
from layerfeed.batch.rows import Row


class Request:
    """One line of the input, with what it has `asked` for. It is the `key` of each of its rows."""

    def __init__(self, line: Line, asked: CompletionRequest | EmbeddingRequest) -> None:
        self.line = line
        self.asked = asked
        self.rows = asked.rows
        for row in self.rows:
            row.key = self


class Flight:
    """`results` has the result or the exception of each row that has ended.

    `resumed` has the number of tokens that each row brought from an earlier run.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.results: dict[Row, Any] = {}
        self.resumed = {row: len(row.progress.token_ids) for row in request.rows}

    @property
    def has_ended(self) -> bool:
        return len(self.results) == len(self.request.rows)

    def results_in_order(self) -> list[Any]:
        return [self.results[row] for row in self.request.rows]

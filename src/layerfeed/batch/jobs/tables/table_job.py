"""A job that puts one question to each row of a table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from layerfeed.batch.generating import Generating
from layerfeed.batch.jobs import openai
from layerfeed.batch.jobs.flight import Request
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.jobs.job import PROMPTS_VERSION, Job, Sweep, job_id
from layerfeed.batch.jobs.output import open_output
from layerfeed.batch.jobs.tables.forms import TableForm, saved_line
from layerfeed.batch.jobs.tables.json_form import JsonForm
from layerfeed.batch.jobs.tables.parquet_form import ParquetForm
from layerfeed.batch.jobs.tables.question import Question
from layerfeed.batch.jobs.tables.schema import storable
from layerfeed.batch.jobs.tables.special_tokens import SpecialTokens
from layerfeed.batch.jobs.tables.table import Table
from layerfeed.batch.openai.errors import describe
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import OptionError
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.storage.urls import redact

_DEFAULT_TOKENS = 256
_FORMS: dict[str, type[JsonForm | ParquetForm]] = {
    ".jsonl": JsonForm,
    ".ndjson": JsonForm,
    ".json": JsonForm,
    ".parquet": ParquetForm,
}


def form_for(url: str) -> type[JsonForm | ParquetForm]:
    """The form that an output's suffix asks for."""
    suffix = PurePosixPath(url).suffix.lower()
    if suffix not in _FORMS:
        raise OptionError(
            f"Cannot write a table to {redact(url)}. Give a name that ends in .jsonl or .parquet."
        )
    return _FORMS[suffix]


class TableJob(Job):
    """Making one checks the question, opens the output, and refuses that of another job."""

    def __init__(
        self,
        model: StreamedModel,
        table: Table,
        question: Question,
        form: TableForm,
        url: str,
        options: Mapping[str, Any],
    ) -> None:
        check_model(model)
        self._table = table
        self._question = question
        self._encoder = PromptEncoder(model)
        self._work = Generating(model, {})
        self._has_template = bool(model.tokenizer.chat_template)
        # A bad schema is no fault of any one row, so it fails the job.
        self._request_for(Line(0, 0, 0, {"prompt": "?"}))

        digest = table.digest + question.digest(table.template.source)
        own_id = job_id(model, digest, model.tokenizer.chat_template, PROMPTS_VERSION)
        super().__init__(model, open_output(url, options, own_id, table.count, form), url, options)

    def _sweeps(self) -> Iterator[Sweep]:
        if self._has_template and not self._question.is_raw:
            escape = SpecialTokens(self._model.tokenizer).broken_up
            lines = self._table.lines(self.output.saved, escape)
        else:  # A column may hold whole prompts, which a template has made already.
            lines = self._table.lines(self.output.saved)
        yield Sweep(self._work, lines, self._request_for, _answer)

    def _refusal(self, row_id: str, line: Line, error: Exception) -> bytes:
        _, _, reason = describe(error)
        return saved_line(row_id, [None, None, storable(f"Input {line.place}: {reason}")])

    def _request_for(self, line: Line) -> Request:
        if line.fault:
            raise OptionError(line.fault)
        prompt = line.fields["prompt"]
        body = self._question.body(prompt, line.index, has_template=self._has_template)
        request = openai.parse_request(self._encoder, replace(line, fields={"body": body}), "")
        if self._question.max_new_tokens is None:  # Each route has another default.
            context = self._encoder.context
            for row in request.rows:
                room = context - len(row.ids) if context else _DEFAULT_TOKENS
                row.max_new_tokens = min(_DEFAULT_TOKENS, room)
        return request


def _answer(row_id: str, request: Request, completions: list[Completion]) -> bytes:
    [completion] = completions
    return saved_line(row_id, [storable(completion.text), completion.finish_reason, None])

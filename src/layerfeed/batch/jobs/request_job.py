"""A job over requests in OpenAI's Batch format."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from layerfeed.batch.embedding import Embedding
from layerfeed.batch.generating import Generating
from layerfeed.batch.jobs import openai
from layerfeed.batch.jobs.input import Input, Line, is_embedding
from layerfeed.batch.jobs.job import PROMPTS_VERSION, Job, Sweep, job_id, lines_of_kind
from layerfeed.batch.jobs.old_prompts import OldPrompts
from layerfeed.batch.jobs.output import open_output
from layerfeed.batch.jobs.saving.results import Output
from layerfeed.batch.jobs.saving.tally import OtherJobError
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.common.errors import CheckpointError, OptionError, UnsupportedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.storage.urls import redact

_REFUSALS_AT_ONCE = 1000


class RequestJob(Job):
    """The requests that generate run first, and then those for embeddings.

    Making one opens the output, and refuses that of another job.
    """

    def __init__(
        self, model: StreamedModel, requests: Input, url: str, options: Mapping[str, Any]
    ) -> None:
        self._requests = requests
        self._model_name = str(model.name_or_path)
        self._generating: Generating | OptionError
        self._embedding: Embedding | None = None
        try:
            check_model(model)
        except OptionError as error:
            if not requests.has_embeddings:
                raise
            self._generating = error
            self._embedding = Embedding(model)  # A model that can do neither fails now.
        else:
            self._generating = Generating(model, {})
        super().__init__(model, _open_output(model, requests, url, options), url, options)

    def _sweeps(self) -> Iterator[Sweep]:
        yield from self._sweep_that_generates()
        yield from self._sweep_that_embeds()

    def _refusal(self, row_id: str, line: Line, error: Exception) -> bytes:
        return openai.refusal(row_id, line, error)

    def _sweep_that_generates(self) -> Iterator[Sweep]:
        lines = lines_of_kind(self._requests.lines(self.output.saved), _generates)
        if lines is None:
            return
        if isinstance(self._generating, OptionError):
            self._refuse_all(lines, self._generating)
            return
        encoder = PromptEncoder(self._model)
        parse = partial(openai.parse_request, encoder, model_name=self._model_name)
        yield Sweep(self._generating, lines, parse, openai.answer)

    def _sweep_that_embeds(self) -> Iterator[Sweep]:
        lines = lines_of_kind(self._requests.lines(self.output.saved), is_embedding)
        if lines is None:
            return
        try:
            work = self._embedding or Embedding(self._model)
        except (OptionError, UnsupportedError) as error:
            self._refuse_all(lines, OptionError(str(error)))
            return
        parse = partial(openai.parse_embedding_request, work, model_name=self._model_name)
        yield Sweep(work, lines, parse, openai.answer)

    def _refuse_all(self, lines: Iterator[Line | None], error: OptionError) -> None:
        """Save an error for each of these lines, which ask for what this model cannot do."""
        refusals = []
        for line in filter(None, lines):
            reason = OptionError(line.fault) if line.fault else error
            refusals.append(self._refusal(self.output.row_id(line.index), line, reason))
            self.meter.note_refusal()
            if len(refusals) == _REFUSALS_AT_ONCE:
                self.output.save(refusals)
                refusals = []
        self.output.save(refusals)


def _generates(line: Line) -> bool:
    return not is_embedding(line)


def _digest_of_recipe(model: StreamedModel) -> bytes:
    """The same weights give other vectors with another pooling, prompt or length."""
    digest = hashlib.sha256()
    for name, content in sorted(runtime_of(model).side_files.sentence_files().items()):
        digest.update(name.encode() + hashlib.sha256(content).digest())
    return digest.digest()


def _open_output(
    model: StreamedModel, requests: Input, url: str, options: Mapping[str, Any]
) -> Output:
    """Open the output under this job's id, or under the one that version 1 gave the job."""
    digest = requests.digest + (_digest_of_recipe(model) if requests.has_embeddings else b"")
    own_id = job_id(model, digest, model.tokenizer.chat_template, PROMPTS_VERSION)
    try:
        return open_output(url, options, own_id, requests.count)
    except OtherJobError as error:
        try:
            old_prompts = OldPrompts(model, PromptEncoder(model))
        except CheckpointError:  # Without a tokenizer, version 1 could not have run the job.
            raise error from None
        old_id = job_id(model, requests.digest, old_prompts.tokenizer.chat_template)
        if error.job != old_id:
            raise

    # Rows that are still to do count too. Once saved, they could not be told from old ones.
    wrong = old_prompts.first_wrong(requests.lines(bytearray(requests.count)))
    if wrong:
        raise OptionError(
            f"{redact(url)} was begun by an earlier layerfeed, which built the prompt of input "
            f"{wrong.place} wrongly, so its results cannot be trusted. Give another output, or "
            "move this one away."
        )
    return open_output(url, options, old_id, requests.count)

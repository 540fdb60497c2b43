"""One job: a file of requests goes through a model into a file of results, and can resume."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from layerfeed.batch.generating import Generating
from layerfeed.batch.jobs import openai
from layerfeed.batch.jobs.input import Input, Line
from layerfeed.batch.jobs.old_prompts import OldPrompts
from layerfeed.batch.jobs.output import Output, open_output
from layerfeed.batch.jobs.tally import OtherJobError
from layerfeed.batch.oversize import TooLargeError
from layerfeed.batch.rows import Finished, Row
from layerfeed.batch.runner import Runner
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.batch.tokens.replies import Completion
from layerfeed.common.errors import CheckpointError, LayerfeedError, OptionError
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.storage.urls import redact

_PROMPTS_VERSION = 2  # Version 1 is in `old_prompts.py`, and was no part of a job's id.


class Job:
    """Runs the requests whose results are not in the output yet.

    Making one opens the output, and refuses that of another job.
    """

    def __init__(
        self,
        model: StreamedModel,
        requests: Input,
        output_url: str,
        output_options: Mapping[str, Any],
    ) -> None:
        check_model(model)
        self._model = model
        self._requests = requests
        self._encoder = PromptEncoder(model)
        self._work = Generating(model, {})
        self._refusals: list[bytes] = []  # They are saved with the next results.
        self._too_large: dict[int, tuple[str, str]] = {}
        """The place and the reason for each row that stays undone, for a larger machine."""
        self.output = self._open_output(output_url, output_options)

    @property
    def is_complete(self) -> bool:
        return self.output.count == self._requests.count

    def run(
        self,
        max_active: int | None = None,
        *,
        on_save: Callable[[], None] = lambda: None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        """Run rows and save their results, until all have been tried or `should_stop` says so.

        Both callbacks are called several times a second.
        """
        rows = self._rows()
        with Runner(self._model, self._work, rows, max_active, name_of=_name_of) as runner:
            for finished in runner:
                self._save(finished)
                on_save()
                if should_stop():
                    finished_meanwhile, _ = runner.collect()
                    self._save(finished_meanwhile)
                    on_save()
                    break
        if self.is_complete:
            self.output.finish()

    def raise_for_rows_too_large(self) -> None:
        """Raise `LayerfeedError` if rows were left undone because they do not fit in memory."""
        if not self._too_large:
            return
        place, reason = self._too_large[min(self._too_large)]
        others = len(self._too_large) - 1
        more = f" and {others:,} more" if others else ""
        raise LayerfeedError(
            f"Input {place}{more} could not run. {reason} "
            "The saved rows are kept, and will not be done again."
        )

    def close(self) -> None:
        self.output.close()

    def _open_output(self, url: str, options: Mapping[str, Any]) -> Output:
        """Open the output under this job's id, or under the one that version 1 gave the job."""
        model = self._model
        requests = self._requests
        job_id = _job_id(model, requests, model.tokenizer.chat_template, _PROMPTS_VERSION)
        try:
            return open_output(url, options, job_id, requests.count)
        except OtherJobError as error:
            try:
                old_prompts = OldPrompts(model, self._encoder)
            except CheckpointError:  # Without a tokenizer, version 1 could not have run the job.
                raise error from None
            old_id = _job_id(model, requests, old_prompts.tokenizer.chat_template)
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

    def _rows(self) -> Iterator[Row | None]:
        """The rows still to do. A bad request gives None, so a long run of them is saved too."""
        model_name = str(self._model.name_or_path)
        for line in self._requests.lines(self.output.saved):
            row = None
            try:
                [row] = openai.parse_request(self._encoder, line, model_name).rows
            except MemoryError:
                reason = "There is too little memory to tokenize it. Use a machine with more."
                self._too_large[line.index] = line.place, reason
            except Exception as error:  # It would come again on every rerun.
                if isinstance(error, LayerfeedError) and not isinstance(error, OptionError):
                    raise
                self._refusals.append(self._refusal(line, error))
            yield row

    def _save(self, finished: list[Finished[Completion]]) -> None:
        results = []
        for row, result in finished:
            line: Line = row.key.line
            if isinstance(result, TooLargeError):
                self._too_large[line.index] = line.place, str(result)
            elif isinstance(result, Exception):
                results.append(self._refusal(line, result))
            else:
                results.append(openai.answer(self.output.row_id(line.index), row.key, [result]))
        self.output.save([*self._refusals, *results])
        self._refusals.clear()

    def _refusal(self, line: Line, error: Exception) -> bytes:
        return openai.refusal(self.output.row_id(line.index), line, error)


def _name_of(row: Row) -> str:
    return f"Input {row.key.line.place}"


def _job_id(model: StreamedModel, requests: Input, template: object, *version: int) -> str:
    """A digest of all that decides the results. Stored outputs hold it, so it must not change."""
    runtime = runtime_of(model)
    weights = runtime.fingerprint.digest(runtime.pipeline.reader)
    generation_config = runtime.side_files.read_json("generation_config.json")
    settings = [str(model.dtype), template, generation_config, *version]
    identity = requests.digest + weights + json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(identity).hexdigest()[:16]

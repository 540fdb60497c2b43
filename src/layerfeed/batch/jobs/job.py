"""One job: a file of requests goes through a model into a file of results, and can resume."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from layerfeed.batch.admission import TooLargeError
from layerfeed.batch.generation import Completion, Generating
from layerfeed.batch.jobs import openai
from layerfeed.batch.jobs.input import Input, Line
from layerfeed.batch.jobs.output import open_output
from layerfeed.batch.prompts import check_model
from layerfeed.batch.rows import Finished, Row
from layerfeed.batch.runner import Runner
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel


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
        self._work = Generating(model, {})
        self._refusals: list[bytes] = []  # They are saved with the next results.
        self._too_large: dict[int, str] = {}  # By line. They stay undone, for a larger machine.
        job_id = _job_id(model, requests)
        self.output = open_output(output_url, output_options, job_id, requests.count)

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
        with Runner(self._model, self._work, self._rows(), max_active) as runner:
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
        first = min(self._too_large)
        others = len(self._too_large) - 1
        more = f" and {others:,} more" if others else ""
        raise LayerfeedError(
            f"Input line {first}{more} could not run. {self._too_large[first]} "
            "The saved rows are kept, and will not be done again."
        )

    def close(self) -> None:
        self.output.close()

    def _rows(self) -> Iterator[Row | None]:
        """The rows still to do. A bad request gives None, so a long run of them is saved too."""
        for line in self._requests.lines(self.output.saved):
            try:
                yield openai.parse_request(self._model, line)
            except OptionError as error:
                self._refusals.append(self._refusal(line, error))
                yield None

    def _save(self, finished: list[Finished[Completion]]) -> None:
        results = []
        for row, result in finished:
            line: Line = row.key.line
            if isinstance(result, TooLargeError):
                self._too_large[line.number] = str(result)
            elif isinstance(result, Exception):
                results.append(self._refusal(line, result))
            else:
                results.append(openai.answer(self.output.row_id(line.index), row, result))
        self.output.save([*self._refusals, *results])
        self._refusals.clear()

    def _refusal(self, line: Line, error: Exception) -> bytes:
        return openai.refusal(self.output.row_id(line.index), line, error)


def _job_id(model: StreamedModel, requests: Input) -> str:
    """A digest of all that decides the results. Stored outputs hold it, so it must not change."""
    runtime = runtime_of(model)
    weights = runtime.fingerprint.digest(runtime.pipeline.reader)
    generation_config = runtime.side_files.read_json("generation_config.json")
    settings = [str(model.dtype), model.tokenizer.chat_template, generation_config]
    identity = requests.digest + weights + json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(identity).hexdigest()[:16]

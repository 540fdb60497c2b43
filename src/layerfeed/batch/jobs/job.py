"""One job: lines of input go through a model into an output, and the job can resume."""

import hashlib
import itertools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from layerfeed.batch.engines.oversize import TooLargeError
from layerfeed.batch.jobs.flight import Flight, Request
from layerfeed.batch.jobs.input import Line
from layerfeed.batch.jobs.meter import Meter
from layerfeed.batch.jobs.saving.results import Output
from layerfeed.batch.jobs.saving.tokens import Running, SavedTokens
from layerfeed.batch.rows import Finished, Row, Work
from layerfeed.batch.runner import Runner
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.common.wording import some_of
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel

PROMPTS_VERSION = 2  # Version 1 is in `old_prompts.py`, and was no part of a job's id.


@dataclass(frozen=True)
class Sweep:
    """The requests of one kind, which have a runner to themselves.

    `lines` has None for each line of another kind. `parse` raises `OptionError` for a bad one.
    `answer` takes a row's id, a request and its rows' results, and gives the line to save.
    """

    work: Work[Any]
    lines: Iterable[Line | None]
    parse: Callable[[Line], Request]
    answer: Callable[[str, Any, list[Any]], bytes]


class Job(ABC):
    """Runs the lines whose results are not in the output yet. A subclass says what they ask.

    It takes over the `output`, which is open at `url`.
    """

    def __init__(
        self, model: StreamedModel, output: Output, url: str, options: Mapping[str, Any]
    ) -> None:
        self.output = output
        self.meter = Meter(0, time.monotonic())
        self._model = model
        self._flights: dict[int, Flight] = {}
        self._refusals: list[bytes] = []  # They are saved with the next results.
        self._too_large: dict[int, tuple[str, str]] = {}
        """The place and the reason for each line that stays undone, for a larger machine."""
        with ExitStack() as on_failure:
            on_failure.callback(output.close)
            self._tokens = SavedTokens(url, options, output.job)
            on_failure.pop_all()

    @property
    def is_complete(self) -> bool:
        return self.output.count == len(self.output.saved)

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
        if not self.is_complete:
            self._tokens.load(self.output.saved)
            self.meter = Meter(len(self.output.saved) - self.output.count, time.monotonic())
            for sweep in self._sweeps():
                self._run_sweep(sweep, max_active, on_save, should_stop)
                if self.is_complete or should_stop():
                    break
        if self.is_complete:
            self.output.finish()
            self._tokens.remove()

    def raise_for_rows_too_large(self) -> None:
        """Raise `LayerfeedError` if rows were left undone because they do not fit in memory."""
        if not self._too_large:
            return
        undone = [self._too_large[index] for index in sorted(self._too_large)]
        places, reasons = zip(*undone, strict=True)
        raise LayerfeedError(
            f"Input {some_of(places)} could not run. {reasons[0]} "
            "The saved rows are kept, and will not be done again."
        )

    def close(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._tokens.close)
            self.output.close()

    @abstractmethod
    def _sweeps(self) -> Iterator[Sweep]:
        """The unsaved lines, by kind. A sweep has ended before the next one is asked for."""

    @abstractmethod
    def _refusal(self, row_id: str, line: Line, error: Exception) -> bytes:
        """The line to save for a bad request, or for one on which the model failed."""

    def _run_sweep(
        self,
        sweep: Sweep,
        max_active: int | None,
        on_save: Callable[[], None],
        should_stop: Callable[[], bool],
    ) -> None:
        rows = self._rows(sweep)
        with Runner(self._model, sweep.work, rows, max_active, name_of=_name_of) as runner:
            for finished in runner:
                self._save(sweep, finished)
                on_save()
                if should_stop():
                    finished_meanwhile, _ = runner.collect()
                    self._save(sweep, finished_meanwhile)
                    on_save()
                    break
                self._tokens.save_if_due(self._running)
            if not self.is_complete:  # Before the runner is left, which may take seconds.
                self._tokens.save(self._running())

    def _rows(self, sweep: Sweep) -> Iterator[Row | None]:
        """The rows to run. Any other line gives None, so a long run of bad ones is saved too."""
        for line in sweep.lines:
            request = self._parse(sweep, line) if line else None
            if request is None:
                yield None
                continue
            self._tokens.restore(request.line.index, request.rows)
            flight = Flight(request)
            self._flights[request.line.index] = flight
            self.meter.note_start(flight)
            yield from list(request.rows)

    def _parse(self, sweep: Sweep, line: Line) -> Request | None:
        try:
            return sweep.parse(line)
        except MemoryError:
            reason = "There is too little memory to tokenize it. Use a machine with more."
            self._too_large[line.index] = line.place, reason
        except Exception as error:  # It would come again on every rerun.
            if isinstance(error, LayerfeedError) and not isinstance(error, OptionError):
                raise
            self._refusals.append(self._refusal(self.output.row_id(line.index), line, error))
        self.meter.note_refusal()
        return None

    def _running(self) -> list[Running]:
        return [(index, flight.request.rows) for index, flight in self._flights.items()]

    def _save(self, sweep: Sweep, finished: list[Finished[Any]]) -> None:
        """Save the refusals, and each request whose last row is among these."""
        lines = self._refusals
        self._refusals = []
        for row, result in finished:
            flight = self._flights[row.key.line.index]
            flight.results[row] = result
            if flight.has_ended:
                lines += self._land(sweep, flight)
        self.output.save(lines)
        self.meter.look(self._flights.values(), time.monotonic())

    def _land(self, sweep: Sweep, flight: Flight) -> list[bytes]:
        """End a flight, and return the line to save for it, unless it is too large to run here."""
        request = flight.request
        line = request.line
        row_id = self.output.row_id(line.index)
        results = flight.results_in_order()
        errors = [result for result in results if isinstance(result, Exception)]
        faults = [error for error in errors if not isinstance(error, TooLargeError)]
        lines = []
        if faults:
            lines.append(self._refusal(row_id, line, faults[0]))
        elif errors:
            self._too_large[line.index] = line.place, str(errors[0])
            self._tokens.keep(line.index, request.rows)
        else:
            lines.append(sweep.answer(row_id, request, results))
        self.meter.note_end(flight)
        del self._flights[line.index]
        request.rows.clear()  # They point back at it, and would wait for the collector.
        return lines


def lines_of_kind(
    lines: Iterator[Line], is_of_kind: Callable[[Line], bool]
) -> Iterator[Line | None] | None:
    """The lines for a `Sweep`, or None if there is none of its kind."""
    first = next(filter(is_of_kind, lines), None)
    if first is None:
        return None
    return itertools.chain([first], (line if is_of_kind(line) else None for line in lines))


def job_id(model: StreamedModel, input_digest: bytes, template: object, *version: int) -> str:
    """A digest of all that decides the results. Stored outputs hold it, so it must not change."""
    runtime = runtime_of(model)
    weights = runtime.fingerprint.digest(runtime.pipeline.reader)
    generation_config = runtime.side_files.read_json("generation_config.json")
    settings = [str(model.dtype), template, generation_config, *version]
    identity = input_digest + weights + json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(identity).hexdigest()[:16]


def _name_of(row: Row) -> str:
    return f"Input {row.key.line.place}"

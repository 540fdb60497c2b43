"""`layerfeed batch`."""

import contextlib
import hashlib
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from layerfeed.api.auto_model import AutoModel
from layerfeed.batch.admission import TooLargeError
from layerfeed.batch.generation import Generating
from layerfeed.batch.jobs.input import Input
from layerfeed.batch.jobs.openai import answer, parse_request, refusal
from layerfeed.batch.jobs.output import Output, open_output
from layerfeed.batch.prompts import check_model
from layerfeed.batch.rows import Finished, Row
from layerfeed.batch.runner import Runner
from layerfeed.common.errors import LayerfeedError, OptionError
from layerfeed.common.progress import Bar, wants_progress
from layerfeed.models.running.feed import runtime_of
from layerfeed.storage.location import Location

_LOG_SECONDS = 60


def run_batch(
    source: str, input_url: str, output_url: str, *, max_active: int = 1024, **options: Any
) -> None:
    began, location = time.perf_counter(), Location.take_from(source, dict(options))
    requests = Input(input_url, location.beside(input_url).storage_options)
    model = AutoModel.from_pretrained(source, **options)
    with model.feed as feed, contextlib.ExitStack() as cleanup:
        cleanup.callback(requests.close)
        check_model(model)
        work = Generating(model, {})
        runtime = runtime_of(model)
        identity = requests.digest + runtime.fingerprint.digest(runtime.pipeline.reader)
        generation = runtime.side_files.read_json("generation_config.json")
        settings = [str(model.dtype), model.tokenizer.chat_template, generation]
        job = hashlib.sha256(identity + json.dumps(settings, sort_keys=True).encode()).hexdigest()[
            :16
        ]
        output_options = location.beside(output_url).storage_options
        output = open_output(output_url, output_options, job, requests.count)
        cleanup.callback(output.close)
        resumed, signals = output.count, cleanup.enter_context(_noting_signals())
        progress = cleanup.enter_context(
            contextlib.closing(_Progress(output, options.get("progress")))
        )
        refused: list[bytes] = []
        too_large: dict[int, str] = {}  # By line. They stay undone, for a larger machine.

        def rows() -> Iterator[Row | None]:
            for line in requests.lines(output.saved):
                try:
                    yield parse_request(model, line)
                except OptionError as error:
                    refused.append(refusal(output.row_id(line.index), line, error))
                    yield None

        def save(finished: list[Finished[Any]]) -> None:
            done = []
            for row, result in finished:
                if isinstance(result, TooLargeError):
                    too_large[row.key.line.number] = str(result)
                else:
                    done.append(_output_row(output, row, result))
            output.save([*refused, *done])
            refused.clear()
            progress.update()

        with Runner(model, work, rows(), max_active) as runner:
            for finished in runner:
                save(finished)
                if signals:
                    save(runner.collect()[0])
                    break
        if is_whole := output.count == requests.count:
            output.finish()
        passes = feed.stats().passes
    print(
        f"{output.count:,} of {requests.count:,} rows are saved, {output.failures:,} as errors. "
        f"{output.count - resumed:,} were done now, in {passes:,} passes and "
        f"{time.perf_counter() - began:.1f} s."
        + (" Run the same command to go on." if signals and not is_whole else ""),
        file=sys.stderr,
    )
    if signals and not is_whole:
        raise SystemExit(128 + signals[0])
    if too_large:
        first, others = min(too_large), len(too_large) - 1
        raise LayerfeedError(
            f"Input line {first}{f' and {others:,} more' if others else ''} could not run. "
            f"{too_large[first]} The saved rows are kept, and will not be done again."
        )


def _output_row(output: Output, row: Row, result: Any) -> bytes:
    line = row.key.line
    if isinstance(result, Exception):
        return refusal(output.row_id(line.index), line, result)
    return answer(output.row_id(line.index), row, result)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """The first is only noted, so that it cannot cut a write. A second has its usual effect."""
    received: list[int] = []
    before: dict[signal.Signals, Any] = {}

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, before[signal.Signals(number)])

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            before[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Progress:
    """A bar on a terminal, and a line each minute in a log."""

    def __init__(self, output: Output, choice: bool | None) -> None:
        self._output, self._first = output, output.count
        self._began = self._logged = time.monotonic()
        self._logs = choice is None and not wants_progress(None)
        total, hidden = len(output.saved), not wants_progress(choice)
        self._bar = Bar(total=total, initial=output.count, unit="row", smoothing=0, disable=hidden)

    def update(self) -> None:
        count, now = self._output.count, time.monotonic()
        self._bar.update(count - self._bar.n)
        if self._logs and now - self._logged > _LOG_SECONDS:
            self._logged, total = now, len(self._output.saved)
            line = f"{count:,} of {total:,} rows"
            if done := count - self._first:
                line += (
                    f", {tqdm.format_interval((total - count) * (now - self._began) / done)} left"
                )
            print(f"layerfeed: {line}", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()

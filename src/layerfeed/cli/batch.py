"""`layerfeed batch`."""

import contextlib
import signal
import sys
import threading
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from functools import partial
from typing import Any

from layerfeed.cli import arguments
from layerfeed.storage.location import Location

SUMMARY = "run a file of OpenAI Batch requests, resumably"
EXAMPLE = "layerfeed batch HuggingFaceTB/SmolLM2-135M-Instruct -i in.jsonl -o out.jsonl"
_MAX_ACTIVE = 1024


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    add = partial(parser.add_argument, required=True)
    add("-i", "--input", dest="input_url", metavar="IN", help="a JSONL file or URL")
    add("-o", "--output", dest="output_url", metavar="OUT", help="a file or URL to write or resume")
    parser.add_argument(
        "--max-active",
        type=arguments.count,
        metavar="N",
        help=f"rows in flight (default: {_MAX_ACTIVE})",
    )
    arguments.add_model(parser)
    arguments.add_draft(parser)
    arguments.add_progress(parser)
    arguments.add_trust_remote_code(parser)


def run(
    source: str, input_url: str, output_url: str, *, max_active: int = _MAX_ACTIVE, **options: Any
) -> None:
    from layerfeed.api.auto_model import AutoModel
    from layerfeed.batch.jobs.input import Input
    from layerfeed.batch.jobs.job import Job
    from layerfeed.cli.job_progress import JobProgress

    began = time.perf_counter()
    location = Location.take_from(source, dict(options))
    input_options = location.beside(input_url).storage_options
    output_options = location.beside(output_url).storage_options
    with contextlib.ExitStack() as cleanup:
        requests = Input(input_url, input_options)
        cleanup.callback(requests.close)
        model = AutoModel.from_pretrained(source, **options)
        feed = cleanup.enter_context(model.feed)
        job = Job(model, requests, output_url, output_options)
        cleanup.callback(job.close)
        signals = cleanup.enter_context(_noting_signals())
        progress = JobProgress(job.output, options.get("progress"))
        cleanup.callback(progress.close)

        resumed = job.output.count
        job.run(max_active, on_save=progress.update, should_stop=lambda: bool(signals))
        passes = feed.stats().passes

    saved = job.output.count
    seconds = time.perf_counter() - began
    summary = (
        f"{saved:,} of {requests.count:,} rows are saved, {job.output.failures:,} as errors. "
        f"{saved - resumed:,} were done now, in {passes:,} passes and {seconds:.1f} s."
    )
    if signals and not job.is_complete:
        print(f"{summary} Run the same command to go on.", file=sys.stderr)
        raise SystemExit(128 + signals[0])
    print(summary, file=sys.stderr)
    job.raise_for_rows_too_large()


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list, so that they cannot cut a write.

    The same signal has its usual effect when it comes a second time.
    """
    received: list[int] = []
    before: dict[int, Any] = {}

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, before[number])

    if threading.current_thread() is threading.main_thread():
        for kind in (signal.SIGTERM, signal.SIGINT):
            before[kind] = signal.getsignal(kind) or signal.SIG_DFL
            signal.signal(kind, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""`layerfeed batch`."""

import contextlib
import sys
import time
from argparse import ArgumentParser
from functools import partial
from typing import Any

from layerfeed.cli import arguments
from layerfeed.cli.stop_signals import StopSignals
from layerfeed.common.errors import LayerfeedError
from layerfeed.storage.location import Location

SUMMARY = "run a file of OpenAI Batch requests, resumably"
EXAMPLE = "layerfeed batch HuggingFaceTB/SmolLM2-135M-Instruct -i in.jsonl -o out.jsonl"
_MAX_ACTIVE = 1024
_GO_ON = "Run the same command to go on."


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_source(parser)
    add = partial(parser.add_argument, required=True)
    add(
        "-i",
        "--input",
        dest="input_urls",
        action="append",
        metavar="IN",
        help="a JSONL file, a folder of them or a quoted glob, as a path or a URL",
    )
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
    source: str,
    input_urls: list[str],
    output_url: str,
    *,
    max_active: int = _MAX_ACTIVE,
    **options: Any,
) -> None:
    *earlier_urls, input_url = input_urls
    if earlier_urls:
        _say("layerfeed: Only the last -i counts. For several files, give a folder or a glob.")
    with StopSignals() as signals:
        _run(source, input_url, output_url, max_active, options, signals)


def _run(
    source: str,
    input_url: str,
    output_url: str,
    max_active: int,
    options: dict[str, Any],
    signals: StopSignals,
) -> None:
    from layerfeed.api.auto_model import AutoModel
    from layerfeed.batch.jobs.input import Input
    from layerfeed.batch.jobs.job import Job
    from layerfeed.cli.job_progress import JobProgress, describe_files
    from layerfeed.storage.destination import options_for

    began = time.perf_counter()
    location = Location.take_from(source, dict(options))
    input_options = options_for(input_url, location, location.beside(input_url).storage_options)
    output_options = options_for(output_url, location)
    with contextlib.ExitStack() as cleanup:
        requests = Input(input_url, input_options, output_url)
        cleanup.callback(requests.close)
        if requests.files.names != [None]:
            _say(describe_files(requests))
        model = AutoModel.from_pretrained(source, **options)
        feed = cleanup.enter_context(model.feed)
        job = Job(model, requests, output_url, output_options)
        cleanup.callback(job.close)
        progress = JobProgress(job.output, options.get("progress"))
        cleanup.callback(progress.close)

        def last_words() -> None:
            _say(f"\n{progress.tally()} The work in flight did not stop in time. {_GO_ON}")
            requests.close()

        signals.defer(last_words)
        resumed = job.output.count
        job.run(max_active, on_save=progress.update, should_stop=lambda: bool(signals.status))
        passes = feed.stats().passes

    for line in progress.reasons():
        _say(line)
    done_now = job.output.count - resumed
    seconds = time.perf_counter() - began
    summary = (
        f"{progress.tally()} {done_now:,} were done now, in {passes:,} passes and {seconds:.1f} s."
    )
    if signals.status and not job.is_complete:
        _say(f"{summary} {_GO_ON}")
        raise SystemExit(signals.status)
    _say(summary)
    job.raise_for_rows_too_large()
    if job.output.failures == requests.count:
        raise LayerfeedError(
            "Every row failed, for the reasons above. Correct that, and give another output or "
            "remove this one, since a saved row is never done again."
        )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

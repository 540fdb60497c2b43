"""`layerfeed batch`."""

import contextlib
import sys
import time
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from layerfeed.cli import arguments, table_options
from layerfeed.cli.stop_signals import StopSignals
from layerfeed.cli.trace import saving_trace
from layerfeed.common.errors import LayerfeedError
from layerfeed.storage.location import Location
from layerfeed.storage.urls import redact

if TYPE_CHECKING:
    from layerfeed.batch.jobs.input import Input
    from layerfeed.batch.jobs.job import Job
    from layerfeed.batch.jobs.tables.table import Table

SUMMARY = "run a file of OpenAI Batch requests, or a prompt over a table, resumably"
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
        help="requests, or a table with --prompt: a file, a folder or a quoted glob, or a URL",
    )
    add("-o", "--output", dest="output_url", metavar="OUT", help="a file or URL to write or resume")
    parser.add_argument(
        "--max-active",
        type=arguments.count,
        metavar="N",
        help=f"rows in flight (default: {_MAX_ACTIVE})",
    )
    parser.add_argument(
        "--retry-failed", action="store_true", help="run the rows that are saved as errors again"
    )
    parser.add_argument(
        "--json", dest="prints_json", action="store_true", help="print the summary as JSON too"
    )
    table_options.add_arguments(parser)
    arguments.add_running_model(parser)
    _add_abbreviations(parser)


def _add_abbreviations(parser: ArgumentParser) -> None:
    """Keep the abbreviations of the first release, which later flags would make ambiguous."""
    add = partial(parser.add_argument, help=SUPPRESS)
    add("--c", dest="cache_dir")
    add("--m", "--ma", "--max", "--max-", dest="max_active", type=arguments.count)
    add("--p", "--pr", "--pro", dest="progress", action="store_true")
    add("--r", "--re", dest="revision")
    add("--to", dest="token")
    add("--tr", dest="trust_remote_code", action="store_true")


def run(source: str, input_urls: list[str], output_url: str, **options: Any) -> None:
    *earlier_urls, input_url = input_urls
    if earlier_urls:
        _say("layerfeed: Only the last -i counts. For several files, give a folder or a glob.")
    with StopSignals() as signals:
        _run(source, input_url, output_url, signals, **options)


def _run(
    source: str,
    input_url: str,
    output_url: str,
    signals: StopSignals,
    *,
    max_active: int = _MAX_ACTIVE,
    retry_failed: bool = False,
    prints_json: bool = False,
    trace: str | None = None,
    **options: Any,
) -> None:
    from layerfeed.api.auto_model import open_for_batch
    from layerfeed.cli.job_progress import JobProgress, describe_files
    from layerfeed.cli.job_summary import Summary

    began = time.perf_counter()
    with contextlib.ExitStack() as cleanup:
        rows, make_job = _read_input(source, input_url, output_url, options, cleanup)
        if rows.files.names != [None]:
            _say(describe_files(rows.files, rows.count))
        model = open_for_batch(source, options, rows=min(rows.count, max_active))
        feed = cleanup.enter_context(model.feed)
        cleanup.enter_context(saving_trace(feed, trace))
        job = make_job(model)
        cleanup.callback(job.close)
        if retry_failed:
            job.output.retry_failed()
        progress = JobProgress(job, options.get("progress"))
        cleanup.callback(progress.close)

        def last_words() -> None:
            _say(f"\n{progress.tally()} The work in flight did not stop in time. {_GO_ON}")
            rows.close()

        signals.defer(last_words)
        saved_before = job.output.count
        job.run(max_active, on_save=progress.update, should_stop=lambda: bool(signals.status))
        summary = Summary.of(job, feed.stats(), saved_before, time.perf_counter() - began)

    for line in progress.reasons():
        _say(line)
    if prints_json:
        print(summary.as_json(), flush=True)
    if signals.status and not job.is_complete:
        _say(f"{progress.tally()} {summary.describe_run()} {_GO_ON}")
        raise SystemExit(signals.status)
    _say(f"{progress.tally()} {summary.describe_run()}")
    job.raise_for_rows_too_large()
    if summary.failed == summary.rows:
        raise LayerfeedError(
            "Every row failed, for the reasons above. Correct that, and give another output or "
            "remove this one. To run the same rows again, add --retry-failed."
        )


def _read_input(
    source: str,
    input_url: str,
    output_url: str,
    options: dict[str, Any],
    cleanup: contextlib.ExitStack,
) -> tuple["Input | Table", Callable[..., "Job"]]:
    """Check all that needs no model, and return the input and what makes its job from a model.

    The options of a table are taken out of `options`.
    """
    from layerfeed.storage.destination import options_for

    prompt = options.pop("prompt", None)
    question = table_options.take_question(options, has_prompt=prompt is not None)
    location = Location.take_from(source, dict(options))
    input_options = options_for(input_url, location, location.beside(input_url).storage_options)
    output_options = options_for(output_url, location)
    if prompt is None:
        from layerfeed.batch.jobs.input import Input
        from layerfeed.batch.jobs.request_job import RequestJob

        requests = Input(input_url, input_options, output_url)
        cleanup.callback(requests.close)
        return requests, lambda model: RequestJob(model, requests, output_url, output_options)

    from layerfeed.batch.jobs.tables.table import Table
    from layerfeed.batch.jobs.tables.table_job import TableJob, form_for
    from layerfeed.batch.jobs.tables.template import Template

    make_form = form_for(output_url)
    table = Table(input_url, input_options, output_url, Template(prompt))
    cleanup.callback(table.close)
    form = make_form(table, redact(output_url))
    return table, lambda model: TableJob(model, table, question, form, output_url, output_options)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

"""Choosing how a job's results are saved, by the place and the form of its output."""

from collections.abc import Mapping
from typing import Any

from fsspec.utils import infer_compression

from layerfeed.batch.jobs.saving.appended import AppendedOutput
from layerfeed.batch.jobs.saving.joined import AsSaved, Form
from layerfeed.batch.jobs.saving.journal import JournalledOutput
from layerfeed.batch.jobs.saving.parts import BucketOutput
from layerfeed.batch.jobs.saving.results import Output
from layerfeed.common.errors import OptionError
from layerfeed.storage.destination import local_path


def open_output(
    url: str, options: Mapping[str, Any], job: str, total: int, form: Form | None = None
) -> Output:
    """Open the output of a job of `total` rows, and tally those that it holds already.

    Without a `form`, the output is the saved lines themselves.
    """
    if url == "-" or url.endswith(("/", "\\")) or infer_compression(url):
        raise OptionError(
            "The output must be a plain file, so that it can resume. Name one, such as out.jsonl."
        )
    path = local_path(url)
    if path is None:
        return BucketOutput(url, options, job, total, form or AsSaved())
    if form:
        return JournalledOutput(path, job, total, form)
    return AppendedOutput(path, job, total)

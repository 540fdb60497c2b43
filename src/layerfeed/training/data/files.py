"""Finding the files of the training data and of the held-out data."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.common.wording import some_of
from layerfeed.training.output import is_job_file

log = logging.getLogger("layerfeed")


def find_files(
    data: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    output: str | os.PathLike[str] | None = None,
) -> InputFiles:
    """List the files that `data` names, apart from this job's `output` and other jobs' files."""
    url = os.fspath(data)
    options = dict(storage_options or {})
    if url.startswith("hf://") and token is not None:
        options.setdefault("token", token)
    files = InputFiles(url, options, None if output is None else os.fspath(output))
    files.drop([name for name in files.names if name and is_job_file(name)])
    if not files.names:
        files.close()
        raise files.no_rows()
    return files


def hold_out(data: InputFiles, held_out: InputFiles) -> None:
    """Take the held-out files out of the training data, unless none would be left."""
    shared = data.shared_with(held_out)
    if len(shared) == len(data.names):
        log.warning(
            "All of %s is in the held-out data too, so the held-out loss covers rows that are "
            "trained on. Give other files as eval_data.",
            data.label,
        )
    elif shared:
        data.drop(shared)
        log.warning("Not training on the held-out %s.", some_of(list(map(data.label_of, shared))))

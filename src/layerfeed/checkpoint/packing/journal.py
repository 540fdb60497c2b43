"""The file that says which job is writing a copy, so that only the same job may resume it."""

import json

from layerfeed.checkpoint.file_names import JOURNAL
from layerfeed.common.errors import OptionError
from layerfeed.storage.destination import Destination
from layerfeed.storage.writing.folder import UNFINISHED_SUFFIX

_CUT_JOURNAL = JOURNAL + UNFINISHED_SUFFIX


def begin(dest: Destination, job: str, *, repair: bool = False) -> None:
    """Start `job`, or take it up again.

    It raises if the destination holds anything else, unless that is the copy to `repair`.
    """
    is_begun = JOURNAL in dest.sizes
    if is_begun and not is_of(dest, job):
        raise OptionError(
            f"{dest.label} holds an unfinished copy of another model, or of an earlier version of "
            "this one, or with other settings. Delete it, or give another destination."
        )
    if dest.sizes.keys() - {_CUT_JOURNAL} and not (is_begun or repair):
        raise OptionError(f"{dest.label} is not empty. Give a new or empty destination.")
    if not is_begun:
        dest.write(JOURNAL, [_content(job)])
    # Whether or not it exists, this shows that the job will be allowed to remove its journal.
    dest.remove(_CUT_JOURNAL)


def is_of(dest: Destination, job: str) -> bool:
    """Whether the destination holds that job's journal."""
    return JOURNAL in dest.sizes and dest.read(JOURNAL) == _content(job)


def finish(dest: Destination) -> None:
    """Mark the copy as complete."""
    dest.remove(JOURNAL)


def _content(job: str) -> bytes:
    return json.dumps({"format": "layerfeed-unfinished", "version": 1, "job": job}).encode()

"""The file that says which job is writing a copy, so that only the same job may resume it."""

import json

from layerfeed.checkpoint.file_names import JOURNAL
from layerfeed.common.errors import OptionError
from layerfeed.storage.destination import UNFINISHED_SUFFIX, Destination


def begin(dest: Destination, job: str, *, repair: bool = False) -> None:
    """Start `job`, or take it up again.

    It raises if the destination holds anything else, unless that is the copy to `repair`.
    """
    journal = json.dumps({"format": "layerfeed-unfinished", "version": 1, "job": job}).encode()
    if JOURNAL in dest.sizes:
        if dest.read(JOURNAL) != journal:
            raise OptionError(
                f"{dest.label} holds an unfinished copy of another model, or of an earlier "
                "version of this one. Delete it, or give another destination."
            )
        return
    other_files = dest.sizes.keys() - {JOURNAL + UNFINISHED_SUFFIX}
    if other_files and not repair:
        raise OptionError(f"{dest.label} is not empty. Give a new or empty destination.")
    dest.make_folder()
    dest.write(JOURNAL, [journal])


def finish(dest: Destination) -> None:
    """Mark the copy as complete."""
    dest.remove(JOURNAL)

"""`--trace`, which saves the timeline of a command's run."""

import contextlib
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layerfeed.models.running.feed import Feed


def add_trace(parser: ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")


@contextlib.contextmanager
def saving_trace(feed: "Feed", path: str | None) -> Iterator[None]:
    """Save the timeline to `path`, if there is one, however the block ends."""
    if path:
        feed.save_trace(path)  # A bad path should fail now, and not after the run.
    try:
        yield
    finally:
        if path:
            feed.save_trace(path)

"""`--trace`, which saves the timeline of a command's run."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layerfeed.models.running.feed import Feed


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

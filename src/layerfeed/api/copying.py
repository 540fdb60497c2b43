"""Opening the two ends of a command that writes a copy of a checkpoint."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source, open_source
from layerfeed.common.arguments import check_path
from layerfeed.common.errors import OptionError
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.destination import Destination, options_for
from layerfeed.storage.location import Location


def open_both(
    location: Location,
    dest: str | os.PathLike[str],
    dest_options: Mapping[str, Any] | None,
    cleanup: contextlib.ExitStack,
) -> tuple[Source, SideFiles, Destination]:
    """The source, and the destination with its files listed. `cleanup` closes them."""
    check_path("dest", dest)
    if not isinstance(dest_options, Mapping | None):
        raise OptionError("dest_options must be a dict.")
    destination = Destination(dest, options_for(dest, location, dest_options))
    cleanup.callback(destination.close)
    source, side_files = open_source(location, cleanup)
    refuse_inside(source, destination)
    destination.look()
    side_files.fetch_sentence_files()  # Where the source cannot be listed, nothing else finds them.
    return source, side_files, destination


def refuse_inside(source: Source, destination: Destination) -> None:
    store = source.loop.store.inner
    if isinstance(store, LocalStore) and destination.local:
        inside = destination.local.is_relative_to(store.folder.resolve())
    else:
        inside = destination.lies_in(source.loop.label)
    if inside:
        raise OptionError(
            f"{destination.label} is inside the source, which is never changed. Give another place."
        )

"""`layerfeed.pack`: a lossless compressed copy of a checkpoint, and the way back."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerfeed.api.copying import open_both
from layerfeed.checkpoint.contents import checkpoint_files
from layerfeed.checkpoint.packing import writer
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.progress import byte_bar, wants_progress
from layerfeed.storage.files import for_each
from layerfeed.storage.location import Location
from layerfeed.storage.protocol import FileInfo


@dataclass(frozen=True, kw_only=True)
class Copy:
    """A finished copy. `label` is its place, with no credentials in it."""

    label: str
    checkpoint_bytes: int
    stored_bytes: int


def pack(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    unpack: bool = False,
    dest_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Any,
) -> None:
    """Write a lossless compressed copy of a checkpoint, which opens as the original does.

    It streams, with no local copy. If it is interrupted, the same call completes it. On a
    finished copy, the same call checks and repairs it.

    Args:
        source: Anything that `AutoModel.from_pretrained` takes.
        dest: A new or empty folder, or such a place in a bucket.
        unpack: Restore the original files from a packed `source` instead.
        dest_options: fsspec's options for `dest`. The default is `storage_options`, unless the
            source is a URL of another scheme. A bucket on the Hub also gets `token`.
        progress: Show a bar on stderr. The default is on in a terminal or a notebook.
        **options: `revision`, `subfolder`, `token`, `storage_options`, `variant` and
            `use_safetensors`, as in `from_pretrained`.
    """
    write_copy(source, dest, unpack=unpack, dest_options=dest_options, progress=progress, **options)


def write_copy(
    origin: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    unpack: bool = False,
    dest_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    **options: Any,
) -> Copy:
    """Do what `pack` does, and return the sizes."""
    location = Location.take_from(origin, options)
    if options:
        raise OptionError(f"pack does not take {', '.join(options)}. Remove it.")
    for name, flag in {"unpack": unpack, "use_safetensors": use_safetensors}.items():
        if flag not in (True, False, None):
            raise OptionError(f"{name}={flag!r} must be True or False.")

    with contextlib.ExitStack() as cleanup:
        source, side_files, destination = open_both(location, dest, dest_options, cleanup)
        if unpack:
            files = _packed_files(source)
        else:
            checkpoint, plain = checkpoint_files(source, side_files, variant, use_safetensors)
            files = [*checkpoint.files, *plain]
        size = sum(file.size for file in files)
        label = "unpacking" if unpack else "packing"
        with byte_bar(label, size, enabled=wants_progress(progress)) as bar:
            if unpack:
                writer.unpack(source, files, destination, bar.update)
            else:
                writer.pack(source, checkpoint, plain, destination, bar.update)
        destination.look()
    stored = sum(destination.sizes.values())
    return Copy(label=destination.label, checkpoint_bytes=size, stored_bytes=stored)


def _packed_files(source: Source) -> list[FileInfo]:
    if not source.packed:
        raise OptionError(f"{source.loop.label} is not a packed model, or not a finished one.")
    names = source.loop.run(source.packed.list())
    return source.loop.run(for_each(names, source.packed.stat))

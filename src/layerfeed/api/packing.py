"""`layerfeed.pack`: a lossless compressed copy of a checkpoint, and the way back."""

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerfeed.api.copying import open_both
from layerfeed.checkpoint.contents import checkpoint_files
from layerfeed.checkpoint.packing import writer
from layerfeed.checkpoint.packing.resume import manifest_at
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.arguments import check_flag
from layerfeed.common.errors import OptionError
from layerfeed.common.progress import byte_bar, wants_progress
from layerfeed.storage.destination import Destination
from layerfeed.storage.files import for_each
from layerfeed.storage.location import Location
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")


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
    check_flag("unpack", unpack)
    check_flag("use_safetensors", use_safetensors)

    with contextlib.ExitStack() as cleanup:
        source, side_files, destination = open_both(location, dest, dest_options, cleanup)
        if unpack:
            files = _packed_files(source)
        else:
            checkpoint, plain = checkpoint_files(
                source, side_files, variant, use_safetensors, with_modules=True
            )
            plain = _as_first_packed(plain, side_files, destination)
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


def _as_first_packed(
    plain: list[FileInfo], side_files: SideFiles, destination: Destination
) -> list[FileInfo]:
    """Leave out the files for embedding that a finished copy lacks, so that it can be checked.

    The first release did not copy them all, and a copy is known by the files that it was made of.
    """
    earlier = manifest_at(destination)
    if earlier is None:
        return plain
    names = {file.name for file in plain}
    for_embedding = side_files.sentence_files().keys()
    pickled = {name for name in names if name.endswith("/pytorch_model.bin")}
    lacking = ((names & for_embedding) | pickled) - earlier.plain.keys()
    if lacking:
        log.warning(
            "%s was packed without %s. To embed with it, pack the model to a new place.",
            destination.label,
            ", ".join(sorted(lacking)),
        )
    return [file for file in plain if file.name not in lacking]


def _packed_files(source: Source) -> list[FileInfo]:
    if not source.packed:
        raise OptionError(f"{source.loop.label} is not a packed model, or not a finished one.")
    names = source.loop.run(source.packed.list())
    return source.loop.run(for_each(names, source.packed.stat))

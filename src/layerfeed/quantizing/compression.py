"""`compression=` and bitsandbytes' arguments: the way to a quantized copy in the cache folder."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

from layerfeed.checkpoint.index import read_config
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, LayerfeedError, OptionError, StoreError
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.scheme import find_scheme
from layerfeed.models.settings import Compression, Settings
from layerfeed.quantizing.formats.choice import format_named, format_of_bitsandbytes
from layerfeed.quantizing.job import Job, NoRoomError
from layerfeed.quantizing.plan import NotSmallerError, Request
from layerfeed.quantizing.record import Record, digest_of
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.cache.copies import About, CopyFolder
from layerfeed.storage.destination import Destination
from layerfeed.storage.location import Location

log = logging.getLogger("layerfeed")


def with_compression(
    location: Location, settings: Settings, *, may_write: bool = True
) -> tuple[Location, Settings]:
    """What to open instead, if the settings ask for a quantized copy. It is made if need be."""
    compression = settings.compression
    if compression is None:
        return location, settings
    request = _request_for(compression, settings)
    copies = CopyFolder(compression.folder)
    kind = digest_of([location.revision, settings.variant, request.settings()])
    unasked = replace(settings, quantization={}, compression=None)
    for_copy = replace(unasked, variant=None, use_safetensors=None, disk_cache=0)

    with contextlib.ExitStack() as cleanup:
        try:
            source, side_files, adapter = open_with_adapter(location, None, cleanup)
            if compression.format == "bitsandbytes" and _is_quantized(source, side_files):
                return location, settings  # Opening checks that it is that format.
            job = Job(source, side_files, settings, request, is_for_others=False)
        except (StoreError, CheckpointError) as error:
            return Location(_last_copy(copies, location, kind, error)), for_copy

        about = About(_place_of(source), request.format.name, kind, has_adapter=bool(adapter))
        path = copies.path / digest_of([about.source, job.id])
        try:
            _complete(job, copies, path, about, may_write=may_write)
        except NotSmallerError as error:
            log.warning("%s It is opened as it is.", error.fault)
            return location, unasked
    if adapter:
        if settings.adapter:
            return location, unasked  # Opening refuses the second adapter.
        for_copy = replace(for_copy, adapter=location)
    return Location(path), for_copy


def _request_for(compression: Compression, settings: Settings) -> Request:
    if compression.format != "bitsandbytes":
        return Request(format=format_named(compression.format))
    # transformers casts each weight before it quantizes it.
    return Request(format=format_of_bitsandbytes(compression.fields), dtype=settings.dtype)


def _complete(job: Job, copies: CopyFolder, path: Path, about: About, *, may_write: bool) -> None:
    with contextlib.closing(Destination(path, {})) as dest:
        if not _is_whole(dest):
            size = format_size(job.plan.size)  # What cannot be quantized leaves nothing behind.
            if not may_write:
                raise OptionError(
                    f"The quantized copy of {about.source} is not made yet, and planning writes "
                    f"nothing. It will take {size}. Open the model once with the same arguments, "
                    "or plan without them."
                )
            _warn_of_older(copies, path, about)
        with copies.using(path, about):
            dest.look()  # Another process may have written it meanwhile.
            try:
                job.write(dest)
            except NoRoomError as error:
                raise NoRoomError(
                    f"{error} `layerfeed cache` lists what can be cleared, and cache_dir= names "
                    "another folder. Without quantizing, the model streams and needs no disk."
                ) from None


def _is_whole(dest: Destination) -> bool:
    if not (dest.local and dest.local.is_dir()):
        return False
    dest.look()
    record = Record.at(dest)
    return bool(record and record.files and record.has_its_shards(dest))


def _last_copy(copies: CopyFolder, location: Location, kind: str, error: LayerfeedError) -> Path:
    """The copy to use when the source does not open, as with no network. Or else raise."""
    places = (str(location), os.path.realpath(Path(str(location)).expanduser()))
    for copy in reversed(copies.scan()):
        if copy.about.source in places and copy.about.kind == kind and not copy.about.has_adapter:
            with contextlib.closing(Destination(copy.path, {})) as dest:
                if _is_whole(dest):
                    log.warning("Using the quantized copy of %s unchecked. %s", location, error)
                    return copy.path
    raise error


def _warn_of_older(copies: CopyFolder, path: Path, about: About) -> None:
    """It is not removed, since another process may be running it."""
    for copy in copies.scan():
        if copy.about == about and copy.path != path:
            log.warning(
                "%s has changed since it was quantized. The old copy takes %s, and can be "
                "deleted: %s",
                about.source,
                format_size(copy.size),
                copy.path,
            )


def _is_quantized(source: Source, side_files: SideFiles) -> bool:
    stored = source.loop.run(read_config(source.files, source.loop.label))
    return find_scheme(stored, side_files) is not None


def _place_of(source: Source) -> str:
    """A name for the source that does not depend on the working directory."""
    store = source.loop.store.inner
    return str(store.folder.resolve()) if isinstance(store, LocalStore) else source.loop.label

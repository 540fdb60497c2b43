"""`compression=` and bitsandbytes' arguments: the way to a quantized copy in the cache folder."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, OptionError, StoreError
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.adapter import open_with_adapter
from layerfeed.models.loading.skeleton import open_skeleton
from layerfeed.models.settings import Compression, Settings
from layerfeed.quantizing.formats.choice import format_named, format_of_bitsandbytes
from layerfeed.quantizing.job import Job, NoRoomError
from layerfeed.quantizing.plan import NotSmallerError, Request
from layerfeed.quantizing.record import Record, digest_of
from layerfeed.quantizing.small_files import CONFIG
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.cache.copies import About, CopyFolder, Names, UnwritableError
from layerfeed.storage.destination import Destination
from layerfeed.storage.location import Location
from layerfeed.weights.quantized.schemes import take_scheme

log = logging.getLogger("layerfeed")


def with_compression(
    location: Location, settings: Settings, *, may_write: bool = True
) -> tuple[Location, Settings]:
    """What to open instead, if the settings ask for a quantized copy. It is made if need be."""
    if settings.compression is None:
        return location, settings
    finder = _CopyFinder(location, settings, settings.compression, may_write=may_write)
    try:
        return finder.find()
    except NotSmallerError as error:
        log.warning("%s It is opened as it is.", error.fault)
        return location, finder.plain_settings
    except (StoreError, CheckpointError) as error:
        return finder.do_without_source(error)


class _CopyFinder:
    """`plain_settings` are the caller's, without the request for a copy."""

    def __init__(
        self, location: Location, settings: Settings, compression: Compression, *, may_write: bool
    ) -> None:
        self.plain_settings = replace(settings, quantization={}, compression=None)
        self._location = location
        self._settings = settings
        self._may_write = may_write
        self._copies = CopyFolder(compression.folder)
        self._has_reached_source = False
        self._is_for_bitsandbytes = compression.format == "bitsandbytes"
        if self._is_for_bitsandbytes:  # transformers casts each weight before it quantizes it.
            chosen = format_of_bitsandbytes(compression.fields)
            self._request = Request(format=chosen, dtype=settings.dtype)
        else:
            self._request = Request(format=format_named(compression.format))

    def find(self) -> tuple[Location, Settings]:
        location, settings = self._location, self._settings
        with contextlib.ExitStack() as cleanup:
            source, side_files, adapter = open_with_adapter(location, settings.adapter, cleanup)
            if "config" in settings.overrides and not source.has(CONFIG):
                raise OptionError(f"To be quantized, {location} needs a {CONFIG}. Save one there.")
            if self._is_for_bitsandbytes and _is_quantized(source):
                return location, settings  # Opening checks that it is that format.
            job = Job(source, side_files, settings, self._request, is_for_others=False)
            self._has_reached_source = True

            names = Names.of(source.loop.label)
            name = names.local if isinstance(source.loop.store.inner, LocalStore) else names.remote
            path = self._copies.path / digest_of([name, job.id])
            # The revision of an adapter's repository is not that of its base.
            is_adapter = adapter is not None and settings.adapter is None
            request_id = None if is_adapter and not job.has_adapter else self._id_for(name)
            if not _is_whole(path):
                if adapter or settings.overrides or settings.auto_class:  # Fail before the work.
                    open_skeleton(source, side_files, self.plain_settings, adapter)
                self._prepare(job, name, path, request_id)
            self._complete(job, name, path, request_id)
        return self._open(path, source.loop.label, location if is_adapter else settings.adapter)

    def do_without_source(self, error: StoreError | CheckpointError) -> tuple[Location, Settings]:
        """Use the latest copy if the source is out of reach. One that has a fault is an error."""
        names = Names.of(str(self._location))
        paths = [self._copies.latest(self._id_for(name)) for name in names]
        path = next((path for path in paths if path and _is_whole(path)), None)
        if path is None or self._has_reached_source:
            raise error
        if not isinstance(error, StoreError) and (path == paths[0] or Path(names.local).exists()):
            hint = f"To run the quantized copy that was made earlier, open {path}."
            raise CheckpointError(f"{error} {hint}") from error
        log.warning("Using the quantized copy of %s unchecked. %s", self._location, error)
        return self._open(path, str(self._location), self._settings.adapter)

    def _prepare(self, job: Job, name: str, path: Path, request_id: str | None) -> None:
        size = format_size(job.plan.size)  # So a model that cannot be quantized leaves no folder.
        if not self._may_write:
            raise OptionError(
                f"The quantized copy of {name} is not made yet, and planning writes nothing. It "
                f"will take {size}. Open the model once with the same arguments, or plan without "
                "them."
            )
        older = self._copies.latest(request_id) if request_id else None
        if older and older != path and older.exists():  # Another process may be running it.
            log.warning(
                "The weight files of %s are not those that were quantized. The old copy is kept, "
                "and can be deleted: %s",
                name,
                older,
            )

    def _complete(self, job: Job, name: str, path: Path, request_id: str | None) -> None:
        about = About(name, self._request.format.name)
        try:
            with self._copies.using(path, about), contextlib.closing(Destination(path, {})) as dest:
                dest.look()
                job.write(dest)
                if request_id:  # Without its source, the copy would run without that adapter.
                    self._copies.set_latest(request_id, None if job.has_adapter else path)
        except NoRoomError as error:
            raise NoRoomError(
                f"{error} `layerfeed cache` lists what can be cleared, and cache_dir= names "
                "another folder. Without quantizing, the model streams and needs no disk."
            ) from None
        except UnwritableError:
            if not _is_whole(path):
                raise
            log.warning("%s is read-only, so its config and tokenizer are not renewed.", path)

    def _open(self, path: Path, label: str, adapter: Location | None) -> tuple[Location, Settings]:
        settings = replace(self.plain_settings, variant=None, use_safetensors=None, disk_cache=0)
        return Location(path), replace(settings, label=label, adapter=adapter)

    def _id_for(self, name: str) -> str:
        """What is asked for, as far as that can be told without the source."""
        choices = self._location.revision, self._settings.variant
        return digest_of([name, *choices, self._request.settings()])


def _is_whole(path: Path) -> bool:
    if not (path / CONFIG).is_file():
        return False
    with contextlib.closing(Destination(path, {})) as dest:
        dest.look()
        record = Record.at(dest)
        return record is not None and record.has_its_shards(dest)


def _is_quantized(source: Source) -> bool:
    return take_scheme(source.read_config()) is not None

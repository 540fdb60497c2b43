"""One quantized copy of one source: begun, resumed, or found finished."""

import functools
import logging
import shutil
from dataclasses import replace

from layerfeed.checkpoint.contents import checkpoint_files
from layerfeed.checkpoint.file_names import ADAPTER_CONFIG, JOURNAL
from layerfeed.checkpoint.packing import journal
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.progress import byte_bar
from layerfeed.common.sizes import format_size
from layerfeed.common.wording import dtype_name
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.settings import Settings
from layerfeed.pipeline.reader import Reader
from layerfeed.quantizing.plan import CopyPlan, Request, make_plan
from layerfeed.quantizing.record import RECEIPT_SUFFIX, Receipt, Record, digest_of
from layerfeed.quantizing.shards import INDEX, Shard, index_of
from layerfeed.quantizing.small_files import (
    as_json,
    copy_small_files,
    meaning_of_weights,
    version_of,
)
from layerfeed.quantizing.writer import is_written, write_shards
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.folder import UNFINISHED_SUFFIX
from layerfeed.weights.autograd import untracked
from layerfeed.weights.quantized.schemes import SETTINGS_FILES

log = logging.getLogger("layerfeed")
# These describe tensors that the copy does not have.
_NOT_COPIED = (ADAPTER_CONFIG, *SETTINGS_FILES)


class NoRoomError(OptionError):
    """The disk is too small for the copy."""


class Job:
    """`id` stands for the versions of the source's weights and for the request.

    A copy that `is_for_others` may be opened by other programs, and the cache's is not.
    `has_adapter` says whether the source holds one too, which the copy goes without.
    """

    def __init__(
        self,
        source: Source,
        side_files: SideFiles,
        settings: Settings,
        request: Request,
        *,
        is_for_others: bool = True,
    ) -> None:
        self._source = source
        self._side_files = side_files
        self._settings = settings
        self._request = request
        self._is_for_others = is_for_others
        checkpoint, small_files = checkpoint_files(
            source,
            side_files,
            settings.variant,
            settings.use_safetensors,
            warn=is_for_others,
            with_modules=True,
        )
        self.has_adapter = any(file.name == ADAPTER_CONFIG for file in small_files)
        self._small_files = [file for file in small_files if file.name not in _NOT_COPIED]
        self._source_bytes = sum(file.size for file in checkpoint.files)
        identity: list[object] = [version_of(file) for file in checkpoint.files]
        if not all(file.version for file in checkpoint.files):  # Samples must tell instead.
            identity.append(Fingerprint.of({}, checkpoint, None).digest(Reader(source)).hex())
        self._config = source.read_config()
        self.id = digest_of([identity, meaning_of_weights(self._config), request.settings()])

    @functools.cached_property
    def plan(self) -> CopyPlan:
        with untracked():
            return make_plan(self._source, self._side_files, self._settings, self._request)

    def write(self, dest: Destination) -> None:
        """Bring the copy to its end. Of a finished one, renew the small files that have changed."""
        record = Record.at(dest)
        if record and record.job != self.id:
            raise OptionError(
                f"{dest.label} holds a quantized copy of another model, or of an earlier version "
                "of this one, or with other settings. Delete it, or give another destination."
            )
        is_new = False
        if record is None or not record.has_its_shards(dest):
            is_new = True
            record = self._write_weights(dest, record)
        files = copy_small_files(self._source, self._small_files, self._config, record, dest)
        if files != record.files:
            replace(record, files=files).write(dest)
        if is_new or JOURNAL in dest.sizes:
            dest.remove(*(name + RECEIPT_SUFFIX for name in record.shards))
            journal.finish(dest)
        if is_new or self._is_for_others:
            self._report(dest, record)

    def _write_weights(self, dest: Destination, earlier: Record | None) -> Record:
        plan = self.plan
        receipts = {}
        for shard in plan.shards:
            receipt = Receipt.at(dest, shard.name) or (earlier and earlier.shards.get(shard.name))
            if receipt and is_written(shard, receipt, dest):
                receipts[shard.name] = receipt
        to_do = [shard for shard in plan.shards if shard.name not in receipts]
        _check_room(dest, to_do, self._small_files)
        is_ours = earlier is not None or not self._is_for_others
        journal.begin(dest, f"quantize {self.id}", repair=is_ours)
        self._announce(dest)

        total = _source_size(plan.shards)
        with byte_bar("quantizing", total, enabled=self._settings.progress) as bar, untracked():
            bar.update(total - _source_size(to_do))
            receipts |= write_shards(self._source, plan, to_do, dest, bar.update)
        dest.write(INDEX, [as_json(index_of(plan.shards))])
        record = Record(
            job=self.id,
            dtype=dtype_name(plan.dtype),
            quantization_config=plan.quantization_config(),
            shards=dict(sorted(receipts.items())),
            files=earlier.files if earlier else {},
        )
        record.write(dest)
        return record

    def _announce(self, dest: Destination) -> None:
        if not self._is_for_others:
            log.warning(
                "Quantizing %s, once: %s is read, and %s is written to %s.",
                self._source.loop.label,
                format_size(self._source_bytes),
                format_size(self.plan.size),
                dest.label,
            )
        elif self.has_adapter:
            log.warning("The source's adapter is left out. To use it, pass it as adapter=.")
        self.plan.warn_of_limits(is_for_others=self._is_for_others)

    def _report(self, dest: Destination, record: Record) -> None:
        size = sum(shard.size for shard in record.shards.values())
        movement = record.movement
        log.warning(
            "%s has %s in %s, %.1f%% of the source's %s. This is lossy: the quantized weights "
            "moved by %.2f%% (root mean square), and most in %s, by %.2f%%.",
            dest.label,
            format_size(size),
            self._request.format.name,
            100 * size / self._source_bytes,
            format_size(self._source_bytes),
            100 * movement.share,
            movement.worst_name,
            100 * movement.worst_share,
        )


def _check_room(dest: Destination, shards: list[Shard], small_files: list[FileInfo]) -> None:
    if dest.local is None:
        return
    needed = sum(shard.size for shard in shards) + sum(file.size for file in small_files)
    cut = sum(size for name, size in dest.sizes.items() if name.endswith(UNFINISHED_SUFFIX))
    disk = shutil.disk_usage(next(at for at in (dest.local, *dest.local.parents) if at.exists()))
    if disk.total and needed > disk.free + cut:  # Some mounts of buckets give no sizes.
        raise NoRoomError(
            f"The quantized copy needs {format_size(needed)} more in {dest.label}, where "
            f"{format_size(disk.free)} is free. Free some room, or choose another place."
        )


def _source_size(shards: list[Shard]) -> int:
    return sum(task.source_size for shard in shards for task in shard.tasks)

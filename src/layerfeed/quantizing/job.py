"""One quantized copy of one source: begun, resumed, or found finished.

Nothing opens without config.json, so that is written last.
"""

import functools
import json
import logging
import shutil
from dataclasses import replace
from typing import Any

from layerfeed.checkpoint.contents import checkpoint_files
from layerfeed.checkpoint.digests import read_plain
from layerfeed.checkpoint.file_names import JOURNAL
from layerfeed.checkpoint.index import read_config
from layerfeed.checkpoint.packing import journal
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.common.progress import byte_bar
from layerfeed.common.sizes import format_size
from layerfeed.models.loading.fingerprint import Fingerprint
from layerfeed.models.settings import Settings
from layerfeed.pipeline.reader import Reader
from layerfeed.quantizing.plan import CopyPlan, Request, make_plan
from layerfeed.quantizing.record import RECEIPT_SUFFIX, Receipt, Record, digest_of
from layerfeed.quantizing.shards import INDEX, Shard, index_of
from layerfeed.quantizing.writer import is_written, write_shards
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.folder import UNFINISHED_SUFFIX
from layerfeed.weights.autograd import untracked
from layerfeed.weights.quantized.schemes import SETTINGS_FILES

log = logging.getLogger("layerfeed")
_CONFIG = "config.json"
_ADAPTER = "adapter_config.json"
# These describe tensors that the copy does not have.
_NOT_COPIED = (_ADAPTER, *SETTINGS_FILES)
_OUTDATED_FIELDS = ("quantization_config", "compression_config", "transformers_weights")


class NoRoomError(OptionError):
    """The disk is too small for the copy."""


class Job:
    """`id` stands for the versions of the source's weights and for the request.

    A copy that `is_for_others` may be opened by other programs, and the cache's is not.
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
            source, side_files, settings.variant, settings.use_safetensors, warn=is_for_others
        )
        self._has_adapter = any(file.name == _ADAPTER for file in small_files)
        self._small_files = [file for file in small_files if file.name not in _NOT_COPIED]
        self._source_bytes = sum(file.size for file in checkpoint.files)
        identity: list[object] = [_version_of(file) for file in checkpoint.files]
        if not all(file.version for file in checkpoint.files):  # Samples must tell instead.
            identity.append(Fingerprint.of({}, checkpoint, None).digest(Reader(source)).hex())
        self.id = digest_of([identity, request.settings()])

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
        is_new = not (record and record.has_its_shards(dest) and INDEX in dest.sizes)
        if is_new or record is None:
            record = self._write_weights(dest, record)
        record = self._write_small_files(dest, record)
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
        journal.begin(dest, f"quantize {self.id}", repair=earlier is not None)
        self._announce(dest)

        total = _source_size(plan.shards)
        with byte_bar("quantizing", total, enabled=self._settings.progress) as bar, untracked():
            bar.update(total - _source_size(to_do))
            receipts |= write_shards(self._source, plan, to_do, dest, bar.update)
        dest.write(INDEX, [_as_json(index_of(plan.shards))])
        record = Record(
            job=self.id,
            dtype=str(plan.dtype).removeprefix("torch."),
            quantization_config=plan.quantization_config(),
            shards=dict(sorted(receipts.items())),
            files={},
        )
        record.write(dest)
        return record

    def _write_small_files(self, dest: Destination, record: Record) -> Record:
        versions = {file.name: digest_of(_version_of(file)) for file in self._small_files}
        for file in sorted(self._small_files, key=lambda file: file.name == _CONFIG):
            is_same = file.version and record.files.get(file.name) == versions[file.name]
            if is_same and file.name in dest.sizes:
                continue
            if file.name == _CONFIG:
                dest.write(_CONFIG, [_as_json(self._config(record))])
            else:
                dest.write(file.name, [read_plain(self._source, file)[0]])
        if versions != record.files:
            record = replace(record, files=versions)
            record.write(dest)
        return record

    def _config(self, record: Record) -> dict[str, Any]:
        loop = self._source.loop
        config = loop.run(read_config(self._source.files, loop.label))
        for section in (config, config.get("text_config") or {}):
            for name in _OUTDATED_FIELDS:
                section.pop(name, None)
        # Loaders would otherwise go by the first tensor, which may now be in FP8.
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = record.dtype
        return config | {"quantization_config": record.quantization_config}

    def _announce(self, dest: Destination) -> None:
        if not self._is_for_others:
            log.warning(
                "Quantizing %s, once: %s is read, and %s is written to %s.",
                self._source.loop.label,
                format_size(self._source_bytes),
                format_size(self.plan.size),
                dest.label,
            )
        elif self._has_adapter:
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


def _version_of(file: FileInfo) -> list[object]:
    return [file.name, file.size, file.version]


def _as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"

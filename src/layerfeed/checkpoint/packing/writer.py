"""Writing a packed copy of a checkpoint, and restoring the original from one."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice

import xxhash

from layerfeed.checkpoint.digests import (
    BATCHES_AHEAD,
    FileCheck,
    read_plain,
    stream_file,
)
from layerfeed.checkpoint.file_names import JOURNAL, conflict_error, conflicting_names
from layerfeed.checkpoint.index import Checkpoint
from layerfeed.checkpoint.packing import journal
from layerfeed.checkpoint.packing.part_plans import Batch, PartPlan, plan_parts
from layerfeed.checkpoint.packing.resume import finished_part, is_intact, manifest_at
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, OptionError
from layerfeed.storage.destination import Destination
from layerfeed.storage.extents import read_bytes
from layerfeed.storage.packed.frames import Frame, encode
from layerfeed.storage.packed.manifest import (
    MANIFEST,
    Manifest,
    PackedEntry,
    PartEntry,
    PlainEntry,
)
from layerfeed.storage.packed.parts import finish_part
from layerfeed.storage.protocol import FileInfo, as_formerly_known

log = logging.getLogger("layerfeed")
Advance = Callable[[int], object]
"""It is called with each further number of the original's bytes that are done."""
_LAST = "config.json"  # Unpacked last, since nothing opens without it.


def _job_id(files: Sequence[FileInfo]) -> str:
    """A digest of the files' names and versions, by which a later run knows the same job."""
    identity = sorted((file.name, file.size, file.version) for file in files)
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def pack(
    source: Source,
    checkpoint: Checkpoint,
    plain: Sequence[FileInfo],
    dest: Destination,
    advance: Advance,
) -> None:
    """Start a copy, complete an unfinished one, or check and repair a finished one."""
    files = [*checkpoint.files, *plain]
    job = _job_id(files)
    earlier = manifest_at(dest)
    # The first release spelled some versions differently, and its copies still resume.
    former_job = _job_id([as_formerly_known(file) for file in files])
    if (earlier and earlier.source == former_job) or journal.is_of(dest, f"pack {former_job}"):
        job = former_job
    if earlier and earlier.source == job:
        _check_repairable(earlier, files, dest)
    else:
        earlier = None
        journal.begin(dest, f"pack {job}")
    plans = plan_parts(checkpoint)
    entries = _parts_to_keep(plans, earlier, dest, advance)
    described = _plain_to_keep(earlier, dest) if earlier else {}
    advance(sum(entry.size for entry in described.values()))
    to_do = [plan for plan in plans if plan.name not in entries]
    to_copy = [file for file in plain if file.name not in described]
    if earlier:
        if not (to_do or to_copy or JOURNAL in dest.sizes):
            return
        journal.begin(dest, f"pack {job}", repair=True)
        for name in [plan.name for plan in to_do] + [file.name for file in to_copy]:
            log.warning("Repairing %s.", name)

    entries |= _write_parts(source, to_do, dest, advance)
    for file in to_copy:
        described[file.name] = PlainEntry.of(_copy_plain(source, file, dest, advance))
    packed: dict[str, PackedEntry] = {}
    for plan in plans:
        packed.setdefault(plan.file.name, PackedEntry([])).parts.append(entries[plan.name])
    dest.write(MANIFEST, [Manifest(job, packed, dict(sorted(described.items()))).to_bytes()])
    journal.finish(dest)


def unpack(source: Source, files: Sequence[FileInfo], dest: Destination, advance: Advance) -> None:
    """Restore the original files from a packed copy, or those that an earlier run did not."""
    assert source.packed
    journal.begin(dest, f"unpack {source.packed.version}")

    def pieces_of(file: FileInfo) -> Iterator[bytearray]:
        for piece in stream_file(source, file):
            yield piece
            advance(len(piece))

    for file in sorted(files, key=lambda file: file.name == _LAST):
        if not source.is_packed(file):  # Always, since it may have been edited between two runs.
            _copy_plain(source, file, dest, advance)
        elif dest.sizes.get(file.name) == file.size:
            advance(file.size)
        else:
            dest.write(file.name, pieces_of(file), file.size)
    journal.finish(dest)


def _check_repairable(earlier: Manifest, files: Sequence[FileInfo], dest: Destination) -> None:
    """Raise if a finished copy may be of other weights, or has other weights saved into it."""
    if unversioned := [file.name for file in files if not file.version]:
        raise OptionError(
            f"{dest.label} holds a finished copy that may be out of date: the source gives no "
            f"version of {unversioned[0]}, such as an ETag. Delete it, or give another destination."
        )
    if conflicts := dest.sizes.keys() & conflicting_names(earlier):
        raise conflict_error(dest.label, min(conflicts))


def _parts_to_keep(
    plans: list[PartPlan], earlier: Manifest | None, dest: Destination, advance: Advance
) -> dict[str, PartEntry]:
    """The parts that need not be written again.

    Those of an unfinished copy are judged by their footers, and those of a finished one in full.
    """
    if not all(plan.file.version for plan in plans):
        if any(plan.name in dest.sizes for plan in plans):
            log.warning("Starting over: the source gives no versions, so it may have changed.")
        return {}
    listed = {part.name: part for part in earlier.parts} if earlier else {}
    kept = {}
    for plan in plans:
        entry = listed.get(plan.name) if earlier else finished_part(dest, plan.name)
        if entry and plan.matches(entry) and (not earlier or is_intact(dest, entry)):
            kept[plan.name] = entry
            advance(plan.size)
    return kept


def _plain_to_keep(earlier: Manifest, dest: Destination) -> dict[str, PlainEntry]:
    """The small files to leave alone: all that exist, since an edit may look like damage."""
    kept = {name: entry for name, entry in earlier.plain.items() if name in dest.sizes}
    for name, entry in kept.items():
        if PlainEntry.of(dest.read(name)) != entry:
            log.warning(
                "%s in %s is not the file that was packed, and is left as it is. To restore it, "
                "delete it and run this again.",
                name,
                dest.label,
            )
    return kept


def _copy_plain(source: Source, file: FileInfo, dest: Destination, advance: Advance) -> bytes:
    data, changed = read_plain(source, file)
    if changed:
        log.warning("%s was edited or damaged after packing, and is copied as it is.", file.name)
    dest.write(file.name, [data])
    advance(file.size)
    return data


def _write_parts(
    source: Source, plans: list[PartPlan], dest: Destination, advance: Advance
) -> dict[str, PartEntry]:
    """Write the parts in order, while the frames of later ones are read and encoded."""
    encodings = (_encode(source, plan.file, batch) for plan in plans for batch in plan.batches)
    encoded = source.loop.in_order(encodings, BATCHES_AHEAD)
    entries: dict[str, PartEntry] = {}

    def pieces_of(plan: PartPlan, check: FileCheck | None) -> Iterator[bytes]:
        frames = []
        digest = xxhash.xxh3_64()
        for raw, batch in islice(encoded, len(plan.batches)):
            if check:
                check.update(raw)
            digest.update(raw)
            frames += [frame for frame, _ in batch]
            yield from (stored for _, stored in batch)
            advance(len(raw))
        entry, tail = finish_part(plan.name, frames, digest.intdigest())
        entries[plan.name] = entry
        yield tail

    for file, group in groupby(plans, lambda plan: plan.file):
        its_plans = list(group)
        whole = sum(plan.size for plan in its_plans) == file.size
        check = FileCheck(source, file) if whole else None  # A digest needs every byte.
        try:
            for plan in its_plans:
                dest.write(plan.name, pieces_of(plan, check))
        except CheckpointError:
            # Any of these may hold the wrong bytes, and the next run would keep them unchecked.
            dest.remove(*entries.keys() & {plan.name for plan in its_plans})
            raise
    return entries


async def _encode(
    source: Source, file: FileInfo, batch: Batch
) -> tuple[memoryview, list[tuple[Frame, bytes]]]:
    """Read a batch and encode it in a worker. Return its original bytes and its frames."""
    raw = memoryview(await read_bytes(source.files, file, batch.offset, batch.size))

    def encode_all() -> list[tuple[Frame, bytes]]:
        encoded = []
        at = 0
        for size, width in batch.frames:
            encoded.append(encode(raw[at : at + size], width))
            at += size
        return encoded

    return raw, await source.loop.workers.run(encode_all)

"""Writing a packed copy of a checkpoint, and restoring the original from one."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from layerfeed._errors import CheckpointError
from layerfeed.storage._checkpoint import JOURNAL, Checkpoint
from layerfeed.storage._destination import Destination
from layerfeed.storage._frames import FRAME_BYTES, WIDTHS, Frame, checksum, encode
from layerfeed.storage._manifest import MANIFEST, Manifest, PartEntry, PlainEntry
from layerfeed.storage._parts import FOOTER, entry_from_footer, finish_part
from layerfeed.storage._protocol import FileInfo
from layerfeed.storage._source import Source
from layerfeed.storage._tensors import Extent, read_bytes

Advance = Callable[[int], object]
_BATCH_BYTES, _BATCHES_AHEAD = 4 << 20, 16
# A part is what a resumed job can skip, and what opening must look at.
_PARTS, _SMALLEST_PART, _LARGEST_PART = 128, 32 << 20, 1 << 30
_LAST = "config.json"  # Nothing opens without it.


@dataclass
class _Batch:
    """Frames that are read together, as (size, width)."""

    offset: int
    size: int = 0
    frames: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class _PartPlan:
    name: str
    file: FileInfo
    size: int = 0
    batches: list[_Batch] = field(default_factory=list)


def fingerprint(files: Sequence[FileInfo]) -> str:
    identity = sorted((file.name, file.size, file.version) for file in files)
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def stream_file(source: Source, file: FileInfo) -> Iterator[bytearray]:
    chunks = source.cut(Extent(file, 0, file.size), _BATCH_BYTES)
    reads = (read_bytes(source.files, *chunk) for chunk in chunks)
    return source.loop.in_order(reads, _BATCHES_AHEAD)


def read_plain(source: Source, file: FileInfo) -> bytes:
    """A small file, checked against the manifest if there is one."""
    data = b"".join(stream_file(source, file))
    if source.packed and source.packed.manifest.plain.get(file.name) not in (None, _describe(data)):
        raise CheckpointError(
            f"{file.name} is not the file that was packed: it has been edited or damaged. "
            "Restore it, or pack the model again."
        )
    return data


def pack(
    source: Source,
    checkpoint: Checkpoint,
    plain: Sequence[FileInfo],
    dest: Destination,
    advance: Advance,
) -> None:
    job = fingerprint([*checkpoint.files, *plain])
    if MANIFEST in dest.sizes and JOURNAL not in dest.sizes and job.encode() in dest.read(MANIFEST):
        return
    dest.begin(f"pack {job}")
    plans = _plan_parts(checkpoint)
    entries = {plan.name: entry for plan in plans if (entry := _finished(plan, dest))}
    advance(sum(entry.raw_size for entry in entries.values()))
    to_do = [plan for plan in plans if plan.name not in entries]
    encodings = (_encode(source, plan.file, batch) for plan in to_do for batch in plan.batches)
    encoded = source.loop.in_order(encodings, _BATCHES_AHEAD)

    def pieces_of(plan: _PartPlan) -> Iterator[bytes]:
        frames = []
        for batch in islice(encoded, len(plan.batches)):
            frames += [frame for frame, _ in batch]
            yield from (stored for _, stored in batch)
            advance(sum(frame.raw_size for frame, _ in batch))
        entries[plan.name], tail = finish_part(plan.name, frames)
        yield tail

    for plan in to_do:
        dest.write(plan.name, pieces_of(plan))

    packed: defaultdict[str, list[PartEntry]] = defaultdict(list)
    for plan in plans:
        packed[plan.file.name].append(entries[plan.name])
    described = {}
    for file in plain:
        described[file.name] = _describe(data := read_plain(source, file))
        dest.write(file.name, [data])
        advance(file.size)
    dest.write(MANIFEST, [Manifest(job, dict(packed), described).to_bytes()])
    dest.finish()


def unpack(source: Source, files: Sequence[FileInfo], dest: Destination, advance: Advance) -> None:
    assert source.packed
    dest.begin(f"unpack {source.packed.manifest.source}")

    def pieces_of(file: FileInfo) -> Iterator[bytes | bytearray]:
        packed = source.is_packed(file)
        for piece in stream_file(source, file) if packed else [read_plain(source, file)]:
            yield piece
            advance(len(piece))

    for file in sorted(files, key=lambda file: file.name == _LAST):
        if dest.sizes.get(file.name) == file.size:
            advance(file.size)
        else:
            dest.write(file.name, pieces_of(file))
    dest.finish()


def _describe(data: bytes) -> PlainEntry:
    return PlainEntry(len(data), f"{checksum(data):016x}")


def _finished(plan: _PartPlan, dest: Destination) -> PartEntry | None:
    if (size := dest.sizes.get(plan.name, 0)) < FOOTER.size:
        return None
    entry = entry_from_footer(plan.name, size, dest.read(plan.name, size - FOOTER.size))
    frames = sum(len(batch.frames) for batch in plan.batches)
    return entry if entry and (entry.raw_size, entry.frames) == (plan.size, frames) else None


async def _encode(source: Source, file: FileInfo, batch: _Batch) -> list[tuple[Frame, bytes]]:
    raw = memoryview(await read_bytes(source.files, file, batch.offset, batch.size))

    def encode_all() -> list[tuple[Frame, bytes]]:
        at, encoded = 0, []
        for size, width in batch.frames:
            encoded.append(encode(raw[at : at + size], width))
            at += size
        return encoded

    return await source.loop.workers.run(encode_all)


def _plan_parts(checkpoint: Checkpoint) -> list[_PartPlan]:
    total = sum(file.size for file in checkpoint.files)
    part_bytes = min(max(total // _PARTS, _SMALLEST_PART), _LARGEST_PART)
    tensors: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for entry in checkpoint.tensors.values():
        tensors[entry.extent.file.name].append((*entry.extent[1:], entry.item_size))
    plans: list[_PartPlan] = []
    for file in checkpoint.files:
        offset, first = 0, len(plans)
        for size, width in _frames_of(file, sorted(tensors[file.name])):
            if len(plans) == first or plans[-1].size + size > part_bytes:
                plans.append(_PartPlan(f"{file.name}.{len(plans) - first:04}.lfz", file))
            batches = plans[-1].batches
            if not batches or batches[-1].size + size > _BATCH_BYTES:
                batches.append(_Batch(offset))
            batches[-1].frames.append((size, width))
            batches[-1].size += size
            plans[-1].size += size
            offset += size
    return plans


def _frames_of(file: FileInfo, tensors: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    """(size, width) of frames that tile the file. None reaches across the end of a tensor."""
    runs, end = [], 0
    for offset, size, width in tensors:
        if offset >= end:  # Tensors of a pickle may share their bytes.
            runs += [(offset - end, 1), (size, width if width in WIDTHS else 1)]
            end = offset + size
    for size, width in [*runs, (file.size - end, 1)]:
        for at in range(0, size, FRAME_BYTES):
            yield min(FRAME_BYTES, size - at), width

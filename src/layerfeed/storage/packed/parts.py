"""A part of a packed file: frames, then their index, then a footer."""

import contextlib
import struct
from collections.abc import Iterable

import numpy as np

from layerfeed.common.errors import CheckpointError
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.packed.frames import FRAME_BYTES, WIDTHS, Frame, checksum
from layerfeed.storage.packed.manifest import REPAIR, VERSION, PartEntry
from layerfeed.storage.protocol import FileInfo, Store

ROW = np.dtype([("raw_size", "<u4"), ("stored_size", "<u4"), ("width", "u1"), ("checksum", "<u8")])
FOOTER = struct.Struct("<QQQQI4s")
_MAGIC = b"LFZP"


def finish_part(name: str, frames: Iterable[Frame], raw_checksum: int) -> tuple[PartEntry, bytes]:
    """The part's entry in the manifest, and the bytes that follow its frames."""
    rows = np.array(list(map(tuple, frames)), ROW)
    index = rows.tobytes()
    index_checksum = checksum(index)
    raw_size = int(rows["raw_size"].sum())
    tail = index + FOOTER.pack(raw_size, len(rows), index_checksum, raw_checksum, VERSION, _MAGIC)
    size = int(rows["stored_size"].sum()) + len(tail)
    entry = PartEntry(name, size, raw_size, len(rows), _hex(index_checksum), _hex(raw_checksum))
    return entry, tail


def tail_size(entry: PartEntry) -> int:
    """The bytes that follow a part's frames: the frame index and the footer."""
    return entry.frames * ROW.itemsize + FOOTER.size


def entry_from_footer(name: str, size: int, footer: bytes) -> PartEntry | None:
    """Describe a part by its last bytes. Return None if it was not written to its end."""
    if len(footer) != FOOTER.size:
        return None
    raw_size, frames, index_checksum, raw_checksum, *mark = FOOTER.unpack(footer)
    if mark != [VERSION, _MAGIC]:
        return None
    return PartEntry(name, size, raw_size, frames, _hex(index_checksum), _hex(raw_checksum))


def damaged(name: str, why: str) -> CheckpointError:
    return CheckpointError(f"{name} is damaged: {why}. {REPAIR}")


class Part:
    """A part's frame index, which says where each frame lies before and after packing.

    `raw_starts` count from the start of the original file, and `stored_starts` from the part's.
    Each has one more element than there are frames.
    """

    def __init__(self, file: FileInfo, rows: np.ndarray, raw_start: int) -> None:
        self.file = file
        self._rows = rows
        self.raw_starts = raw_start + np.append(0, rows["raw_size"].cumsum(dtype=np.int64))
        self.stored_starts = np.append(0, rows["stored_size"].cumsum(dtype=np.int64))

    @classmethod
    async def open(cls, store: Store, entry: PartEntry, raw_start: int) -> "Part":
        """Read the index of a part that holds the original file from `raw_start` on."""
        file = await store.stat(entry.name)
        start = file.size - tail_size(entry)
        if file.size != entry.size or start < 0:
            raise damaged(entry.name, f"it has {file.size} bytes, and was packed with {entry.size}")

        async def read() -> Part:
            tail = await read_bytes(store, file, start, tail_size(entry))
            return cls.parse(file, entry, bytes(tail), raw_start)

        with contextlib.suppress(CheckpointError):  # It may have been damaged on the way.
            return await read()
        return await read()

    @classmethod
    def parse(cls, file: FileInfo, entry: PartEntry, tail: bytes, raw_start: int) -> "Part":
        """Check the bytes that follow the frames against the manifest, and read the index."""
        index = tail[: -FOOTER.size]
        footer = tail[-FOOTER.size :]
        intact = _hex(checksum(index)) == entry.table_checksum
        if not intact or entry_from_footer(entry.name, file.size, footer) != entry:
            raise damaged(entry.name, "the checksum of its frame table does not match")
        rows = np.frombuffer(index, ROW)
        if not _is_consistent(rows, entry.raw_size, file.size - len(tail)):
            raise damaged(entry.name, "its frame table does not add up")
        return cls(file, rows, raw_start)

    def frames_over(self, start: int, stop: int) -> range:
        """The frames that hold these bytes of the original file."""
        first = max(0, int(self.raw_starts.searchsorted(start, "right")) - 1)
        return range(first, min(len(self._rows), int(self.raw_starts.searchsorted(stop))))

    def stored_extent(self, frames: range) -> Extent:
        """Where these frames lie in the part."""
        start = int(self.stored_starts[frames.start])
        stop = int(self.stored_starts[frames.stop])
        return Extent(self.file, start, stop - start)

    def frame(self, number: int) -> Frame:
        return Frame(*self._rows[number].item())


def _hex(value: int) -> str:
    return f"{value:016x}"


def _is_consistent(rows: np.ndarray, raw_size: int, stored_size: int) -> bool:
    """Whether every frame could have been written by `encode`, and all add up to these sizes."""
    raw = rows["raw_size"].astype(np.int64)
    stored = rows["stored_size"].astype(np.int64)
    width = rows["width"].astype(np.int64)
    planar = np.isin(width, WIDTHS) & (raw % width.clip(1) == 0) & (stored >= 4 * width)
    fits = (raw > 0) & (raw <= FRAME_BYTES) & (stored <= raw)
    valid = fits & np.where(width == 0, stored == raw, planar)
    return bool(valid.all() and raw.sum() == raw_size and stored.sum() == stored_size)

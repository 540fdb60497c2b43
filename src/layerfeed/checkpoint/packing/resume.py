"""What a pack job may keep of the copy that is at its destination already."""

import contextlib
import json

import xxhash

from layerfeed.common.errors import CheckpointError
from layerfeed.storage.destination import Destination
from layerfeed.storage.packed.frames import FRAME_BYTES, DamagedFrameError, Decoder
from layerfeed.storage.packed.manifest import MANIFEST, Manifest, PartEntry
from layerfeed.storage.packed.parts import FOOTER, Part, entry_from_footer, tail_size
from layerfeed.storage.protocol import FileInfo

_FRAMES_PER_READ = 64


def manifest_at(dest: Destination) -> Manifest | None:
    """The manifest of a finished copy at the destination. None if it is absent or damaged."""
    if MANIFEST not in dest.sizes:
        return None
    with contextlib.suppress(CheckpointError, ValueError):
        document = json.loads(dest.read(MANIFEST))
        if isinstance(document, dict):
            return Manifest.parse(document, dest.label)
    return None


def finished_part(dest: Destination, name: str) -> PartEntry | None:
    """Describe a part that was written to its end, or return None.

    It goes by the footer alone, so that resuming does not read the copy back.
    """
    size = dest.sizes.get(name, 0)
    if size < FOOTER.size:
        return None
    return entry_from_footer(name, size, dest.read(name, size - FOOTER.size))


def is_intact(dest: Destination, entry: PartEntry) -> bool:
    """Whether the part decodes to the bytes that were packed."""
    if dest.sizes.get(entry.name) != entry.size:
        return False
    tail = dest.read(entry.name, entry.size - tail_size(entry))
    decoder = Decoder()
    digest = xxhash.xxh3_64()
    raw = memoryview(bytearray(FRAME_BYTES))
    try:
        part = Part.parse(FileInfo(entry.name, entry.size, ""), entry, tail, 0)
        for first in range(0, entry.frames, _FRAMES_PER_READ):
            frames = range(entry.frames)[first : first + _FRAMES_PER_READ]
            extent = part.stored_extent(frames)
            stored = memoryview(dest.read(entry.name, extent.offset, extent.end))
            for frame in map(part.frame, frames):
                decoder.decode(frame, stored[: frame.stored_size], raw[: frame.raw_size])
                digest.update(raw[: frame.raw_size])
                stored = stored[frame.stored_size :]
    except (CheckpointError, DamagedFrameError):
        return False
    return digest.hexdigest() == entry.raw_checksum

"""A packed checkpoint, seen as the files that were packed."""

import asyncio
import builtins
import os
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator
from itertools import accumulate

from layerfeed.common.errors import CheckpointError, DeniedOrMissingError, MissingFileError
from layerfeed.common.timeline import Timeline
from layerfeed.storage.backends.direct_io import address_of
from layerfeed.storage.extents import Extent
from layerfeed.storage.files import for_each
from layerfeed.storage.packed.frames import DamagedFrameError, Decoder
from layerfeed.storage.packed.manifest import REPAIR, Manifest
from layerfeed.storage.packed.parts import Part, damaged
from layerfeed.storage.protocol import PAGE, FileInfo, LocalFile, Store, check_range
from layerfeed.storage.workers import Workers

ReadStored = Callable[[Extent, memoryview], Awaitable[None]]
Forget = Callable[[Extent], Awaitable[None]]


class PackedStore:
    """A store that decodes the parts in another store. Small files pass through as they are."""

    def __init__(self, inner: Store, manifest: Manifest, workers: Workers, timeline: Timeline):
        self.manifest = manifest
        self.version = manifest.digest()
        self._inner = inner
        self._workers = workers
        self._timeline = timeline
        self._parts: dict[str, builtins.list[Part]] = {}
        self._decoders: asyncio.LifoQueue[Decoder] = asyncio.LifoQueue()
        for _ in range(min(os.cpu_count() or 1, 16)):
            self._decoders.put_nowait(Decoder())

    async def list(self) -> builtins.list[str]:
        return sorted([*self.manifest.packed, *self.manifest.plain])

    async def stat(self, name: str) -> FileInfo:
        try:
            if name in self.manifest.packed:
                return await self._stat_packed(name)
            return await self._inner.stat(name)
        except (MissingFileError, DeniedOrMissingError) as error:
            if name not in self.manifest.packed and name not in self.manifest.plain:
                raise
            # Not a MissingFileError, which callers take to mean that the model has no such file.
            raise CheckpointError(f"The packed copy is incomplete. {error} {REPAIR}") from None

    async def _stat_packed(self, name: str) -> FileInfo:
        """Describe an original file. The first call reads the frame indexes of its parts."""
        entries = self.manifest.packed[name].parts
        starts = [0, *accumulate(entry.raw_size for entry in entries)]
        if name not in self._parts:
            placed = zip(entries, starts, strict=False)
            self._parts[name] = await for_each(placed, lambda each: Part.open(self._inner, *each))
        is_local = all(isinstance(part.file, LocalFile) for part in self._parts[name])
        kind = LocalFile if is_local else FileInfo
        return kind(name, starts[-1], self.version)

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        if file.name not in self._parts:
            return await self._inner.read_into(file, offset, buffer)
        check_range(file, offset, buffer)
        return await self.decode_into(
            Extent(file, offset, len(buffer)),
            buffer,
            lambda extent, into: self._inner.read_into(extent.file, extent.offset, into),
        )

    async def aclose(self) -> None:
        """Do nothing, because whoever opened the inner store closes it."""

    def stored(self, extent: Extent) -> builtins.list[Extent]:
        """The ranges of parts that hold these bytes."""
        return [part.stored_extent(frames) for part, frames in self._frames(extent)]

    def frame_start(self, file: FileInfo, offset: int) -> int:
        """Where the frame that holds this byte begins."""
        part, frames = next(self._frames(Extent(file, offset, 1)))
        return int(part.raw_starts[frames.start])

    async def decode_into(
        self, extent: Extent, buffer: memoryview, read: ReadStored, forget: Forget | None = None
    ) -> None:
        """Fill the buffer with a range of an original file, whose frames `read` fetches.

        If they are damaged, `forget` drops any copy that `read` keeps, and they are fetched again.
        """
        for part, frames in self._frames(extent):
            start = max(extent.offset, int(part.raw_starts[frames.start]))
            stop = min(extent.end, int(part.raw_starts[frames.stop]))
            out = buffer[start - extent.offset : stop - extent.offset]
            for is_last_try in (False, True):  # A frame may have been damaged on the way.
                try:
                    await self._decode_run(part, frames, start, out, read)
                    break
                except CheckpointError:
                    if forget:
                        await forget(part.stored_extent(frames))
                    if is_last_try:
                        raise

    def _frames(self, extent: Extent) -> Iterator[tuple[Part, range]]:
        """Each part that holds some of a range, with the numbers of the frames that do."""
        if not extent.size:
            return
        parts = self._parts[extent.file.name]
        first = bisect_right(parts, extent.offset, key=lambda part: part.raw_starts[0]) - 1
        for part in parts[first:]:
            if part.raw_starts[0] >= extent.end:
                return
            yield part, part.frames_over(extent.offset, extent.end)

    async def _decode_run(
        self, part: Part, frames: range, start: int, out: memoryview, read: ReadStored
    ) -> None:
        """Read a run of frames and decode it into `out`, which begins at `start` of the original.

        Where they fit, the frames are read into the end of `out` itself, and need no other memory.
        """
        source = part.stored_extent(frames)
        room = len(out) - source.size
        at: int | None = None
        if room >= PAGE:
            at = room - (address_of(out) + room - source.offset) % PAGE  # As O_DIRECT likes it.
            stored = out[at : at + source.size]
        else:
            stored = memoryview(bytearray(source.size))
        await read(source, stored)
        decoder = await self._decoders.get()

        def decode() -> None:
            with self._timeline.span("decode", part.file.name, len(out)):
                _decode_frames(decoder, part, frames, start, stored, at, out)

        try:
            await self._workers.run(decode)
        finally:
            self._decoders.put_nowait(decoder)


def _decode_frames(
    decoder: Decoder,
    part: Part,
    frames: range,
    start: int,
    stored: memoryview,
    stored_at: int | None,
    out: memoryview,
) -> None:
    """Decode the frames in `stored` into `out`, which begins at `start` of the original file.

    `stored` may lie inside `out`, and then `stored_at` says where. The first and the last frame may
    reach beyond `out`.
    """
    for number in frames:
        frame = part.frame(number)
        begin = int(part.raw_starts[number]) - start
        end = begin + frame.raw_size
        if stored_at is not None and end > stored_at:  # The output has caught up with the input.
            stored = memoryview(bytes(stored))
            stored_at = None
        whole = begin >= 0 and end <= len(out)
        target = out[begin:end] if whole else memoryview(bytearray(frame.raw_size))
        try:
            decoder.decode(frame, stored[: frame.stored_size], target)
        except DamagedFrameError as error:
            raise damaged(part.file.name, f"in frame {number}, {error}") from None
        if not whole:
            out[max(begin, 0) : end] = target[max(-begin, 0) : len(out) - begin]
        stored = stored[frame.stored_size :]
        if stored_at is not None:
            stored_at += frame.stored_size

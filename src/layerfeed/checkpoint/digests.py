"""Reading whole files, checked against the digests that the manifest or the Hub gives."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.packed.manifest import PlainEntry
from layerfeed.storage.protocol import FileInfo, KnowsDigests

BATCH_BYTES = 4 << 20
BATCHES_AHEAD = 16


@dataclass
class _Run:
    """A stretch of a file that one digest covers. `left` counts the bytes still to come."""

    left: int
    digest: "hashlib._Hash | xxhash.xxh3_64"
    expected: str
    error: CheckpointError


class FileCheck:
    """Checks a file against its digests, if it has any, as its bytes are given in order.

    `update` raises on the last byte that a wrong digest covers.
    """

    def __init__(self, source: Source, file: FileInfo) -> None:
        self._runs: deque[_Run] = deque()
        if source.packed and source.is_packed(file):
            from layerfeed.storage.packed.parts import damaged  # Only a packed copy needs zstd.

            for part in source.packed.manifest.packed[file.name].parts:
                error = damaged(part.name, "it does not decode to the bytes that were packed")
                self._runs.append(_Run(part.raw_size, xxhash.xxh3_64(), part.raw_checksum, error))
        elif expected := _published_sha256(source, file):
            error = CheckpointError(
                f"{file.name} does not have the SHA-256 that the Hub lists. "
                "Check any mirror or proxy on the way, and run the command again."
            )
            self._runs.append(_Run(file.size, hashlib.sha256(), expected, error))
        self.has_digest = bool(self._runs)

    def update(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest and self._runs:
            run = self._runs[0]
            piece = rest[: run.left]
            rest = rest[run.left :]
            run.digest.update(piece)
            run.left -= len(piece)
            if not run.left:
                self._runs.popleft()
                if run.digest.hexdigest() != run.expected:
                    raise run.error


def _published_sha256(source: Source, file: FileInfo) -> str | None:
    store = source.loop.store.inner
    return store.sha256_of(file.name) if isinstance(store, KnowsDigests) else None


def stream_file(source: Source, file: FileInfo) -> Iterator[bytearray]:
    """Yield a file's bytes in order, reading ahead. It raises if a digest does not match."""
    check = FileCheck(source, file)
    chunks = source.cut(Extent(file, 0, file.size), BATCH_BYTES)
    reads = (read_bytes(source.files, *chunk) for chunk in chunks)
    for piece in source.loop.in_order(reads, BATCHES_AHEAD):
        check.update(piece)
        yield piece


def read_plain(source: Source, file: FileInfo) -> tuple[bytes, bool]:
    """Read a small file. Return its bytes, and whether it has changed since it was packed."""
    data = b"".join(stream_file(source, file))
    listed = source.packed.manifest.plain.get(file.name) if source.packed else None
    return data, listed not in (None, PlainEntry.of(data))

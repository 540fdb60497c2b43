"""One frame of a packed file. docs/formats.md specifies it.

The high byte of a float holds its sign and most of its exponent, and takes few values; the low
bytes are noise. So each byte plane is compressed on its own, and noise is left as it is.
"""

import struct
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

FRAME_BYTES = 1 << 19
WIDTHS = (1, 2, 4, 8)
_WORTHWHILE = 0.97
# Weights have no repeats to find, so the search is all but off and the entropy coder does the work.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, search_log=1
)


class Frame(NamedTuple):
    """A row of a part's table. `width` is the number of planes, or 0 for the bytes as they are."""

    raw_size: int
    stored_size: int
    width: int
    checksum: int


class DamagedFrameError(Exception):
    pass


def checksum(data: bytes | bytearray | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def encode(raw: memoryview, width: int) -> tuple[Frame, bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    planes = []
    for column in np.frombuffer(raw, np.uint8).reshape(-1, width).T:
        plane = column.tobytes()
        packed = compressor.compress(plane)
        planes.append(packed if len(packed) < len(plane) * _WORTHWHILE else plane)
    stored = b"".join([struct.pack(f"<{width}I", *map(len, planes)), *planes])
    if len(stored) >= len(raw):
        stored, width = bytes(raw), 0
    return Frame(len(raw), len(stored), width, checksum(stored)), stored


class Decoder:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 20)
        self._planes = np.empty(FRAME_BYTES, np.uint8)

    def decode(self, frame: Frame, stored: memoryview, out: memoryview) -> None:
        """`out` has the frame's raw size, and does not overlap `stored`."""
        if checksum(stored) != frame.checksum:
            raise DamagedFrameError("its checksum does not match")
        if not frame.width:
            out[:] = stored
            return
        count, at, planes = frame.raw_size // frame.width, 4 * frame.width, []
        sizes = struct.unpack_from(f"<{frame.width}I", stored)
        if at + sum(sizes) != len(stored):
            raise DamagedFrameError("its planes do not add up")
        for number, size in enumerate(sizes):
            plane = np.frombuffer(stored[at : at + size], np.uint8)
            if size != count:
                plane = self._planes[number * count :][:count]
                self._decompress(stored[at : at + size], plane.data)
            planes.append(plane)
            at += size
        if frame.width == 2:  # Twice as fast as the strided copies below.
            words = np.frombuffer(out, "<u2")
            np.left_shift(planes[1], 8, out=words, dtype=np.uint16)
            np.bitwise_or(words, planes[0], out=words)
            return
        columns = np.frombuffer(out, np.uint8).reshape(-1, frame.width)
        for number, plane in enumerate(planes):
            columns[:, number] = plane

    def _decompress(self, packed: memoryview, plane: memoryview) -> None:
        try:
            reader = self._zstd.stream_reader(packed)
            if reader.readinto(plane) != len(plane) or reader.read(1):
                raise DamagedFrameError("a plane has the wrong length")
        except zstandard.ZstdError as error:
            raise DamagedFrameError(str(error)) from None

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
    """A row of a part's frame index. `width` counts the planes, and is 0 for plain bytes."""

    raw_size: int
    stored_size: int
    width: int
    checksum: int


class DamagedFrameError(Exception):
    """A frame does not decode. The caller knows the file, and words the error for the user."""


def checksum(data: bytes | bytearray | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data)


def encode(raw: memoryview, width: int) -> tuple[Frame, bytes]:
    """Compress values of `width` bytes each. Return the frame's row and the bytes to store."""
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    planes = []
    for column in np.frombuffer(raw, np.uint8).reshape(-1, width).T:
        plane = column.tobytes()
        packed = compressor.compress(plane)
        planes.append(packed if len(packed) < len(plane) * _WORTHWHILE else plane)
    stored = b"".join([struct.pack(f"<{width}I", *map(len, planes)), *planes])
    if len(stored) >= len(raw):
        stored = bytes(raw)
        width = 0
    return Frame(len(raw), len(stored), width, checksum(stored)), stored


class Decoder:
    """Decodes frames with memory that it reuses, so it serves one thread at a time."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 20)
        self._planes = np.empty(FRAME_BYTES, np.uint8)

    def decode(self, frame: Frame, stored: memoryview, out: memoryview) -> None:
        """Check a frame and decode it into `out`, which has its raw size.

        The two buffers must not overlap.
        """
        if checksum(stored) != frame.checksum:
            raise DamagedFrameError("its checksum does not match")
        if not frame.width:
            out[:] = stored
            return
        count = frame.raw_size // frame.width
        at = 4 * frame.width  # The planes follow their sizes.
        planes = []
        sizes = struct.unpack_from(f"<{frame.width}I", stored)
        if at + sum(sizes) != len(stored):
            raise DamagedFrameError("its planes do not add up")
        for number, size in enumerate(sizes):
            plane = np.frombuffer(stored[at : at + size], np.uint8)
            if size != count:  # A plane of full size was left as it is.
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
